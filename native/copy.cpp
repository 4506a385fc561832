// Scatter copy within one address space.
#include <algorithm>
#include <cstring>

#include "move.h"
#include "pool.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace tensorferry {
namespace {

constexpr int64_t kChunk = 256 << 10;
// A smaller copy is better left in the cache for whoever reads it next.
constexpr int64_t kStreamFrom = 512 << 10;

// `next` is where the source continues after these bytes: a hint for prefetching, never read.
using Kernel = void (*)(char* to, const char* from, size_t nbytes, const char* next);

void copy_plain(char* to, const char* from, size_t nbytes, const char*) {
  std::memcpy(to, from, nbytes);
}

#ifdef __x86_64__
constexpr size_t kLine = 64;

// Streaming stores write a whole cache line without reading it first.
__attribute__((target("avx2"))) inline void stream_line(char* to, const char* from) {
  auto in = reinterpret_cast<const __m256i*>(from);
  auto out = reinterpret_cast<__m256i*>(to);
  __m256i low = _mm256_loadu_si256(in), high = _mm256_loadu_si256(in + 1);
  _mm256_stream_si256(out, low);
  _mm256_stream_si256(out + 1, high);
}

// Copies `kLanes` neighbouring stretches of `length` bytes side by side. The hardware's prefetcher
// stops at each page, and cannot know where the next piece is.
template <size_t kLanes>
__attribute__((target("avx2"))) void stream_lanes(char* to, const char* from, size_t length,
                                                  const char* next) {
  const size_t ahead = std::min(2048 / kLanes, length);
  for (size_t done = 0; done < length; done += kLine) {
    size_t wanted = done + ahead;
    const char* soon = wanted < length ? from + wanted : next + (wanted - length);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      _mm_prefetch(soon + lane * length, _MM_HINT_T1);
      stream_line(to + lane * length + done, from + lane * length + done);
    }
  }
}

void copy_streaming(char* to, const char* from, size_t nbytes, const char* next) {
  size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  // Where partial lines at the edges are a large share, mixing the two kinds of store is slower.
  if (nbytes < ((head | nbytes % kLine) ? 16 : 1) * kLine)
    return copy_plain(to, from, nbytes, next);
  if (head) std::memcpy(to, from, head);
  // Two lanes keep more reads in flight, which pays once each spans several pages.
  size_t lanes = nbytes < (16 << 10) ? 1 : 2, length = (nbytes - head) / (lanes * kLine) * kLine;
  (lanes == 1 ? stream_lanes<1> : stream_lanes<2>)(to + head, from + head, length, next);
  size_t done = head + lanes * length;
  if (done < nbytes) std::memcpy(to + done, from + done, nbytes - done);
}
#endif

template <Kernel kernel>
void copy_chunk(Cursor source, Cursor destination) {
  Span from = source.take(), next = source.take(), to = destination.take();
  while (from.nbytes) {
    int64_t nbytes = std::min(from.nbytes, to.nbytes);
    Span rest{from.address + nbytes, from.nbytes - nbytes};
    if (!rest.nbytes) rest = std::exchange(next, source.take());
    kernel(reinterpret_cast<char*>(to.address), reinterpret_cast<const char*>(from.address), nbytes,
           reinterpret_cast<const char*>(rest.address));
    from = rest;
    to = to.nbytes > nbytes ? Span{to.address + nbytes, to.nbytes - nbytes} : destination.take();
  }
}

}  // namespace

bool has_streaming_stores() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

void copy(const Walk& source, const Walk& destination, Gate& gate, bool portable) {
  [[maybe_unused]] bool streaming =
      !portable && source.nbytes() >= kStreamFrom && has_streaming_stores();
  for_each_chunk(source.nbytes(), kChunk, [&](int64_t begin, int64_t end) {
    gate.pass([&] {
      Cursor from(source, begin, end), to(destination, begin, end);
#ifdef __x86_64__
      if (streaming) {
        copy_chunk<copy_streaming>(from, to);
        _mm_sfence();  // Streaming stores are not ordered by anything else, the gate included.
        return;
      }
#endif
      copy_chunk<copy_plain>(from, to);
    });
  });
}

}  // namespace tensorferry
