// Writes to a file through the bounce buffer. A file takes one write at a time, so one thread waits
// for memory while another is in the kernel, which then copies from the cache.
#include "file.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <system_error>

#include "bounce.h"
#include "pool.h"

namespace tensorferry {
namespace {

constexpr int kWriters = 2;  // More would only queue for the file's lock.

// Returns 0 or an errno.
int write_all(int fd, iovec bytes, int64_t offset) {
  iovec* rest = &bytes;
  for (size_t count = 1; count;) {
    ssize_t written = pwritev(fd, rest, 1, offset);
    if (written < 0 && errno == EINTR) continue;
    if (written <= 0) return written ? errno : EIO;
    consume(rest, count, written);
    offset += written;
  }
  return 0;
}

}  // namespace

void write_file(int fd, int64_t offset, const Walk& source) {
  if (!source.nbytes()) return;
  // Chunks start at round offsets of the file, as the buffer does in memory. The page cache then
  // takes large pages, and the kernel never copies to just ahead of its source, where Zen 3 is
  // slow.
  const int64_t lead = offset % kBounceBytes;
  std::atomic<int> failure{0};
  auto write_chunk = [&](int64_t begin, int64_t end) {
    if (failure) return;
    begin = std::max<int64_t>(begin - lead, 0), end -= lead;
    iovec bytes = stage_bounce(source, begin, end, (offset + begin) % kBounceBytes);
    if (int error = write_all(fd, bytes, offset + begin)) failure = error;
  };
  for_each_chunk(lead + source.nbytes(), kBounceBytes, write_chunk, nullptr, kWriters);
  if (failure) throw std::system_error(failure, std::generic_category());
}

}  // namespace tensorferry
