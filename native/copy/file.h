#pragma once

#include "walk.h"

namespace tensorferry {

// Writes all of `source` to a file, from `offset`. Throws std::system_error.
void write_file(int fd, int64_t offset, const Walk& source);

}  // namespace tensorferry
