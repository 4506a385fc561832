// A flat list of copies between addresses, and the plan that does the same in nested loops.
#pragma once

#include <deque>

#include "walk.h"

namespace tensorferry {

class Table {
 public:
  struct Copy {
    int64_t source, destination, nbytes;
  };

  // Throws std::invalid_argument, and then adds nothing.
  void add(const std::vector<int64_t>& sources, const std::vector<int64_t>& destinations,
           const std::vector<int64_t>& lengths);
  size_t size() const { return copies_.size(); }
  int64_t nbytes() const { return nbytes_; }

  // The source's and the destination's pieces for the copies [begin, end). Evenly spaced copies
  // become a loop, such as the tokens of a page; loops of one shape become rows, such as the pages
  // of a layer; and regions with the same rows share them, such as the layers.
  //
  // Each side's regions are sorted and disjoint. Throws std::invalid_argument for a copy that does
  // not lie within one of them.
  std::vector<std::pair<Group, Group>> fold(size_t begin, size_t end,
                                            const std::vector<Span>& source_regions,
                                            const std::vector<Span>& destination_regions) const;

 private:
  std::deque<Copy> copies_;  // Growing it copies nothing, and needs no fresh mapping.
  int64_t nbytes_ = 0;
};

}  // namespace tensorferry
