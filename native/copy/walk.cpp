#include "walk.h"

#include <algorithm>
#include <stdexcept>

namespace tensorferry {
namespace {

void require(bool condition, const char* problem) {
  if (!condition) throw std::invalid_argument(problem);
}

int64_t plus(int64_t a, int64_t b) {
  require(!__builtin_add_overflow(a, b, &a), "the plan's sizes overflow");
  return a;
}

int64_t times(int64_t a, int64_t b) {
  require(!__builtin_mul_overflow(a, b, &a), "the plan's sizes overflow");
  return a;
}

}  // namespace

void require_same_size(const Walk& source, const Walk& destination) {
  require(source.nbytes() == destination.nbytes(),
          "the plan's source and destination differ in size");
}

Walk::Walk(const std::vector<Group>& groups, const std::vector<Span>& regions) {
  for (const Group& group : groups) add(group.pieces, group.regions, regions);
}

Walk::Walk(const void* start, int64_t nbytes) {
  add({{0}, {0}, {}, nbytes}, {0}, {{reinterpret_cast<int64_t>(start), nbytes}});
}

void Walk::add(Pieces pieces, const std::vector<int64_t>& region_ids,
               const std::vector<Span>& regions) {
  require(pieces.bases.size() == region_ids.size(), "the plan needs one region for each offset");
  require(pieces.loops.size() <= kMaxLoops, "the plan nests too many loops");
  require(pieces.run >= 0, "the plan has a negative length");
  int64_t nbytes = times(times(pieces.run, pieces.bases.size()), pieces.rows.size());
  for (auto [count, stride] : pieces.loops) {
    require(count >= 0, "the plan has a negative count");
    nbytes = times(nbytes, count);
  }
  if (nbytes == 0) return;

  auto [lowest_row, highest_row] = std::minmax_element(pieces.rows.begin(), pieces.rows.end());
  int64_t low = *lowest_row, high = plus(*highest_row, pieces.run);
  for (auto [count, stride] : pieces.loops) {
    int64_t& bound = stride < 0 ? low : high;
    bound = plus(bound, times(count - 1, stride));
  }
  for (size_t i = 0; i < region_ids.size(); ++i) {
    require(static_cast<uint64_t>(region_ids[i]) < regions.size(), "the plan names no such region");
    const Span& region = regions[region_ids[i]];
    int64_t& base = pieces.bases[i];
    require(plus(base, low) >= 0 && plus(base, high) <= region.nbytes,
            "the plan reaches outside its region");
    base = plus(base, region.address);
  }
  ends_.push_back(plus(this->nbytes(), nbytes));
  groups_.push_back(std::move(pieces));
}

int64_t Walk::pieces() const {
  int64_t count = 0;
  for (size_t number = 0; number < groups_.size(); ++number)
    count += (end_of(number) - std::max<int64_t>(start_of(number), 0) - 1) / group(number).run + 1;
  return count;
}

Walk Walk::part(int64_t begin, int64_t nbytes) const {
  require(begin >= 0 && nbytes >= 0 && plus(begin, nbytes) <= this->nbytes(),
          "the plan's source and destination differ in size");
  Walk part;
  if (nbytes == 0) return part;
  size_t group = std::upper_bound(ends_.begin(), ends_.end(), begin) - ends_.begin();
  part.skipped_ = begin - start_of(group);
  for (; part.nbytes() < nbytes; ++group) {
    part.groups_.push_back(groups_[group]);
    part.ends_.push_back(std::min(ends_[group] - begin, nbytes));
  }
  return part;
}

Cursor::Cursor(const Walk& walk, int64_t begin, int64_t end) : walk_(walk), left_(end - begin) {
  if (left_ == 0) return;
  const auto& ends = walk.ends_;
  size_t group = std::upper_bound(ends.begin(), ends.end(), begin) - ends.begin();
  seek(group, begin - walk.start_of(group));
}

void Cursor::seek(size_t group, int64_t position) {
  const Pieces& pieces = walk_.groups_[group_ = group];
  int64_t number = position / pieces.run, skip = position % pieces.run;
  within_row_ = 0;
  for (size_t level = pieces.loops.size(); level--;) {
    auto [count, stride] = pieces.loops[level];
    index_[level] = number % count;
    within_row_ += index_[level] * stride;
    number /= count;
  }
  row_ = number % pieces.rows.size();
  base_ = number / pieces.rows.size();
  piece_ = {pieces.bases[base_] + pieces.rows[row_] + within_row_ + skip, pieces.run - skip};
}

// Only called while bytes are left, so a next piece exists.
inline void Cursor::step() {
  const Pieces& pieces = walk_.groups_[group_];
  bool carry = true;
  for (size_t level = pieces.loops.size(); carry && level--;) {
    auto [count, stride] = pieces.loops[level];
    carry = ++index_[level] == count;
    within_row_ += carry ? (1 - count) * stride : stride;
    if (carry) index_[level] = 0;
  }
  if (carry && ++row_ == pieces.rows.size()) {
    row_ = 0;
    if (++base_ == pieces.bases.size()) return seek(group_ + 1, 0);
  }
  piece_ = {pieces.bases[base_] + pieces.rows[row_] + within_row_, pieces.run};
}

Span Cursor::take() {
  Span span{piece_.address, 0};
  while (left_ && piece_.address == span.address + span.nbytes) {
    int64_t nbytes = std::min(piece_.nbytes, left_);
    span.nbytes += nbytes;
    left_ -= nbytes;
    if (left_) step();
  }
  return span;
}

size_t Cursor::fill(iovec* vectors, size_t capacity) {
  size_t count = 0;
  while (left_ && count < capacity) {
    Span span = take();
    vectors[count++] = {reinterpret_cast<void*>(span.address), static_cast<size_t>(span.nbytes)};
  }
  return count;
}

void consume(iovec*& vectors, size_t& count, size_t nbytes) {
  for (; count && nbytes >= vectors->iov_len; ++vectors, --count) nbytes -= vectors->iov_len;
  if (count) *vectors = {static_cast<char*>(vectors->iov_base) + nbytes, vectors->iov_len - nbytes};
}

}  // namespace tensorferry
