// Device memory, pinned memory and IPC handles. An allocation is a memfd, which importers lock.
#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstring>
#include <string>

#include "call.h"

namespace {

constexpr size_t kCapacity = size_t{4} << 30;
constexpr size_t kGuard = 4096;

struct Handle {
  int pid, fd, gpu;
  uint64_t serial;
  uint64_t junk;  // CUDA does not promise that an allocation's handles are all equal.
};

Mapping& map(Mapping::Kind kind, int fd, size_t nbytes, int device) {
  auto bytes = static_cast<char*>(mmap(nullptr, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0));
  void* address = kind == Mapping::kPinned ? bytes
                                           : mmap(nullptr, nbytes + kGuard, PROT_NONE,
                                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  auto key = reinterpret_cast<CUdeviceptr>(address);
  machine.memory[key].reset(new Mapping{kind, key, nbytes, bytes, device, fd});
  return *machine.memory[key];
}

size_t used(int device) {
  size_t total = 0;
  for (auto& [_, each] : machine.memory)
    if (each->kind <= Mapping::kPooled && each->device == device) total += each->nbytes;
  return total;
}

CUdeviceptr allocate(Call& call, Mapping::Kind kind, size_t nbytes) {
  int device = call.context().device;
  call.unsafe_during_capture();
  require(nbytes);
  require(nbytes <= kCapacity - used(device), CUDA_ERROR_OUT_OF_MEMORY);
  int fd = memfd_create("gpu", MFD_CLOEXEC);
  require(!ftruncate(fd, nbytes), CUDA_ERROR_OUT_OF_MEMORY);
  Mapping& made = map(kind, fd, nbytes, device);
  struct stat status;
  fstat(fd, &status);
  made.serial = status.st_ino;
  std::memset(made.bytes, 0xCD, nbytes);
  return made.address;
}

Mapping& starting_at(CUdeviceptr address) {
  require(machine.memory.count(address));
  return *machine.memory[address];
}

// Where the host finds the bytes. Memory that CUDA does not know is pageable.
char* bytes_at(const Memory& memory, CUdeviceptr address) {
  Mapping* in = find(memory, address);
  return in ? in->bytes + (address - in->address) : reinterpret_cast<char*>(address);
}

}  // namespace

Mapping::~Mapping() {
  if (kind == kRegistered) return;
  munmap(bytes, nbytes);
  if (kind != kPinned) munmap(reinterpret_cast<void*>(address), nbytes + kGuard);
  close(fd);
}

ENTRY(cuMemAlloc, (CUdeviceptr * address, size_t nbytes),
      *address = allocate(call, Mapping::kOwn, nbytes))

ENTRY(cuMemAllocAsync, (CUdeviceptr * address, size_t nbytes, CUstream),
      *address = allocate(call, Mapping::kPooled, nbytes))

ENTRY(cuMemHostAlloc, (void** address, size_t nbytes, unsigned flags), {
  require(flags & CU_MEMHOSTALLOC_DEVICEMAP);
  *address = reinterpret_cast<void*>(allocate(call, Mapping::kPinned, nbytes));
})

ENTRY(cuMemFree, (CUdeviceptr address), {
  call.unsafe_during_capture();
  call.wait_for_device(call.context());
  Mapping& freed = starting_at(address);
  require(freed.kind <= Mapping::kPooled);
  if (flock(freed.fd, LOCK_EX | LOCK_NB)) {
    ++machine.calls["freed while imported"];
    std::memset(freed.bytes, 0xDD, freed.nbytes);
  }
  machine.memory.erase(address);
})

ENTRY(cuMemGetInfo, (size_t* free, size_t* total),
      *free = (*total = kCapacity) - used(call.context().device))

ENTRY(cuMemGetAddressRange, (CUdeviceptr * base, size_t* nbytes, CUdeviceptr address), {
  call.context();
  Mapping* in = find(machine.memory, address);
  require(in, CUDA_ERROR_NOT_FOUND);
  *base = in->address;
  *nbytes = in->nbytes;
})

ENTRY(cuPointerGetAttribute, (void* value, CUpointer_attribute attribute, CUdeviceptr address), {
  Mapping* in = find(machine.memory, address);
  require(in);
  if (attribute == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
    *static_cast<unsigned*>(value) = in->on_host() ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
  } else {
    require(attribute == CU_POINTER_ATTRIBUTE_BUFFER_ID);
    *static_cast<unsigned long long*>(value) = in->serial;
  }
})

ENTRY(cuMemHostRegister, (void* bytes, size_t nbytes, unsigned), {
  auto address = reinterpret_cast<CUdeviceptr>(bytes);
  int device = call.context().device;
  require(!find(machine.memory, address), CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED);
  machine.memory[address].reset(
      new Mapping{Mapping::kRegistered, address, nbytes, static_cast<char*>(bytes), device});
})

ENTRY(cuMemHostUnregister, (void* bytes),
      require(machine.memory.erase(reinterpret_cast<CUdeviceptr>(bytes)),
              CUDA_ERROR_HOST_MEMORY_NOT_REGISTERED))

ENTRY(cuMemsetD8Async, (CUdeviceptr address, unsigned char value, size_t nbytes, CUstream stream), {
  require(find(machine.memory, address, nbytes));
  call.enqueue_on_memory(stream, [=](const Memory& memory) {
    if (!find(memory, address, nbytes)) return CUDA_ERROR_ILLEGAL_ADDRESS;
    std::memset(bytes_at(memory, address), value, nbytes);
    return CUDA_SUCCESS;
  });
})

// Pageable memory too is read and written late, as where the GPU shares the host's page tables.
ENTRY(cuMemcpyAsync, (CUdeviceptr to, CUdeviceptr from, size_t nbytes, CUstream stream), {
  for (CUdeviceptr end : {to, from})
    require(!find(machine.memory, end) || find(machine.memory, end, nbytes));
  call.enqueue_on_memory(stream, [=](const Memory& memory) {
    std::memcpy(bytes_at(memory, to), bytes_at(memory, from), nbytes);
    return CUDA_SUCCESS;
  });
})

ENTRY(cuIpcGetMemHandle, (CUipcMemHandle * handle, CUdeviceptr address), {
  call.context();
  Mapping& own = starting_at(address);
  require(own.kind == Mapping::kOwn);
  *handle = {};
  auto& named = *reinterpret_cast<Handle*>(handle);
  named.pid = getpid();
  named.fd = own.fd;
  named.gpu = machine.visible[own.device];
  named.serial = own.serial;
  named.junk = ++machine.serial;
})

ENTRY(cuIpcOpenMemHandle, (CUdeviceptr * address, CUipcMemHandle handle, unsigned flags), {
  int device = call.context().device;
  Handle named;
  std::memcpy(&named, &handle, sizeof named);
  require(named.pid != getpid(), CUDA_ERROR_INVALID_CONTEXT);
  require(named.gpu == machine.visible[device] || flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  require(machine.visible.front() == named.gpu || machine.visible.back() == named.gpu,
          CUDA_ERROR_INVALID_DEVICE);
  for (auto& [_, each] : machine.memory) {
    if (each->pid == named.pid && each->serial == named.serial && each->device == device) {
      ++each->opens;
      *address = each->address;
      return;
    }
  }
  std::string path = "/proc/" + std::to_string(named.pid) + "/fd/" + std::to_string(named.fd);
  struct stat status;
  require(!stat(path.c_str(), &status) && status.st_ino == named.serial, CUDA_ERROR_INVALID_HANDLE);
  int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
  require(fd >= 0 && !flock(fd, LOCK_SH | LOCK_NB), CUDA_ERROR_INVALID_HANDLE);
  Mapping& opened = map(Mapping::kImported, fd, status.st_size, device);
  opened.pid = named.pid;
  opened.serial = named.serial;
  *address = opened.address;
})

ENTRY(cuIpcCloseMemHandle, (CUdeviceptr address), {
  call.context();
  Mapping& opened = starting_at(address);
  require(opened.kind == Mapping::kImported);
  if (!--opened.opens) machine.memory.erase(address);
})
