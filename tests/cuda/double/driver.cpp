// A double of libcuda.so.1, which NVIDIA's real bindings load: devices, streams and launches.
#include <pthread.h>
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <string>

#include "call.h"

namespace {

CUresult start(unsigned) {
  if (machine.forked) return CUDA_ERROR_NOT_INITIALIZED;
  Call call;
  if (machine.started) return CUDA_SUCCESS;
  const char* listed = getenv("CUDA_VISIBLE_DEVICES");
  for (char digit : std::string(listed ? listed : "0,1"))
    if ((digit == '0' || digit == '1') && machine.visible.size() < 2)
      machine.visible.push_back(digit - '0');
  if (machine.visible.empty()) return CUDA_ERROR_NO_DEVICE;
  pthread_atfork(nullptr, nullptr, [] { machine.forked = true; });
  machine.started = true;
  return CUDA_SUCCESS;
}

CUresult describe(CUresult status, const char** text) {
  *text = status == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "the double refuses this";
  return CUDA_SUCCESS;
}

CUctx_st& primary(CUdevice device) {
  require(static_cast<size_t>(device) < machine.visible.size(), CUDA_ERROR_INVALID_DEVICE);
  return machine.contexts[device];
}

Mark& recorded(CUevent event) {
  require(machine.events.count(event), CUDA_ERROR_INVALID_HANDLE);
  return machine.events[event].second;
}

int architecture(int device) { return machine.visible[device] ? 80 : 90; }

bool has_dmabuf(int device) { return machine.visible[device] == 0; }

}  // namespace

extern "C" CUresult cuGetProcAddress(const char* name, void** function, int, cuuint64_t,
                                     CUdriverProcAddressQueryResult*) {
  entries()["cuInit"] = reinterpret_cast<void*>(start);
  entries()["cuGetErrorString"] = reinterpret_cast<void*>(describe);
  *function = entries().count(name) ? entries()[name] : nullptr;
  return CUDA_SUCCESS;
}

// For the tests: how often a call was made, how many "thread blocks" were launched, or how many
// stores of "1" to "16" bytes they made.
extern "C" long double_count(const char* name) {
  Call call;
  return atoi(name) ? accesses_by_width[atoi(name)] : machine.calls[name];
}

ENTRY(cuDriverGetVersion, (int* version), *version = CUDA_VERSION)
ENTRY(cuDeviceGetCount, (int* count), *count = machine.visible.size())
ENTRY(cuDeviceGet, (CUdevice * device, int number), primary(*device = number))
ENTRY(cuDeviceGetName, (char* name, int size, CUdevice), strncpy(name, "Test double", size))
ENTRY(cuDeviceGetUuid, (CUuuid * uuid, CUdevice device), {
  primary(device);
  *uuid = {};
  uuid->bytes[1] = 1 + machine.visible[device];  // After a zero, which must not end it.
})

ENTRY(cuDeviceGetPCIBusId, (char* text, int size, CUdevice device),
      snprintf(text, size, "0000:%02X:00.0", 0x1A + machine.visible[device]))
ENTRY(cuFlushGPUDirectRDMAWrites,
      (CUflushGPUDirectRDMAWritesTarget, CUflushGPUDirectRDMAWritesScope scope),
      require(scope == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER))
ENTRY(cuMemGetHandleForAddressRange,
      (void* fd, CUdeviceptr address, size_t nbytes, CUmemRangeHandleType, unsigned long long), {
        require(address % 4096 == 0 && nbytes % 4096 == 0);
        require(has_dmabuf(call.context().device), CUDA_ERROR_NOT_SUPPORTED);
        *static_cast<int*>(fd) = memfd_create("dmabuf", MFD_CLOEXEC);  // No NIC accepts it.
      })

ENTRY(cuDeviceGetAttribute, (int* value, CUdevice_attribute attribute, CUdevice device), {
  if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)
    *value = architecture(device) / 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)
    *value = architecture(device) % 10;
  else if (attribute == CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED)
    *value = has_dmabuf(device);
  else
    require(false);
})

ENTRY(cuDevicePrimaryCtxRetain, (CUcontext * context, CUdevice device), {
  CUctx_st& found = *(*context = &primary(device));
  found.device = device;
  if (!found.active) found.legacy = call.new_queue(found);
  found.active = true;
})

ENTRY(cuDevicePrimaryCtxReset, (CUdevice device), {
  call.wait_for_device(primary(device));
  std::erase_if(machine.memory, [&](auto& item) { return item.second->device == device; });
  std::erase_if(machine.streams, [&](auto& item) { return item.second->device == device; });
  std::erase_if(machine.events, [&](auto& item) { return item.second.first == device; });
  primary(device) = {device};
})

ENTRY(cuCtxPushCurrent, (CUcontext context), context_stack.push_back(context))
ENTRY(cuCtxPopCurrent, (CUcontext * context), {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  *context = context_stack.back();
  context_stack.pop_back();
})
ENTRY(cuCtxSetCurrent, (CUcontext context), {
  if (!context_stack.empty()) context_stack.pop_back();
  if (context) context_stack.push_back(context);
})
ENTRY(cuCtxGetCurrent, (CUcontext * context),
      *context = context_stack.empty() ? nullptr : context_stack.back())
ENTRY(cuCtxGetDevice, (CUdevice * device), {
  require(!context_stack.empty(), CUDA_ERROR_INVALID_CONTEXT);
  *device = context_stack.back()->device;
})
ENTRY(cuCtxSynchronize, (), call.wait_for_device(call.context()), call.context())
ENTRY(cuCtxGetStreamPriorityRange, (int* least, int* greatest), *least = 0, *greatest = -5)

ENTRY(cuStreamCreateWithPriority, (CUstream * stream, unsigned flags, int), {
  require(flags == CU_STREAM_NON_BLOCKING, CUDA_ERROR_NOT_SUPPORTED);
  auto queue = call.new_queue(call.context());
  machine.streams[*stream = reinterpret_cast<CUstream>(++machine.serial)] = queue;
})
ENTRY(cuStreamDestroy, (CUstream stream),
      require(machine.streams.erase(stream), CUDA_ERROR_INVALID_HANDLE))
ENTRY(cuStreamSynchronize, (CUstream stream), {
  auto queue = call.queue(stream);
  call.unsafe_during_capture();
  require(!queue->capture, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  call.wait({queue, queue->queued});
  call.context();
})
ENTRY(cuStreamWaitEvent, (CUstream stream, CUevent event, unsigned),
      call.enqueue(call.queue(stream), [mark = recorded(event)] { Call().wait(mark); }))
ENTRY(cuLaunchHostFunc, (CUstream stream, CUhostFn function, void* argument),
      call.enqueue(call.queue(stream), [=] { function(argument); }))

// The tests call this one by its symbol, not through the bindings.
extern "C" CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* argument) {
  return fake_cuLaunchHostFunc(stream, function, argument);
}

ENTRY(cuThreadExchangeStreamCaptureMode, (CUstreamCaptureMode * mode),
      std::swap(*mode, capture_mode))
ENTRY(cuStreamIsCapturing, (CUstream stream, CUstreamCaptureStatus* status),
      *status = call.queue(stream)->capture)
ENTRY(cuStreamBeginCapture, (CUstream stream, CUstreamCaptureMode), {
  call.queue(stream)->capture = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  machine.capturing.insert(call.queue(stream).get());
})
ENTRY(cuStreamEndCapture, (CUstream stream, CUgraph*), {
  machine.capturing.erase(call.queue(stream).get());
  auto was = std::exchange(call.queue(stream)->capture, CU_STREAM_CAPTURE_STATUS_NONE);
  require(was == CU_STREAM_CAPTURE_STATUS_ACTIVE, CUDA_ERROR_STREAM_CAPTURE_INVALIDATED);
})

ENTRY(cuEventCreate, (CUevent * event, unsigned), {
  int device = call.context().device;
  machine.events[*event = reinterpret_cast<CUevent>(++machine.serial)].first = device;
})
ENTRY(cuEventDestroy, (CUevent event),
      require(machine.events.erase(event), CUDA_ERROR_INVALID_HANDLE))
ENTRY(cuEventRecord, (CUevent event, CUstream stream), {
  auto queue = call.queue(stream);
  Mark& mark = recorded(event);
  require(machine.events[event].first == queue->device, CUDA_ERROR_INVALID_HANDLE);
  mark = {queue, queue->queued};
})
ENTRY(cuEventQuery, (CUevent event), {
  call.context();
  call.unsafe_during_capture();
  Mark& mark = recorded(event);
  require(!mark.queue || mark.queue->finished >= mark.count, CUDA_ERROR_NOT_READY);
})
ENTRY(cuEventSynchronize, (CUevent event), {
  call.unsafe_during_capture();
  call.wait(Mark(recorded(event)));
  call.context();
})

// A module, and its one function, is named by the context that loaded it.
ENTRY(cuModuleLoadData, (CUmodule * module, const void* image), {
  auto elf = static_cast<const unsigned char*>(image);
  require(!std::memcmp(elf, "\177ELF", 4), CUDA_ERROR_INVALID_IMAGE);
  int built_for = elf[8] < 8 ? elf[48] : elf[49];  // In e_flags, by the ABI's version.
  require(built_for == architecture(call.context().device), CUDA_ERROR_NO_BINARY_FOR_GPU);
  *module = reinterpret_cast<CUmodule>(&call.context());
})
ENTRY(cuModuleGetFunction, (CUfunction * function, CUmodule module, const char* name), {
  require(!strcmp(name, "gather"), CUDA_ERROR_NOT_FOUND);
  *function = reinterpret_cast<CUfunction>(module);
})
ENTRY(cuLaunchKernel,
      (CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
       unsigned block_y, unsigned block_z, unsigned, CUstream stream, void** arguments,
       void** extra),
      {
        int device = call.context().device;
        require(function == reinterpret_cast<CUfunction>(&call.context()) &&
                    call.queue(stream)->device == device,
                CUDA_ERROR_INVALID_HANDLE);
        require(blocks && threads <= 1024 && grid_y * grid_z * block_y * block_z == 1 && !extra);
        machine.calls["thread blocks"] += blocks;
        auto table = *static_cast<CUdeviceptr*>(arguments[0]);
        auto tiles = *static_cast<long long*>(arguments[1]);
        call.enqueue_on_memory(stream, [=](const Memory& memory) {
          return run_gather(memory, device, blocks, threads, table, tiles);
        });
      })
