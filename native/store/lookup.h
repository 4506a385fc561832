// A client's side of the index: lookups, and the table in which it publishes its pins.
// One thread at a time uses it.
#pragma once

#include <vector>

#include "index.h"

namespace tensorferry {

// The start of a pin table. The pins follow it: (offset, size), with size 0 in a free slot.
struct PinHeader {
  std::atomic<int64_t> used;   // Slots that have ever held a pin.
  std::atomic<int64_t> ready;  // 0 in a forked child's, until it has copied its pins in.
  std::atomic<int64_t> forks;  // Children's tables that were sent to the node.
  int64_t reads, read_bytes;
  int64_t kept;  // The first slots, if a forked child relies on them. None is cleared or reused.
  int64_t unused[2];
};

struct Found {
  Entry entry;  // Its version is 0 if the key is absent, and then nothing is pinned.
  int64_t slot;
};

class Lookup {
 public:
  // `index.arena` must be writable, for the times of last use.
  Lookup(Index index, Span table) : index_(index) { switch_table(table); }

  bool node_is_alive() const;
  // One snapshot of the keys, with each value pinned. False if the node kept interfering.
  bool find(const std::string_view* keys, size_t count, Found* found);
  bool contains(std::string_view key, bool& present) const;

  // For bytes that the node is holding for us until we have pinned them.
  int64_t pin(int64_t offset, int64_t nbytes);
  void unpin(int64_t slot);
  // Publishes the pins in another table. A forked child's changes are private until it does this.
  void switch_table(Span table);

 private:
  void publish(int64_t slot);
  PinHeader& header() const { return *reinterpret_cast<PinHeader*>(table_.address); }

  Index index_;
  Span table_{};
  int generation_ = 0;      // Of the process that the table belongs to.
  std::vector<Span> pins_;  // A private copy, which a fork snapshots.
  std::vector<int64_t> free_;
};

}  // namespace tensorferry
