// The store's index, in shared memory. The node alone writes it; readers take no lock.
//
// A reader notes `sequence`, looks its keys up, publishes its pins, fences, and accepts the result
// only if `sequence` is still the same even number. The node makes it odd for each change, and
// looks at the pins, after a fence, before it reuses or moves any bytes. So one of them sees the
// other.
#pragma once

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <ctime>
#include <string_view>

#include "../copy/walk.h"

namespace tensorferry {

// A record in the arena is the value, an 8-byte time of last use, and the key.
struct Entry {
  uint64_t version;  // 0 in an empty slot.
  int64_t offset, nbytes;
  int64_t expires;  // Nanoseconds since 1970, or 0.
  uint32_t hash;
  uint16_t key_size;
  uint8_t cache;
  uint8_t chained;  // A block, whose place in the order of eviction is kept elsewhere. Node only.

  int64_t stamp_at() const { return offset + (nbytes + 7) / 8 * 8; }
  int64_t key_at() const { return stamp_at() + 8; }
  int64_t extent() const { return (key_at() - offset + key_size + 63) / 64 * 64; }
  bool expired(int64_t now) const { return expires && expires <= now; }
};

struct IndexHeader {
  std::atomic<uint64_t> sequence;
  std::atomic<uint64_t> slots;  // A power of two. The table is entries [slots, 2 * slots).
  uint64_t life_word;           // Which word of `life` has its owner's thread id.
  pthread_mutex_t life;         // Robust, and held by the node, so the kernel marks its death.
};

constexpr uint64_t kFirstSlots = 1024;  // The entries before this many leave room for the header.
static_assert(sizeof(IndexHeader) <= kFirstSlots * sizeof(Entry));

inline int64_t nanoseconds(clockid_t clock) {
  timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

inline uint32_t hash_of(std::string_view key) {
  uint64_t hash = key.size();
  for (size_t at = 0; at < key.size(); at += 8) {
    uint64_t word = 0;
    std::memcpy(&word, key.data() + at, std::min<size_t>(8, key.size() - at));
    hash = (hash ^ word) * 0x9E3779B97F4A7C15;
    hash ^= hash >> 29;
  }
  return hash * 0x9E3779B97F4A7C15 >> 32;
}

// A view of the index and the arena, from either side.
struct Index {
  Span index, arena;

  IndexHeader& header() const { return *reinterpret_cast<IndexHeader*>(index.address); }
  Entry* table(uint64_t slots) const { return reinterpret_cast<Entry*>(index.address) + slots; }
  char* at(int64_t offset) const { return reinterpret_cast<char*>(arena.address) + offset; }
  std::string_view key_of(const Entry& entry) const { return {at(entry.key_at()), entry.key_size}; }
  std::atomic<int64_t>& stamp_of(const Entry& entry) const {
    return *reinterpret_cast<std::atomic<int64_t>*>(at(entry.stamp_at()));
  }

  // The key's slot, or else the empty one where it would go, with a copy of it in `entry`. While
  // the node is writing, the answer is arbitrary, but stays within both mappings.
  Entry* probe(std::string_view key, uint32_t hash, Entry& entry) const {
    uint64_t slots = header().slots.load(std::memory_order_acquire);
    for (uint64_t step = 0; step < slots; ++step) {
      Entry* slot = table(slots) + ((hash + step) & (slots - 1));
      std::memcpy(&entry, slot, sizeof entry);
      std::atomic_signal_fence(std::memory_order_seq_cst);  // Use the copy, never the slot again.
      if (!entry.version) return slot;
      if (entry.hash == hash && entry.key_size == key.size() && fits(entry) && key_of(entry) == key)
        return slot;
    }
    entry = {};
    return nullptr;
  }

  bool fits(const Entry& entry) const {
    uint64_t size = arena.nbytes;
    return uint64_t(entry.offset) < size && uint64_t(entry.nbytes) < size &&
           entry.offset + entry.extent() <= arena.nbytes;
  }
};

}  // namespace tensorferry
