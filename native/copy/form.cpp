#include "form.h"

#include <algorithm>
#include <map>
#include <stdexcept>

namespace tensorferry {
namespace {

// A peer chooses its strides. Whatever they overflow to, a Walk checks the result.
int64_t wrapping(uint64_t a, uint64_t b, uint64_t plus = 0) { return a * b + plus; }
uint64_t magnitude(int64_t stride) { return stride < 0 ? -uint64_t(stride) : stride; }

int64_t offset_of(int64_t position, const Strides& strides, BlockTable table) {
  const int64_t within = wrapping(position % strides.block_size, strides.axes[0]);
  if (!strides.block_stride) return within;
  const uint64_t index = position / strides.block_size;
  if (index >= table.size) throw std::invalid_argument("a block table is too short");
  return wrapping(table.blocks[index], strides.block_stride, within);
}

// The longest runs possible, with the axes in the source's memory order: a remote piece costs far
// more than a local one.
Pieces pattern(const Form& form, int64_t positions, const Strides& strides) {
  auto length = [&](size_t axis) { return axis ? form.lengths[axis - 1] : positions; };
  std::vector<size_t> order;
  for (size_t axis = 0; axis <= form.lengths.size(); ++axis)
    if (length(axis) != 1) order.push_back(axis);
  std::stable_sort(order.begin(), order.end(), [&](size_t a, size_t b) {
    return magnitude(form.source.axes[a]) > magnitude(form.source.axes[b]);
  });
  Pieces pieces{{}, {}, {}, form.itemsize};
  for (; !order.empty() && strides.axes[order.back()] == pieces.run; order.pop_back())
    pieces.run = wrapping(pieces.run, length(order.back()));
  for (size_t axis : order) pieces.loops.emplace_back(length(axis), strides.axes[axis]);
  return pieces;
}

}  // namespace

std::vector<std::pair<Pieces, Pieces>> cut(const Form& form, int64_t start, int64_t end,
                                           BlockTable source, BlockTable destination) {
  const Strides &there = form.source, &here = form.destination;
  for (const Strides* side : {&there, &here})
    if (side->block_size <= 0 || side->axes.size() != form.lengths.size() + 1)
      throw std::invalid_argument("the shards of one tensor differ in their axes");
  std::map<int64_t, std::vector<std::pair<int64_t, int64_t>>> by_length;
  for (int64_t at = start, length; at < end; at += length) {
    length = std::min({end - at, there.block_size - at % there.block_size,
                       here.block_size - at % here.block_size});
    by_length[length].emplace_back(offset_of(at, there, source), offset_of(at, here, destination));
  }
  std::vector<std::pair<Pieces, Pieces>> cuts;
  for (auto& [length, rows] : by_length) {
    if (there.block_stride) std::sort(rows.begin(), rows.end());  // So that neighbours merge.
    auto& [from, to] = cuts.emplace_back(pattern(form, length, there), pattern(form, length, here));
    for (auto [source_row, destination_row] : rows) {
      from.rows.push_back(source_row);
      to.rows.push_back(destination_row);
    }
  }
  return cuts;
}

}  // namespace tensorferry
