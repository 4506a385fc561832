// The planner's arithmetic: from two block tables to the pieces of both sides of a copy.
#pragma once

#include "walk.h"

namespace tensorferry {

// How one side lays out a box. Its first axis is cut into blocks, and strides are in bytes.
struct Strides {
  int64_t block_size, block_stride;
  std::vector<int64_t> axes;
};

// Pairs of shards with the same form are walked in the same way, and differ only in their bases.
struct Form {
  std::vector<int64_t> lengths;  // Of the box, along all axes but the first.
  int64_t itemsize;
  Strides source, destination;
};

struct BlockTable {
  const int64_t* blocks;
  size_t size;
};

// The source's and the destination's pieces for positions [start, end), without their bases. Each
// row crosses no block boundary on either side, and there is a pair for each length of row.
// Throws std::invalid_argument if a table is too short.
std::vector<std::pair<Pieces, Pieces>> cut(const Form& form, int64_t start, int64_t end,
                                           BlockTable source, BlockTable destination);

}  // namespace tensorferry
