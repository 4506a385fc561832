#include "route.h"

#include <algorithm>
#include <map>
#include <tuple>

namespace tensorferry {
namespace {

bool meet(Range a, Range b) { return a.first < b.second && b.first < a.second; }

BlockTable table_of(const Selection& selection, size_t table) {
  const std::vector<int64_t>& blocks = selection.spans.at(table).blocks;
  return {blocks.data(), blocks.size()};
}

}  // namespace

Route::Route(std::vector<Shape> shapes, const std::vector<Pair>& pairs,
             std::vector<std::optional<Pool>> pools)
    : shapes_(std::move(shapes)), pools_(std::move(pools)) {
  for (const Pair& pair : pairs) {
    const Form& form = shapes_.at(pair.form).form;
    int64_t nbytes = form.itemsize;
    for (int64_t length : form.lengths) nbytes *= length;
    layers_.resize(std::max(layers_.size(), pair.layer + 1));
    layers_[pair.layer].pairs.push_back(pair);
    layers_[pair.layer].position_bytes += nbytes;
  }
}

bool Route::fits(const Selection& selection) const {
  if (selection.spans.size() != pools_.size()) return false;
  for (size_t table = 0; table < pools_.size(); ++table) {
    if (!pools_[table]) continue;
    const auto& [blocks, start, end] = selection.spans[table];
    if (start < 0 || start > end || end > int64_t(1) << 62) return false;
    if (end && uint64_t(end - 1) / pools_[table]->block_size >= blocks.size()) return false;
    for (int64_t block : blocks)
      if (block < 0 || block >= pools_[table]->blocks) return false;
  }
  return true;
}

bool Route::overlaps(const Route& other, size_t layer) const {
  for (const Pair& ours : layers_[layer].pairs) {
    for (const Pair& theirs : other.layers_[layer].pairs) {
      const auto &a = shapes_[ours.form].section, &b = other.shapes_[theirs.form].section;
      if (ours.shard == theirs.shard && std::equal(a.begin(), a.end(), b.begin(), b.end(), meet))
        return true;
    }
  }
  return false;
}

void Route::extend(Plan& plan, const std::vector<Part>& parts, const Selection& source,
                   const Selection& destination) const {
  std::map<std::tuple<size_t, size_t, Range>, std::vector<const Pair*>> pairs_by_cut;
  for (const Part& part : parts)
    for (const Pair& pair : layers_[part.layer].pairs)
      pairs_by_cut[{pair.table, pair.form, part.positions}].push_back(&pair);
  for (const auto& [key, pairs] : pairs_by_cut) {
    const auto& [table, form, positions] = key;
    for (auto& [from, to] : cut(shapes_[form].form, positions.first, positions.second,
                                table_of(source, table), table_of(destination, table))) {
      Group& there = plan.source.emplace_back(Group{{}, std::move(from)});
      Group& here = plan.destination.emplace_back(Group{{}, std::move(to)});
      for (const Pair* pair : pairs) {
        there.regions.push_back(pair->source_region);
        there.pieces.bases.push_back(pair->source_offset);
        here.regions.push_back(pair->destination_region);
        here.pieces.bases.push_back(pair->destination_offset);
      }
    }
  }
}

}  // namespace tensorferry
