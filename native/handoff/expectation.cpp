#include "expectation.h"

#include <algorithm>

namespace tensorferry {

Expectation::Expectation(std::shared_ptr<const std::vector<Layer>> layers, Selection wanted)
    : selection(std::move(wanted)), layers_(std::move(layers)), claims_(layers_->size()) {
  for (const Layer& layer : *layers_) {
    const TableSpan& span = selection.spans.at(layer.table);
    auto [start, end] = widened(lacking_.size(), {span.start, span.end});
    all_lacking_ += lacking_.emplace_back(layer.position_bytes * (end - start));
  }
}

std::optional<std::vector<Part>> Expectation::claim(int64_t sender,
                                                    const std::shared_ptr<const Route>& route,
                                                    const Selection& announced,
                                                    std::optional<size_t> only) {
  if (announced.digest != selection.digest) return {};
  if (only && (*only >= route->layers() || !route->position_bytes(*only))) return {};
  std::vector<Part> parts;
  for (size_t layer = only.value_or(0); layer < (only ? *only + 1 : route->layers()); ++layer) {
    if (!route->position_bytes(layer)) continue;
    const auto [table, _, unit] = layers_->at(layer);
    const TableSpan &wanted = selection.spans[table], &offered = announced.spans.at(table);
    const int64_t start = std::max(wanted.start, offered.start);
    const int64_t end = std::min(wanted.end, offered.end);
    if (start >= end) continue;
    if ((start != wanted.start && start % unit) || (end != wanted.end && end % unit)) return {};
    for (const Claim& other : claims_[layer])
      if (other.positions.first < end && start < other.positions.second &&
          route->overlaps(*other.route, layer))
        return {};
    parts.push_back({layer, {start, end}});
  }
  for (auto& [layer, positions] : parts) {
    // A prompt that is written in chunks keeps one claim for each sender.
    auto& claims = claims_[layer];
    auto before = std::find_if(claims.begin(), claims.end(), [&, at = positions.first](auto& c) {
      return c.sender == sender && c.positions.second == at;
    });
    if (before == claims.end()) {
      claims.push_back({sender, route, positions});
    } else {
      before->positions.second = positions.second;
    }
    positions = widened(layer, positions);
  }
  return parts;
}

void Expectation::arrive(const Route& route, const std::vector<Part>& parts) {
  for (const Part& part : parts) {
    lacking_[part.layer] -= nbytes_of(route, part);
    all_lacking_ -= nbytes_of(route, part);
  }
}

Range Expectation::widened(size_t layer, Range positions) const {
  const int64_t unit = (*layers_)[layer].unit;
  const auto [start, end] = positions;
  return start < end ? Range{start - start % unit, end + (unit - end % unit) % unit} : Range{};
}

}  // namespace tensorferry
