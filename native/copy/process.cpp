// Scatter copy from another process's address space.
#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

#include "bounce.h"
#include "move.h"
#include "pool.h"

namespace tensorferry {
namespace {

// From this size, the kernel copies a piece as fast by itself as with the bounce buffer.
constexpr int64_t kLargePiece = 256 << 10;
// Threads that pin parts of one huge page wait for each other. So they take larger chunks, where
// the copy is long enough for each to have several.
constexpr int64_t kLargeChunk = 1 << 20, kLongCopy = 32 << 20;

bool has_large_pieces(const Walk& walk) { return walk.nbytes() / kLargePiece >= walk.pieces(); }

// `refill(vectors)` gives the next local vectors, and their number. Returns 0 or an errno.
template <typename Refill>
int read_chunk(pid_t pid, Cursor source, Refill refill) {
  iovec remote_storage[IOV_MAX], local_storage[IOV_MAX];
  iovec *remote = nullptr, *local = nullptr;
  size_t remotes = 0, locals = 0;
  for (;;) {
    if (!remotes) remotes = source.fill(remote = remote_storage, IOV_MAX);
    if (!remotes) return 0;
    if (!locals) locals = refill(local = local_storage);
    // The call stops at the end of the shorter list.
    ssize_t moved = process_vm_readv(pid, local, locals, remote, remotes, 0);
    if (moved <= 0) return moved ? errno : EFAULT;
    consume(remote, remotes, moved);
    consume(local, locals, moved);
  }
}

}  // namespace

void read_process(pid_t pid, const Walk& source, const Walk& destination, Gate& gate) {
  const bool large = has_large_pieces(source) && has_large_pieces(destination);
  const bool bounce = !large && is_streamed(destination);
  const int64_t chunk = large && source.nbytes() >= kLongCopy ? kLargeChunk : kBounceBytes;
  std::atomic<int> failure{0};
  auto read_part = [&](int64_t begin, int64_t end) {
    if (failure) return;
    gate.pass([&] {
      Cursor to(destination, begin, end);
      int error = read_chunk(pid, {source, begin, end}, [&](iovec* local) -> size_t {
        if (!bounce) return to.fill(local, IOV_MAX);
        *local = bounce_buffer(end - begin);
        return 1;
      });
      if (error) failure = error;
      if (bounce && !error) drain_bounce(destination, begin, end);
    });
  };
  for_each_chunk(source.nbytes(), chunk, read_part, &destination);
  if (failure) throw std::system_error(failure, std::generic_category());
}

}  // namespace tensorferry
