// The state of a machine with two GPUs. driver.cpp gives it CUDA's driver API.
//
// It is strict wherever real hardware would only sometimes show a fault: the host cannot touch
// device memory, new and freed memory holds junk, and queued work runs as late as it can.
#pragma once

#include <cuda.h>

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

struct Mapping {
  enum Kind { kOwn, kPooled, kImported, kPinned, kRegistered } kind;
  CUdeviceptr address;  // For the first three, an address at which the host faults.
  size_t nbytes;
  char* bytes;
  int device;
  int fd = -1;
  uint64_t serial = 0;  // With `pid`, names the allocation in a handle.
  int pid = 0;
  int opens = 1;

  bool on_host() const { return kind >= kPinned; }
  ~Mapping();
};

using Memory = std::map<CUdeviceptr, std::shared_ptr<Mapping>>;

inline Mapping* find(const Memory& memory, CUdeviceptr address, size_t nbytes = 1) {
  auto after = memory.upper_bound(address);
  if (after == memory.begin()) return nullptr;
  Mapping* found = (--after)->second.get();
  return address + nbytes <= found->address + found->nbytes ? found : nullptr;
}

// Work runs once somebody waits for it, or else after this long.
constexpr std::chrono::milliseconds kDelay{15};

struct Queue {
  int device;
  std::deque<std::function<void()>> work;
  uint64_t queued = 0, finished = 0, wanted = 0;
  CUstreamCaptureStatus capture = CU_STREAM_CAPTURE_STATUS_NONE;
};

struct Mark {
  std::shared_ptr<Queue> queue;
  uint64_t count = 0;
};

struct CUctx_st {
  int device;
  bool active = false;
  CUresult fault = CUDA_SUCCESS;  // As on a GPU, every later call gives it.
  std::shared_ptr<Queue> legacy;
  std::vector<std::weak_ptr<Queue>> queues;
};

struct Machine {
  std::mutex mutex;
  std::condition_variable changed;
  bool started = false, forked = false;
  std::vector<int> visible;
  CUctx_st contexts[2];
  Memory memory;
  std::map<CUstream, std::shared_ptr<Queue>> streams;
  std::map<CUevent, std::pair<int, Mark>> events;
  std::set<Queue*> capturing;
  std::map<std::string, long> calls;
  uintptr_t serial = 16;
};

// Runs the real kernel on the host. It may reach the device's own memory, and pinned memory.
CUresult run_gather(const Memory& memory, int device, unsigned blocks, unsigned threads,
                    CUdeviceptr table, long long tiles);
extern long accesses_by_width[17];
