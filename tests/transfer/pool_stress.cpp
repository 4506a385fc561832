// Runs the pool for ThreadSanitizer on a made-up host: 16 CPUs, of which 4 to 7 are on the NUMA
// node that has the memory. Prints whether the kernel would say which node that is.
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "copy/cpus.h"
#include "copy/file.h"
#include "copy/move.h"
#include "copy/pool.h"

#define CHECK(condition) \
  if (!(condition)) std::fprintf(stderr, "line %d: %s\n", __LINE__, #condition), std::_Exit(1)

using namespace tensorferry;

thread_local unsigned long affinity = 0xFFFF;

extern "C" int sched_getaffinity(pid_t, size_t, cpu_set_t* cpus) noexcept {
  CPU_ZERO(cpus);
  cpus->__bits[0] = affinity;
  return 0;
}

extern "C" int sched_setaffinity(pid_t, size_t, const cpu_set_t* cpus) noexcept {
  affinity = cpus->__bits[0];
  return 0;
}

Walk over(const void* start, int64_t nbytes) {
  Walk walk;
  walk.add({{0}, {0}, {}, nbytes}, {0}, {{reinterpret_cast<int64_t>(start), nbytes}});
  return walk;
}

// Each thread keeps its chunk until all have come, so too few never end.
void expect_helpers(const Walk& destination, int threads, unsigned long cpus) {
  CHECK(copy_threads() == threads);
  const auto caller = std::this_thread::get_id();
  const auto before = affinity;
  std::atomic<int> arrived{0};
  auto work = [&](int64_t, int64_t) {
    CHECK(affinity == (std::this_thread::get_id() == caller ? before : cpus));
    for (++arrived; arrived < threads;) std::this_thread::sleep_for(std::chrono::microseconds(50));
  };
  for_each_chunk(threads, 1, work, &destination);
}

bool helpers_go_near_the_destination() {
  std::vector<char> memory(64 << 10, 1);
  void* page = memory.data();
  int home = -1;
  const bool known = syscall(SYS_move_pages, 0L, 1L, &page, nullptr, &home, 0L) == 0;
  const std::map<int, std::vector<int>> nodes{{home + 1, {0, 1, 2, 3}}, {home, {4, 5, 6, 7}}};
  const Walk walk = over(page, memory.size());
  set_cpus(4, nodes);
  expect_helpers(walk, 4, known ? 0xF0 : 0xFFFF);
  expect_helpers(over(nullptr, 4096), 4, 0xFFFF);  // No page is there.
  set_cpus(5, nodes);
  expect_helpers(walk, 5, 0xFFFF);  // The node has too few CPUs.
  affinity = 0x3F;
  set_cpus(2, nodes);
  expect_helpers(walk, 2, known ? 0x30 : 0x3F);
  affinity = 0x0F;
  expect_helpers(walk, 2, 0x0F);
  affinity = 0xFFFF;
  return known;
}

void copy_and_write(int seed) {
  FILE* file = std::tmpfile();
  for (int round = 0; round < 6; ++round) {
    std::vector<char> source((1 << 20) + round, seed + round), copied(source.size()), read = copied;
    const Walk from = over(source.data(), source.size()), to = over(copied.data(), copied.size());
    Gate gate;
    copy(from, to, gate, true);
    write_file(fileno(file), round, to);
    CHECK(pread(fileno(file), read.data(), read.size(), round) == to.nbytes());
    CHECK(read == source);
    set_cpus(2 + round, {{0, {0, 1, 2, 3}}, {1, {4, 5, 6, 7}}});
  }
  // Plain counts: the pool alone must order a helper's writes before its caller's reads.
  for (int round = 0; round < 300; ++round) {
    std::vector<int> visits(1 + round % 40);
    for_each_chunk(visits.size(), 3, [&](int64_t begin, int64_t end) {
      std::this_thread::yield();
      while (begin < end) ++visits[begin++];
    });
    CHECK(visits == std::vector<int>(visits.size(), 1));
  }
}

int main() {
  std::printf("%d\n", helpers_go_near_the_destination());
  std::vector<std::thread> callers;
  for (int seed = 1; seed <= 4; ++seed) callers.emplace_back(copy_and_write, 16 * seed);
  for (std::thread& caller : callers) caller.join();
}
