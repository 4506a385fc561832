// gather.cu, compiled for the host. Its loads and stores are checked as a GPU checks them.
#include "gpu.h"

long accesses_by_width[17];

namespace {

struct Index {
  unsigned x;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

thread_local Index gridDim, blockIdx, blockDim, threadIdx;
thread_local const Memory* reachable;
thread_local int running_on;
thread_local const Mapping* recent[3];

template <int kUse, typename T>
T* reach(const T* pointer) {
  auto address = reinterpret_cast<CUdeviceptr>(pointer);
  if (address % sizeof(T)) throw CUDA_ERROR_MISALIGNED_ADDRESS;
  const Mapping*& in = recent[kUse];
  if (!in || address < in->address || address + sizeof(T) > in->address + in->nbytes) {
    in = find(*reachable, address, sizeof(T));
    if (!in || (in->kind != Mapping::kPinned && (in->on_host() || in->device != running_on)))
      throw CUDA_ERROR_ILLEGAL_ADDRESS;
  }
  return reinterpret_cast<T*>(in->bytes + (address - in->address));
}

template <typename T>
T __ldg(const T* pointer) {
  return *reach<0>(pointer);
}

template <typename T>
T __ldcs(const T* pointer) {
  return *reach<1>(pointer);
}

template <typename T>
void __stcs(T* pointer, T value) {
  ++accesses_by_width[sizeof(T)];
  *reach<2>(pointer) = value;
}

}  // namespace

#define __device__
#define __global__
#define __noinline__
#include "gather.cu"

CUresult run_gather(const Memory& memory, int device, unsigned blocks, unsigned threads,
                    CUdeviceptr table, long long tiles) {
  reachable = &memory;
  running_on = device;
  gridDim.x = blocks;
  blockDim.x = threads;
  for (auto& mapping : recent) mapping = nullptr;
  try {
    for (blockIdx.x = blocks; blockIdx.x--;)  // A GPU promises no order.
      for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
        gather(reinterpret_cast<const Word*>(table), tiles);
  } catch (CUresult fault) {
    return fault;
  }
  return CUDA_SUCCESS;
}
