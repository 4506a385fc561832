// One side of a transfer: scattered pieces of memory, visited in order as one stream of bytes.
#pragma once

#include <sys/uio.h>

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace tensorferry {

struct Span {
  int64_t address;
  int64_t nbytes;
};

using Loop = std::pair<int64_t, int64_t>;  // count, stride in bytes
constexpr size_t kMaxLoops = 64;           // As many axes as a numpy array can have.

// A piece of `run` bytes at every base + row + index * stride. The last loop turns fastest.
struct Pieces {
  std::vector<int64_t> bases;
  std::vector<int64_t> rows;
  std::vector<Loop> loops;
  int64_t run;
};

// Pieces whose bases are offsets, each into the region of the same index.
struct Group {
  std::vector<int64_t> regions;
  Pieces pieces;
};

class Walk {
 public:
  Walk() = default;
  Walk(const std::vector<Group>& groups, const std::vector<Span>& regions);  // Throws as `add`.
  Walk(const void* start, int64_t nbytes);

  // `pieces.bases[i]` is an offset into `regions[region_ids[i]]`. Throws std::invalid_argument
  // unless every piece lies inside its region, so a Walk is safe to build from a peer's numbers.
  void add(Pieces pieces, const std::vector<int64_t>& region_ids, const std::vector<Span>& regions);
  int64_t nbytes() const { return ends_.empty() ? 0 : ends_.back(); }
  int64_t pieces() const;  // How many there are, before any are merged.
  // The same stream, cut down to `nbytes` from `begin`. Nothing can be added to it.
  Walk part(int64_t begin, int64_t nbytes) const;

  const Pieces& group(size_t number) const { return groups_[number]; }
  // The stream positions of a group. In a part, the first may start before 0.
  int64_t start_of(size_t number) const { return number ? ends_[number - 1] : -skipped_; }
  int64_t end_of(size_t number) const { return ends_[number]; }

 private:
  friend class Cursor;
  std::vector<Pieces> groups_;
  std::vector<int64_t> ends_;  // the stream position at which each group ends
  int64_t skipped_ = 0;        // of the first group
};

// Throws std::invalid_argument.
void require_same_size(const Walk& source, const Walk& destination);

// Reads the part [begin, end) of a Walk's stream.
class Cursor {
 public:
  Cursor(const Walk& walk, int64_t begin, int64_t end);

  // The next contiguous bytes, with adjacent pieces merged. Empty at the end.
  Span take();
  // The same, into at most `capacity` vectors. Returns how many were filled.
  size_t fill(iovec* vectors, size_t capacity);

 private:
  void seek(size_t group, int64_t position);
  void step();

  const Walk& walk_;
  int64_t left_;
  size_t group_ = 0, base_ = 0, row_ = 0;
  std::array<int64_t, kMaxLoops> index_{};
  int64_t within_row_ = 0;
  Span piece_{};
};

// Drops `nbytes` from the front of a list of vectors, after a partial read or write.
void consume(iovec*& vectors, size_t& count, size_t nbytes);

}  // namespace tensorferry
