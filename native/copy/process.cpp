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
  const bool bounce = is_streamed(destination);
  std::atomic<int> failure{0};
  for_each_chunk(source.nbytes(), kBounceBytes, [&](int64_t begin, int64_t end) {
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
  });
  if (failure) throw std::system_error(failure, std::generic_category());
}

}  // namespace tensorferry
