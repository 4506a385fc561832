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
  // Makes them all visible at once, with versions from `version` up. The table must have room.
  void publish(Reservation& reservation, uint64_t version, int64_t expires, bool cache);
  // The same, for entries that have their own version, expiry and kind. Version 0 discards one.
  void publish_labelled(Reservation& reservation);
  void remove(const Keys& keys);
  void mark_chained(const Keys& keys);
  std::optional<Entry> find(std::string_view key) const;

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
  int64_t plain_bytes = 0;                             // Of the records that are not cache values.
  int64_t newly_retired_bytes = 0, newly_retired = 0;  // Since the last `reclaim`.

 private:
  void retire(const Entry& entry);
  void unlink(const Entry& entry);

  Index index_;
  Allocator allocator_;
  std::vector<Span> retired_;  // Offsets and sizes that readers may still have pinned.
};

}  // namespace tensorferry
