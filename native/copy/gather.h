// Lays out two walks for the GPU kernel in src/tensorferry/cuda/gather.cu, which describes the
// table.
#pragma once

#include "walk.h"

namespace tensorferry {

struct GatherTable {
  std::vector<int64_t> words;
  int64_t tiles = 0;

  // The walks must be of one size.
  GatherTable(const Walk& source, const Walk& destination);
};

}  // namespace tensorferry
