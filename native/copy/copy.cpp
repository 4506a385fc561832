// Scatter copy within one address space.
#include <algorithm>
#include <cstring>
#include <utility>

#include "bounce.h"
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
constexpr size_t kLine = 64;
constexpr size_t kAhead = 2048;  // How far a kernel's prefetching runs ahead of its copying.

char* pointer(Span span) { return reinterpret_cast<char*>(span.address); }

void prefetch(const char* start, size_t nbytes) {
  for (size_t at = 0; at < nbytes; at += kLine) __builtin_prefetch(start + at, 0, 2);
}

// `next` is where the source continues after these bytes: a hint for prefetching, never read.
using Kernel = void (*)(char* to, const char* from, size_t nbytes, const char* next);

void copy_plain(char* to, const char* from, size_t nbytes, const char* next) {
  prefetch(next, std::min(nbytes, kAhead));
  std::memcpy(to, from, nbytes);
}

// Not by memcpy, which on Zen 3 is as slow as the kernel's copy, at the same distances.
void copy_lines(char* to, const char* from, size_t nbytes, const char* next) {
  size_t done = 0;
  for (; done + kLine <= nbytes; done += kLine) {
    size_t wanted = done + kAhead;
    prefetch(wanted < nbytes ? from + wanted : next + (wanted - nbytes), kLine);
    std::memcpy(to + done, from + done, kLine);
  }
  std::memcpy(to + done, from + done, nbytes - done);
}

#ifdef __x86_64__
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
  const size_t ahead = std::min(kAhead / kLanes, length);
  for (size_t done = 0; done < length; done += kLine) {
    size_t wanted = done + ahead;
    const char* soon = wanted < length ? from + wanted : next + (wanted - length);
    for (size_t lane = 0; lane < kLanes; ++lane) {
      _mm_prefetch(soon + lane * length, _MM_HINT_T1);
      stream_line(to + lane * length + done, from + lane * length + done);
    }
  }
}

// Whether loads from `from` trail stores to `to` closely, within their pages. A CPU may take them
// for the same address, and wait for each store: between two lanes, Zen 3 then copies 3 to 7 times
// slower.
constexpr size_t kAliasWindow = 512;
bool aliases(const char* to, const char* from) {
  return (reinterpret_cast<uintptr_t>(to) - reinterpret_cast<uintptr_t>(from) - 1) % 4096 <
         kAliasWindow;
}

// Less than a line. An ordinary store must read its line first, and holds up those behind it.
void stream_edge(char* to, const char* from, size_t nbytes) {
  if ((reinterpret_cast<uintptr_t>(to) | nbytes) % sizeof(__m128i))
    return copy_plain(to, from, nbytes, from);
  for (size_t at = 0; at < nbytes; at += sizeof(__m128i))
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + at)));
}

void copy_streaming(char* to, const char* from, size_t nbytes, const char* next) {
  size_t head = -reinterpret_cast<uintptr_t>(to) % kLine;
  // Where partial lines at the edges are a large share, streaming is slower.
  if (nbytes < ((head | nbytes % kLine) ? 16 : 1) * kLine)
    return copy_plain(to, from, nbytes, next);
  stream_edge(to, from, head);
  size_t done = head;
  // Two lanes keep more reads in flight, which pays once each spans several pages.
  if (nbytes >= 16 << 10) {
    size_t length = (nbytes - done) / (2 * kLine) * kLine;
    while (aliases(to + length, from) || aliases(to, from + length)) length -= kAliasWindow;
    stream_lanes<2>(to + done, from + done, length, next);
    done += 2 * length;
  }
  size_t length = (nbytes - done) / kLine * kLine;
  stream_lanes<1>(to + done, from + done, length, next);
  done += length;
  stream_edge(to + done, from + done, nbytes - done);
}
#endif

// `source` and `destination` give spans as a Cursor does.
template <Kernel kernel, typename Source, typename Destination>
void copy_spans(Source& source, Destination& destination) {
  // Each small span is on a new page, whose translation and first lines take several spans' time
  // to arrive. So they are asked for when the span enters this ring.
  constexpr size_t kDepth = 8;
  Span ring[kDepth];
  auto refill = [&](Span& span) {
    span = source.take();
    prefetch(pointer(span), std::min<size_t>(span.nbytes, 4 * kLine));
  };
  for (Span& span : ring) refill(span);
  size_t front = 0;
  for (Span to = destination.take(); to.nbytes;) {
    Span& from = ring[front % kDepth];
    const char* start = pointer(from);
    int64_t nbytes = std::min(from.nbytes, to.nbytes);
    from = {from.address + nbytes, from.nbytes - nbytes};
    size_t next = front;
    if (!from.nbytes) {
      refill(from);
      next = ++front + (size_t(nbytes) <= kAhead / 2);
    }
    const Span& ahead = ring[next % kDepth];
    kernel(pointer(to), start, nbytes, ahead.nbytes ? pointer(ahead) : start);
    to = to.nbytes > nbytes ? Span{to.address + nbytes, to.nbytes - nbytes} : destination.take();
  }
}

template <typename Source>
void copy_chunk(Source source, Cursor destination, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
  if (streaming) {
    copy_spans<copy_streaming>(source, destination);
    return _mm_sfence();  // Streaming stores are not ordered by anything else, the gate included.
  }
#endif
  copy_spans<copy_plain>(source, destination);
}

// The bounce buffer, as one span.
struct Bounced {
  iovec rest;
  Span take() {
    return {reinterpret_cast<int64_t>(rest.iov_base), int64_t(std::exchange(rest.iov_len, 0))};
  }
};

}  // namespace

bool has_streaming_stores() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx2");
#else
  return false;
#endif
}

void copy(const Walk& source, const Walk& destination, Gate& gate, bool portable) {
  bool streaming = !portable && is_streamed(destination);
  auto copy_part = [&](int64_t begin, int64_t end) {
    gate.pass(
        [&] { copy_chunk(Cursor(source, begin, end), {destination, begin, end}, streaming); });
  };
  for_each_chunk(source.nbytes(), kChunk, copy_part, &destination);
}

bool is_streamed(const Walk& walk) {
  return walk.nbytes() >= kStreamFrom && has_streaming_stores();
}

iovec bounce_buffer(int64_t nbytes) {
  alignas(kLine) static thread_local char buffer[kBounceBytes];
  return {buffer, static_cast<size_t>(nbytes)};
}

void fill_bounce(const Walk& source, int64_t begin, int64_t end) {
  Cursor from(source, begin, end);
  Bounced to{bounce_buffer(end - begin)};
  copy_spans<copy_plain>(from, to);
}

iovec stage_bounce(const Walk& source, int64_t begin, int64_t end, int64_t offset) {
  iovec bytes{static_cast<char*>(bounce_buffer(0).iov_base) + offset, size_t(end - begin)};
  Cursor from(source, begin, end);
  Bounced to{bytes};
  copy_spans<copy_lines>(from, to);
  return bytes;
}

void drain_bounce(const Walk& destination, int64_t begin, int64_t end) {
  copy_chunk(Bounced{bounce_buffer(end - begin)}, {destination, begin, end}, true);
}

}  // namespace tensorferry
