#include "index_writer.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <stdexcept>

namespace tensorferry {

IndexWriter::IndexWriter(Index index) : index_(index) { index_.header().slots = kFirstSlots; }

void IndexWriter::come_alive() {
  IndexHeader& header = index_.header();
  pthread_mutexattr_t kind;
  pthread_mutexattr_init(&kind);
  pthread_mutexattr_setpshared(&kind, PTHREAD_PROCESS_SHARED);
  pthread_mutexattr_setrobust(&kind, PTHREAD_MUTEX_ROBUST);
  if (pthread_mutex_init(&header.life, &kind) || pthread_mutex_lock(&header.life))
    throw std::runtime_error("this system has no robust mutexes");
  // The futex is the first word with the owner's id, wherever the C library keeps it.
  int words[sizeof header.life / sizeof(int)];
  std::memcpy(words, &header.life, sizeof words);
  header.life_word = std::find(words, std::end(words), syscall(SYS_gettid)) - words;
}

void IndexWriter::begin_change() {
  ++index_.header().sequence;
  std::atomic_thread_fence(std::memory_order_seq_cst);
}

void IndexWriter::end_change() { ++index_.header().sequence; }

void IndexWriter::rehash(uint64_t slots) {
  if (slots <= index_.header().slots || slots & (slots - 1) ||
      slots > index_.index.nbytes / (2 * sizeof(Entry)))
    throw std::invalid_argument("the index cannot have that size");
  Entry* table = index_.table(slots);  // Readers go on using the old one meanwhile.
  for_each([&](const Entry& entry) {
    uint64_t at = entry.hash;
    while (table[at & (slots - 1)].version) ++at;
    table[at & (slots - 1)] = entry;
  });
  index_.header().slots = slots;
}

std::optional<Reservation> IndexWriter::reserve(const Keys& keys,
                                                const std::vector<int64_t>& sizes) {
  if (keys.size() != sizes.size()) throw std::invalid_argument("each key needs one size");
  std::vector<Entry> entries;
  int64_t total = 0;
  for (size_t i = 0; i < keys.size(); ++i) {
    if (keys[i].size() > UINT16_MAX || sizes[i] < 0) throw std::invalid_argument("bad key or size");
    if (sizes[i] > index_.arena.nbytes || total > index_.arena.nbytes) return {};
    entries.push_back({0, 0, sizes[i], 0, hash_of(keys[i]), uint16_t(keys[i].size()), 0, 0});
    total += entries.back().extent();
  }
  if (total > allocator_.free()) return {};
  // One stretch for the whole batch is quicker, and is mostly freed together too.
  int64_t next = total ? allocator_.take(total) : 0;
  for (size_t i = 0; i < entries.size(); ++i) {
    int64_t extent = entries[i].extent();
    entries[i].offset = next < 0 ? allocator_.take(extent) : std::exchange(next, next + extent);
    if (entries[i].offset < 0) {
      while (i--) allocator_.give(entries[i].offset, entries[i].extent());
      return {};
    }
    std::memcpy(index_.at(entries[i].key_at()), keys[i].data(), keys[i].size());
  }
  return Reservation{std::move(entries)};
}

void IndexWriter::discard(Reservation& reservation) {
  for (const Entry& entry : std::exchange(reservation.entries, {})) retire(entry);
}

void IndexWriter::publish(Reservation& reservation, uint64_t version, int64_t expires, bool cache) {
  if (!version) throw std::invalid_argument("versions start at 1");
  for (Entry& entry : reservation.entries) {
    entry.version = version++;
    entry.expires = expires;
    entry.cache = cache;
  }
  publish_labelled(reservation);
}

void IndexWriter::publish_labelled(Reservation& reservation) {
  if (count + reservation.entries.size() >= index_.header().slots)
    throw std::invalid_argument("the index is full");
  int64_t now = nanoseconds(CLOCK_MONOTONIC);
  begin_change();
  for (Entry entry : std::exchange(reservation.entries, {})) {
    if (!entry.version) {
      retire(entry);
      continue;
    }
    // Times of last use follow the batch's order, and precede any later use.
    index_.stamp_of(entry).store(now++, std::memory_order_relaxed);
    Entry old;
    *index_.probe(index_.key_of(entry), entry.hash, old) = entry;
    if (old.version) unlink(old);
    ++count;
    cache_count += entry.cache;
    if (!entry.cache) plain_bytes += entry.extent();
  }
  end_change();
}

void IndexWriter::remove(const Keys& keys) {
  uint64_t slots = index_.header().slots, mask = slots - 1;
  Entry* table = index_.table(slots);
  begin_change();
  for (std::string_view key : keys) {
    Entry entry;
    uint64_t hole = index_.probe(key, hash_of(key), entry) - table;
    if (!entry.version) continue;
    unlink(entry);
    // Backward-shift deletion: move up the entries that probed past this slot, for no tombstones.
    for (uint64_t at = (hole + 1) & mask; table[at].version; at = (at + 1) & mask)
      if (((at - table[at].hash) & mask) >= ((at - hole) & mask))
        table[std::exchange(hole, at)] = table[at];
    table[hole] = {};
  }
  end_change();
}

void IndexWriter::mark_chained(const Keys& keys) {
  for (std::string_view key : keys) {
    Entry entry;
    Entry* slot = index_.probe(key, hash_of(key), entry);
    if (entry.version) slot->chained = 1;  // No reader uses it, so this is not a change.
  }
}

std::optional<Entry> IndexWriter::find(std::string_view key) const {
  Entry entry;
  index_.probe(key, hash_of(key), entry);
  return entry.version ? std::optional(entry) : std::nullopt;
}

void IndexWriter::unlink(const Entry& entry) {
  --count;
  cache_count -= entry.cache;
  if (!entry.cache) plain_bytes -= entry.extent();
  retire(entry);
}

void IndexWriter::retire(const Entry& entry) {
  retired_.push_back({entry.offset, entry.extent()});
  newly_retired_bytes_ += entry.extent();
  ++newly_retired_;
}

void IndexWriter::reclaim(const Pinned& pinned) {
  Span run{0, 0};  // Neighbours are freed in one piece.
  for (Span span : std::exchange(retired_, {})) {
    if (std::binary_search(pinned.begin(), pinned.end(), span.address)) {
      retired_.push_back(span);
    } else if (span.address == run.address + run.nbytes) {
      run.nbytes += span.nbytes;
    } else {
      if (run.nbytes) allocator_.give(run.address, run.nbytes);
      run = span;
    }
  }
  if (run.nbytes) allocator_.give(run.address, run.nbytes);
  newly_retired_bytes_ = newly_retired_ = 0;
  pins_seen_ = pinned.size();
}

void IndexWriter::compact(const Pinned& pinned, int64_t nbytes) {
  std::vector<Entry*> movable;
  for_each([&](Entry& entry) {
    if (!std::binary_search(pinned.begin(), pinned.end(), entry.offset)) movable.push_back(&entry);
  });
  std::sort(movable.begin(), movable.end(),
            [](Entry* a, Entry* b) { return a->offset < b->offset; });
  for (Entry* entry : movable) {
    if (allocator_.largest() >= nbytes) return;
    if (int64_t hole = allocator_.take_hole_before(entry->offset)) {
      std::memmove(index_.at(entry->offset - hole), index_.at(entry->offset), entry->extent());
      entry->offset -= hole;
      allocator_.give(entry->offset + entry->extent(), hole);
    }
  }
}

}  // namespace tensorferry
