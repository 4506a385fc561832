#include "lookup.h"

#include <linux/futex.h>
#include <sched.h>

#include <stdexcept>

namespace tensorferry {
namespace {

constexpr int kAttempts = 8;

int generation = 0;
[[maybe_unused]] const int at_fork = pthread_atfork(nullptr, nullptr, [] { ++generation; });

// Runs `read` until it has seen the index unchanged, with `undo` after each failure.
template <typename Read, typename Undo>
bool consistently(const IndexHeader& header, Read read, Undo undo) {
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    uint64_t before = header.sequence.load(std::memory_order_acquire);
    if (before % 2 == 0) {
      read();
      std::atomic_thread_fence(std::memory_order_seq_cst);
      if (header.sequence.load(std::memory_order_acquire) == before) return true;
      undo();
    }
    sched_yield();
  }
  return false;
}

// `now` starts as 0, and is read when it is first needed, so that a batch expires at one moment.
Entry live_entry(const Index& index, std::string_view key, int64_t& now) {
  Entry entry;
  index.probe(key, hash_of(key), entry);
  if (entry.expires && !now) now = nanoseconds(CLOCK_REALTIME);
  return entry.expired(now) ? Entry{} : entry;
}

}  // namespace

bool Lookup::node_is_alive() const {
  const IndexHeader& header = index_.header();
  auto words = reinterpret_cast<const std::atomic<int>*>(&header.life);
  return generation_ == generation && words[header.life_word] & FUTEX_TID_MASK;
}

bool Lookup::find(const std::string_view* keys, size_t count, Found* found) {
  if (pins_.size() - free_.size() + count > (table_.nbytes - sizeof(PinHeader)) / sizeof(Span))
    throw std::length_error("this process holds too many values from the store");
  auto read = [&] {
    int64_t now = 0;
    for (size_t i = 0; i < count; ++i) {
      Entry entry = live_entry(index_, keys[i], now);
      found[i] = {entry, entry.version ? pin(entry.offset, entry.nbytes) : -1};
    }
  };
  auto undo = [&] {
    for (size_t i = 0; i < count; ++i)
      if (found[i].entry.version) unpin(found[i].slot);
  };
  if (!consistently(index_.header(), read, undo)) return false;
  int64_t now = nanoseconds(CLOCK_MONOTONIC);
  for (size_t i = 0; i < count; ++i) {
    if (!found[i].entry.version) continue;
    index_.stamp_of(found[i].entry).store(now++, std::memory_order_relaxed);
    ++header().reads;
    header().read_bytes += found[i].entry.nbytes;
  }
  return true;
}

bool Lookup::contains(std::string_view key, bool& present) const {
  int64_t now = 0;
  auto read = [&] { present = live_entry(index_, key, now).version; };
  return consistently(index_.header(), read, [] {});
}

int64_t Lookup::pin(int64_t offset, int64_t nbytes) {
  while (!free_.empty() && free_.back() < header().kept) free_.pop_back();
  if (free_.empty()) {
    if (sizeof(PinHeader) + (pins_.size() + 1) * sizeof(Span) > size_t(table_.nbytes))
      throw std::length_error("this process holds too many values from the store");
    pins_.emplace_back();
    free_.reserve(pins_.capacity());  // So that `unpin` and `switch_table` need no memory.
    free_.push_back(pins_.size() - 1);
  }
  int64_t slot = free_.back();
  free_.pop_back();
  pins_[slot] = {offset, nbytes};
  publish(slot);
  return slot;
}

void Lookup::unpin(int64_t slot) {
  pins_[slot] = {};
  if (slot < header().kept) return;
  publish(slot);
  free_.push_back(slot);
}

void Lookup::publish(int64_t slot) {
  if (generation_ != generation) return;  // That is the parent's table.
  // Released, so that our reads of a value come before the node sees it unpinned.
  auto words = reinterpret_cast<std::atomic<int64_t>*>(&header() + 1) + 2 * slot;
  words[0].store(pins_[slot].address, std::memory_order_release);
  words[1].store(pins_[slot].nbytes, std::memory_order_release);
  header().used.store(pins_.size(), std::memory_order_release);
}

void Lookup::switch_table(Span table) {
  table_ = table;
  generation_ = generation;
  free_.clear();
  for (size_t slot = 0; slot < pins_.size(); ++slot) {
    publish(slot);
    if (!pins_[slot].address && !pins_[slot].nbytes) free_.push_back(slot);
  }
  header().ready = 1;
}

}  // namespace tensorferry
