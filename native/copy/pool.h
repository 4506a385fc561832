// The threads that share out a large copy.
#pragma once

#include <climits>
#include <cstdint>
#include <functional>

#include "walk.h"

namespace tensorferry {

// How many threads a large copy uses: the calling thread's allowed CPUs, up to the process's
// quota and a fixed limit.
int copy_threads();

// Calls `work(begin, end)` for chunks that cover [0, nbytes), on the calling thread and on helpers
// that take its CPU affinity, or the part of it that is near `destination`. `work` must not throw.
// Any number of threads may call this at once.
void for_each_chunk(int64_t nbytes, int64_t chunk,
                    const std::function<void(int64_t, int64_t)>& work,
                    const Walk* destination = nullptr, int max_threads = INT_MAX);

}  // namespace tensorferry
