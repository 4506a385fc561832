// The kernel's own copy waits for memory at the start of each piece, and reads the lines that it
// writes. It is often faster to give it a buffer that stays in the cache, and to copy the rest of
// the way ourselves.
#pragma once

#include "walk.h"

namespace tensorferry {

constexpr int64_t kBounceBytes = 256 << 10;  // A fraction of a core's second-level cache.

// Whether `drain_bounce` has streaming stores for this walk. Without them the extra copy does not
// pay.
bool is_streamed(const Walk& walk);

// The first `nbytes` of the calling thread's buffer.
iovec bounce_buffer(int64_t nbytes);

// Copy between the buffer and the part [begin, end) of a walk that `is_streamed`.
void fill_bounce(const Walk& source, int64_t begin, int64_t end);
void drain_bounce(const Walk& destination, int64_t begin, int64_t end);

// Copies a part of any walk to `offset` in the buffer, at one speed whatever its alignment.
// Returns the copy.
iovec stage_bounce(const Walk& source, int64_t begin, int64_t end, int64_t offset);

}  // namespace tensorferry
