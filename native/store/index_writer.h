// The node's side of the index and the arena. One thread at a time uses it.
#pragma once

#include <optional>
#include <vector>

#include "allocator.h"
#include "index.h"

namespace tensorferry {

using Keys = std::vector<std::string_view>;
using Pinned = std::vector<int64_t>;  // Offsets, sorted.

// Records that are allocated but not yet visible. Publishing or discarding it empties it.
struct Reservation {
  std::vector<Entry> entries;
};

class IndexWriter {
 public:
  // The index must be zeroed, with pages for its first table.
  explicit IndexWriter(Index index);
  // From now until the calling thread ends, readers see the node as alive.
  void come_alive();

  // Adds arena bytes, or moves to a larger table. The caller has allocated their pages.
  void extend(int64_t offset, int64_t nbytes) { allocator_.give(offset, nbytes); }
  void rehash(uint64_t slots);

  // All of them or none.
  std::optional<Reservation> reserve(const Keys& keys, const std::vector<int64_t>& sizes);
  void discard(Reservation& reservation);
  // The first of `count` versions that no value has had.
  uint64_t new_versions(uint64_t count) { return (next_version_ += count) - count; }
  // Whether the table has room for that many more keys, and stays quick to probe.
  bool can_index(uint64_t keys) const { return count + keys <= index_.header().slots * 3 / 4; }
  // Makes them all visible at once, with versions from `version` up. The table must have room.
  void publish(Reservation& reservation, uint64_t version, int64_t expires, bool cache);
  // The same, for entries that have their own version, expiry and kind. Version 0 discards one.
  void publish_labelled(Reservation& reservation);
  void remove(const Keys& keys);
  void mark_chained(const Keys& keys);
  std::optional<Entry> find(std::string_view key) const;

  // Reading the pins costs in proportion to their number, so it waits for enough to free.
  bool should_reclaim() const {
    return newly_retired_bytes_ >= 1 << 20 || newly_retired_ > 256 + pins_seen_ / 8;
  }
  // Frees what was replaced, removed or discarded, unless it is pinned. Read the pins after that.
  void reclaim(const Pinned& pinned);
  // Slides unpinned records down until a hole of `nbytes` appears. Read the pins after
  // `begin_change`, and call `end_change` afterwards.
  void compact(const Pinned& pinned, int64_t nbytes);
  void begin_change();
  void end_change();

  template <typename Visit>
  void for_each(Visit visit) const {
    uint64_t slots = index_.header().slots;
    for (Entry *slot = index_.table(slots), *end = slot + slots; slot != end; ++slot)
      if (slot->version) visit(*slot);
  }

  const Index& index() const { return index_; }
  const Allocator& allocator() const { return allocator_; }
  int64_t count = 0, cache_count = 0;
  int64_t plain_bytes = 0;  // Of the records that are not cache values.

 private:
  void retire(const Entry& entry);
  void unlink(const Entry& entry);

  Index index_;
  Allocator allocator_;
  std::vector<Span> retired_;  // Offsets and sizes that readers may still have pinned.
  int64_t newly_retired_bytes_ = 0, newly_retired_ = 0;  // Since the last `reclaim`,
  int64_t pins_seen_ = 0;                                // which was given this many.
  uint64_t next_version_ = 1;
};

}  // namespace tensorferry
