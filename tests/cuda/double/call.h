// What every call into the double shares: the lock, the thread's context, and the streams' work.
#pragma once

#include "gpu.h"

inline Machine& machine = *new Machine;  // Never destroyed: its threads may outlive main.
inline thread_local std::vector<CUcontext> context_stack;
inline thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

inline void require(bool condition, CUresult otherwise = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw otherwise;
}

// One call, under the lock. A failed check throws its status.
struct Call {
  std::unique_lock<std::mutex> lock{machine.mutex};

  CUctx_st& context() {
    require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
    CUctx_st& found = *context_stack.back();
    require(found.active, CUDA_ERROR_CONTEXT_IS_DESTROYED);
    require(!found.fault, found.fault);
    return found;
  }

  std::shared_ptr<Queue> queue(CUstream stream) {
    CUctx_st& current = context();
    if (!stream || stream == CU_STREAM_LEGACY) return current.legacy;
    require(machine.streams.count(stream), CUDA_ERROR_INVALID_HANDLE);
    return machine.streams[stream];
  }

  std::shared_ptr<Queue> new_queue(CUctx_st& owner) {
    auto made = std::make_shared<Queue>(Queue{owner.device});
    owner.queues.push_back(made);
    return made;
  }

  // For the calls that ruin any thread's capture, unless this thread has relaxed its mode.
  void unsafe_during_capture() {
    if (machine.capturing.empty() || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return;
    for (Queue* captured : machine.capturing)
      captured->capture = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
    throw CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }

  void wait(const Mark& mark) {
    if (!mark.queue) return;
    mark.queue->wanted = std::max(mark.queue->wanted, mark.count);
    machine.changed.notify_all();
    machine.changed.wait(lock, [&] { return mark.queue->finished >= mark.count; });
  }

  void wait_for_device(CUctx_st& owner) {
    for (const auto& weak : std::vector(owner.queues))
      if (auto each = weak.lock()) wait({each, each->queued});
  }

  // `work` runs without the lock, on a thread that lasts while the stream has any.
  void enqueue(std::shared_ptr<Queue> queue, std::function<void()> work) {
    if (queue->capture) return;
    queue->work.push_back(std::move(work));
    if (queue->queued++ != queue->finished) return;
    std::thread([queue] {
      std::unique_lock lock(machine.mutex);
      while (queue->finished < queue->queued) {
        machine.changed.wait_for(lock, kDelay, [&] { return queue->wanted > queue->finished; });
        auto next = std::move(queue->work.front());
        queue->work.pop_front();
        lock.unlock();
        next();
        lock.lock();
        ++queue->finished;
        machine.changed.notify_all();
      }
    }).detach();
  }

  // Work that sees memory as it is when the work runs, and whose failure ends the context.
  void enqueue_on_memory(CUstream stream, std::function<CUresult(const Memory&)> work) {
    auto on = queue(stream);
    enqueue(on, [work, device = on->device] {
      Memory memory = (Call(), machine.memory);
      CUresult status = work(memory);
      Call call;
      if (status) machine.contexts[device].fault = status;
    });
  }
};

inline std::map<std::string, void*>& entries() {
  static auto& all = *new std::map<std::string, void*>;
  return all;
}

template <typename Body>
CUresult guarded(const char* name, Body body) {
  if (machine.forked) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    Call call;
    require(machine.started, CUDA_ERROR_NOT_INITIALIZED);
    ++machine.calls[name];
    body(call);
  } catch (CUresult status) {
    return status;
  }
  return CUDA_SUCCESS;
}

// Defines a function that cuda.h declares. The cast fails to compile unless the two agree.
#define ENTRY(name, parameters, ...)                                          \
  static CUresult fake_##name parameters {                                    \
    return guarded(#name, [&]([[maybe_unused]] Call& call) { __VA_ARGS__; }); \
  }                                                                           \
  static void* listed_##name = entries()[#name] =                             \
      reinterpret_cast<void*>(static_cast<decltype(&name)>(fake_##name));
