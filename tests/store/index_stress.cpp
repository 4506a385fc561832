// A node that writes, removes, reclaims, compacts and rehashes as fast as it can, against reader
// processes that check every byte they have pinned, and that it kills at random.
// Usage: stress SECONDS. Prints reads, kills and compactions; any wrong byte fails it.
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>

#include "index_writer.h"
#include "lookup.h"

using namespace tensorferry;

constexpr int kReaders = 3, kPairs = 40;
constexpr int64_t kArena = 96 << 10, kTable = 4096, kMaxSlots = kFirstSlots << 4;

// With an unreadable page on each side, so that a stray access faults.
Span shared(int64_t nbytes) {
  auto all = static_cast<char*>(
      mmap(nullptr, nbytes + 8192, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  mprotect(all + 4096, nbytes, PROT_READ | PROT_WRITE);
  return {reinterpret_cast<int64_t>(all + 4096), nbytes};
}

void require(bool condition, const char* problem) {
  if (condition) return;
  std::fprintf(stderr, "%s\n", problem);
  _exit(1);
}

// Two keys are always written together, each filled with one word that names the pair and the
// write.
struct Pair {
  explicit Pair(int number) : a("a" + std::to_string(number)), b("b-" + std::to_string(number)) {}
  Keys keys() const { return {a, b}; }
  std::string a, b;
};

[[noreturn]] void read_forever(Index index, Span table, unsigned seed) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  Lookup lookup(index, table);
  std::mt19937 random(seed);
  for (;;) {
    int number = random() % kPairs;
    Pair pair(number);
    Found found[2];
    require(lookup.node_is_alive(), "the node looks dead");
    if (!lookup.find(pair.keys().data(), 2, found)) continue;
    require(!found[0].entry.version == !found[1].entry.version, "half of a batch is visible");
    if (!found[0].entry.version) continue;
    int64_t word = *reinterpret_cast<volatile int64_t*>(index.at(found[0].entry.offset));
    require(word % kPairs == number, "a key has another's value");
    if (random() % 64 == 0) usleep(200);
    for (const Found& each : found) {
      auto words = reinterpret_cast<volatile int64_t*>(index.at(each.entry.offset));
      for (int64_t i = 0; i < each.entry.nbytes / 8; ++i)
        require(words[i] == word, "a pinned value changed");
      lookup.unpin(each.slot);
    }
  }
}

int main(int, char** arguments) {
  Index index{shared(2 * kMaxSlots * sizeof(Entry)), shared(kArena)};
  IndexWriter writer(index);
  writer.come_alive();
  writer.extend(0, kArena);
  std::mt19937 random(0);
  Span tables[kReaders];
  pid_t readers[kReaders];
  int64_t reads = 0, kills = 0, compactions = 0;

  auto start = [&](int n) {
    std::memset(reinterpret_cast<void*>(tables[n].address), 0, kTable);
    unsigned seed = random();
    if (!(readers[n] = fork())) read_forever(index, tables[n], seed);
  };
  auto end = [&](int n) {
    int status;
    kill(readers[n], SIGKILL);
    waitpid(readers[n], &status, 0);
    require(WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL, "a reader failed");
    reads += reinterpret_cast<PinHeader*>(tables[n].address)->reads;
  };
  auto pinned = [&] {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    Pinned offsets;
    for (Span table : tables) {
      auto header = reinterpret_cast<PinHeader*>(table.address);
      auto words = reinterpret_cast<std::atomic<int64_t>*>(header + 1);
      for (int64_t slot = 0; slot < header->used; ++slot)
        if (words[2 * slot + 1]) offsets.push_back(words[2 * slot]);
    }
    std::sort(offsets.begin(), offsets.end());
    return offsets;
  };
  for (int n = 0; n < kReaders; ++n) tables[n] = shared(kTable), start(n);

  int64_t deadline = nanoseconds(CLOCK_MONOTONIC) + std::atoi(arguments[1]) * 1'000'000'000LL;
  for (int64_t turn = 1; nanoseconds(CLOCK_MONOTONIC) < deadline; ++turn) {
    int number = random() % kPairs;
    Pair pair(number);
    if (turn % 2000 == 0) end(turn / 2000 % kReaders), start(turn / 2000 % kReaders), ++kills;
    if (turn % 9001 == 0 && index.header().slots < kMaxSlots)
      writer.rehash(2 * index.header().slots);
    if (random() % 8 == 0) {
      writer.remove(pair.keys());
      continue;
    }
    std::vector<int64_t> sizes{int64_t(8 + random() % 400 * 8), int64_t(8 + random() % 40 * 8)};
    writer.reclaim(pinned());
    auto reservation = writer.reserve(pair.keys(), sizes);
    if (!reservation || turn % 50 == 0) {
      writer.begin_change();
      writer.compact(pinned(), kArena);
      writer.end_change();
      ++compactions;
    }
    if (!reservation) continue;
    for (const Entry& entry : reservation->entries)
      std::fill_n(reinterpret_cast<int64_t*>(index.at(entry.offset)), entry.nbytes / 8,
                  turn * kPairs + number);
    writer.publish(*reservation, 2 * turn, 0, false);
  }

  for (int n = 0; n < kReaders; ++n) end(n);
  for (int number = 0; number < kPairs; ++number) writer.remove(Pair(number).keys());
  writer.reclaim({});
  require(writer.count == 0 && writer.allocator().largest() == kArena, "space was lost");
  std::printf("%ld %ld %ld\n", reads, kills, compactions);
}
