// Best-fit allocation of offsets, merging neighbours when they are freed.
#pragma once

#include <cstdint>
#include <map>
#include <set>

namespace tensorferry {

class Allocator {
 public:
  // The lowest of the tightest holes, or -1.
  int64_t take(int64_t nbytes) {
    auto hole = by_size_.lower_bound({nbytes, 0});
    if (hole == by_size_.end()) return -1;
    auto [size, offset] = *hole;
    erase(by_offset_.find(offset));
    if (size > nbytes) insert(offset + nbytes, size - nbytes);
    return offset;
  }

  void give(int64_t offset, int64_t nbytes) {
    int64_t end = offset + nbytes;
    if (auto next = by_offset_.find(end); next != by_offset_.end()) end += erase(next);
    offset -= take_hole_before(offset);
    insert(offset, end - offset);
  }

  // Takes the hole that ends at `offset`, and returns its size; 0 if there is none.
  int64_t take_hole_before(int64_t offset) {
    auto hole = by_offset_.lower_bound(offset);
    if (hole == by_offset_.begin()) return 0;
    --hole;
    return hole->first + hole->second == offset ? erase(hole) : 0;
  }

  int64_t free() const { return free_; }
  int64_t largest() const { return by_size_.empty() ? 0 : by_size_.rbegin()->first; }

 private:
  void insert(int64_t offset, int64_t nbytes) {
    by_offset_.emplace(offset, nbytes);
    by_size_.emplace(nbytes, offset);
    free_ += nbytes;
  }

  int64_t erase(std::map<int64_t, int64_t>::iterator hole) {
    auto [offset, nbytes] = *hole;
    by_size_.erase({nbytes, offset});
    by_offset_.erase(hole);
    free_ -= nbytes;
    return nbytes;
  }

  std::map<int64_t, int64_t> by_offset_;
  std::set<std::pair<int64_t, int64_t>> by_size_;
  int64_t free_ = 0;
};

}  // namespace tensorferry
