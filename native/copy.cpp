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
// Streaming stores write whole cache lines without reading them first.
__attribute__((target("avx2"))) void copy_streaming(char* to, const char* from, size_t nbytes,
                                                    const char* next) {
  constexpr size_t kLine = 64, kAhead = 2048;
  size_t done = -reinterpret_cast<uintptr_t>(to) % kLine;
  // Where partial lines at the edges are a large share, mixing the two kinds of store is slower.
  if (nbytes < ((done | nbytes % kLine) ? 16 : 1) * kLine) return copy_plain(to, from, nbytes, next);
  if (done) std::memcpy(to, from, done);
  const size_t ahead = std::min(kAhead, nbytes);
  for (; done + kLine <= nbytes; done += kLine) {
    // The hardware's prefetcher stops at each page, and cannot know where the next piece is.
    size_t wanted = done + ahead;
    _mm_prefetch(wanted < nbytes ? from + wanted : next + (wanted - nbytes), _MM_HINT_T1);
    auto in = reinterpret_cast<const __m256i*>(from + done);
    auto out = reinterpret_cast<__m256i*>(to + done);
    __m256i low = _mm256_loadu_si256(in), high = _mm256_loadu_si256(in + 1);
    _mm256_stream_si256(out, low);
    _mm256_stream_si256(out + 1, high);
  }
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
