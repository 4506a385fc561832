// Which CPUs a copy runs on, and how many of them.
#pragma once

#include <sched.h>

#include <map>
#include <vector>

#include "walk.h"

namespace tensorferry {

// Tells copies how many CPUs' time the process may use, and the CPUs of each NUMA node.
void set_cpus(int quota, const std::map<int, std::vector<int>>& nodes);

// The calling thread's. Empty on a host with more CPUs than a cpu_set_t holds.
cpu_set_t allowed_cpus();

// One for each CPU, within the quota and a fixed limit, and at least one.
int threads_for(const cpu_set_t& cpus);

// Those of `allowed` on the NUMA node that has most of `memory`, which is not empty. All of them if
// no node is known to, or if it has fewer than `threads`.
cpu_set_t cpus_near(const Walk& memory, const cpu_set_t& allowed, int threads);

}  // namespace tensorferry
