#include "cpus.h"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>

namespace tensorferry {
namespace {

constexpr int kMaxThreads = 16;  // Memory bandwidth runs out before this many cores do.
// Of a walk's pages, this many are asked for their node, and this many must agree.
constexpr int kSamples = 8, kMajority = 6;

struct Host {
  int threads = kMaxThreads;
  std::map<int, cpu_set_t> nodes;
};

// Never freed, since a copy may be reading one that has been replaced.
std::atomic<const Host*> host{new Host};

// Negative if unknown. A page that is not there yet has no node, and a sandbox may refuse the call.
int node_of(const Walk& memory) {
  int64_t pages[kSamples];
  int nodes[kSamples];
  for (int i = 0; i < kSamples; ++i) {
    int64_t position = memory.nbytes() / (2 * kSamples) * (2 * i + 1);
    pages[i] = Cursor(memory, position, position + 1).take().address;
  }
  // With no nodes to move them to, this only reports where they are.
  if (syscall(SYS_move_pages, 0L, long{kSamples}, pages, nullptr, nodes, 0L) != 0) return -1;
  for (int node : nodes)
    if (std::count(nodes, nodes + kSamples, node) >= kMajority) return node;
  return -1;
}

}  // namespace

void set_cpus(int quota, const std::map<int, std::vector<int>>& nodes) {
  Host* described = new Host{std::clamp(quota, 1, kMaxThreads), {}};
  for (const auto& [node, cpus] : nodes)
    for (int cpu : cpus) CPU_SET(cpu, &described->nodes[node]);
  host = described;
}

cpu_set_t allowed_cpus() {
  cpu_set_t cpus;
  if (sched_getaffinity(0, sizeof cpus, &cpus) != 0) CPU_ZERO(&cpus);
  return cpus;
}

int threads_for(const cpu_set_t& cpus) {
  return std::clamp(CPU_COUNT(&cpus), 1, host.load()->threads);
}

cpu_set_t cpus_near(const Walk& memory, const cpu_set_t& allowed, int threads) {
  const auto& nodes = host.load()->nodes;
  auto home = nodes.size() > 1 ? nodes.find(node_of(memory)) : nodes.end();
  if (home == nodes.end()) return allowed;
  cpu_set_t near;
  CPU_AND(&near, &allowed, &home->second);
  return CPU_COUNT(&near) >= threads ? near : allowed;
}

}  // namespace tensorferry
