#include "table.h"

#include <algorithm>
#include <cinttypes>
#include <cstdio>
#include <map>
#include <stdexcept>
#include <tuple>

namespace tensorferry {
namespace {

using Copy = Table::Copy;
using Iterator = std::deque<Copy>::const_iterator;

// Any two copies are evenly spaced, and each new spacing would need a group of its own.
constexpr int64_t kShortestLoop = 4;

struct Shape {
  int64_t run, count, source_stride, destination_stride;
  auto tied() const { return std::tie(run, count, source_stride, destination_stride); }
  bool operator<(const Shape& other) const { return tied() < other.tied(); }
};

// Where loops of one shape start, in the source and in the destination.
using Rows = std::pair<std::vector<int64_t>, std::vector<int64_t>>;

bool contains(Span region, int64_t address, int64_t nbytes) {
  return address >= region.address && address - region.address <= region.nbytes - nbytes;
}

size_t find_region(const std::vector<Span>& regions, int64_t address, int64_t nbytes,
                   const char* side) {
  auto after = std::partition_point(regions.begin(), regions.end(),
                                    [&](Span region) { return region.address <= address; });
  if (after != regions.begin() && contains(after[-1], address, nbytes))
    return after - regions.begin() - 1;
  char text[128];
  std::snprintf(text, sizeof text, "the %s has not registered the %" PRId64 " bytes at %#" PRIx64,
                side, nbytes, address);
  throw std::invalid_argument(text);
}

// The loop that starts at `first`, or else that one copy.
Shape shape_at(Iterator first, Iterator end) {
  const Shape single{first->nbytes, 1, 0, 0};
  Iterator last = first, next = std::next(first);
  if (next == end) return single;
  Shape loop{first->nbytes, 1, next->source - first->source,
             next->destination - first->destination};
  for (; next != end && next->nbytes == loop.run &&
         next->source - last->source == loop.source_stride &&
         next->destination - last->destination == loop.destination_stride;
       last = next++)
    ++loop.count;
  return loop.count < kShortestLoop ? single : loop;
}

std::map<Shape, Rows> rows_by_shape(Iterator first, Iterator end) {
  std::map<Shape, Rows> found;
  while (first != end) {
    const Shape shape = shape_at(first, end);
    Rows& rows = found[shape];
    rows.first.push_back(first->source);
    rows.second.push_back(first->destination);
    first += shape.count;
  }
  return found;
}

// Makes the rows relative to the first, and returns that one.
int64_t rebase(std::vector<int64_t>& rows) {
  const int64_t base = rows.front();
  for (int64_t& row : rows) row -= base;
  return base;
}

Group group_of(const std::vector<int64_t>& rows, const Shape& shape, int64_t stride) {
  if (shape.count == 1 || stride == shape.run) return {{}, {{}, rows, {}, shape.count * shape.run}};
  return {{}, {{}, rows, {{shape.count, stride}}, shape.run}};
}

void add_base(Group& group, const std::vector<Span>& regions, size_t region, int64_t address) {
  group.regions.push_back(region);
  group.pieces.bases.push_back(address - regions[region].address);
}

}  // namespace

void Table::add(const std::vector<int64_t>& sources, const std::vector<int64_t>& destinations,
                const std::vector<int64_t>& lengths) {
  if (sources.size() != lengths.size() || destinations.size() != lengths.size())
    throw std::invalid_argument("each copy needs a source, a destination and a length");
  int64_t nbytes = nbytes_;
  for (size_t i = 0; i < lengths.size(); ++i) {
    if ((sources[i] | destinations[i] | lengths[i]) < 0)
      throw std::invalid_argument("a copy has a negative address or length");
    if (__builtin_add_overflow(nbytes, lengths[i], &nbytes))
      throw std::invalid_argument("the copies' lengths overflow");
  }
  for (size_t i = 0; i < lengths.size(); ++i)
    if (lengths[i]) copies_.push_back({sources[i], destinations[i], lengths[i]});
  nbytes_ = nbytes;
}

std::vector<std::pair<Group, Group>> Table::fold(
    size_t begin, size_t end, const std::vector<Span>& source_regions,
    const std::vector<Span>& destination_regions) const {
  std::vector<std::pair<Group, Group>> pairs;
  std::map<std::pair<Shape, Rows>, size_t> numbers;  // Of the pairs.
  const Iterator stop = copies_.begin() + std::min(end, size());
  for (Iterator first = copies_.begin() + std::min({begin, end, size()}); first != stop;) {
    const size_t from = find_region(source_regions, first->source, first->nbytes, "sender");
    const size_t to =
        find_region(destination_regions, first->destination, first->nbytes, "receiver");
    const Iterator next = std::find_if_not(first, stop, [&](const Copy& copy) {
      return contains(source_regions[from], copy.source, copy.nbytes) &&
             contains(destination_regions[to], copy.destination, copy.nbytes);
    });
    for (auto& [shape, rows] : rows_by_shape(first, next)) {
      const int64_t source = rebase(rows.first), destination = rebase(rows.second);
      const auto [entry, is_new] = numbers.try_emplace({shape, rows}, pairs.size());
      if (is_new)
        pairs.emplace_back(group_of(rows.first, shape, shape.source_stride),
                           group_of(rows.second, shape, shape.destination_stride));
      add_base(pairs[entry->second].first, source_regions, from, source);
      add_base(pairs[entry->second].second, destination_regions, to, destination);
    }
    first = next;
  }
  return pairs;
}

}  // namespace tensorferry
