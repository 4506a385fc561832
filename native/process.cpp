// Scatter copy from another process's address space.
#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

#include "move.h"
#include "pool.h"

namespace tensorferry {
namespace {

constexpr int64_t kChunk = 256 << 10;

// Returns 0 or an errno.
int read_chunk(pid_t pid, Cursor source, Cursor destination) {
  iovec remote_storage[IOV_MAX], local_storage[IOV_MAX];
  iovec *remote = nullptr, *local = nullptr;
  size_t remotes = 0, locals = 0;
  for (;;) {
    if (!remotes) remotes = source.fill(remote = remote_storage, IOV_MAX);
    if (!locals) locals = destination.fill(local = local_storage, IOV_MAX);
    if (!remotes) return 0;
    // The call stops at the end of the shorter list.
    ssize_t moved = process_vm_readv(pid, local, locals, remote, remotes, 0);
    if (moved <= 0) return moved ? errno : EFAULT;
    consume(remote, remotes, moved);
    consume(local, locals, moved);
  }
}

}  // namespace

void read_process(pid_t pid, const Walk& source, const Walk& destination, Gate& gate) {
  std::atomic<int> failure{0};
  for_each_chunk(source.nbytes(), kChunk, [&](int64_t begin, int64_t end) {
    if (failure) return;
    gate.pass([&] {
      if (int error = read_chunk(pid, {source, begin, end}, {destination, begin, end}))
        failure = error;
    });
  });
  if (failure) throw std::system_error(failure, std::generic_category());
}

}  // namespace tensorferry
