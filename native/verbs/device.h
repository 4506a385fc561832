// An open NIC, and memory that is registered with it. Failed calls throw std::system_error.
#pragma once

#include <infiniband/verbs.h>
#include <unistd.h>

#include <cerrno>
#include <memory>
#include <string>
#include <system_error>

namespace tensorferry {

inline void check(int error, const char* call) {
  if (error) throw std::system_error(error < 0 ? errno : error, std::generic_category(), call);
}

// A forked child shares its parent's kernel objects, so it must not destroy them.
template <typename T>
struct Destroy {
  int (*destroy)(T*) = nullptr;
  pid_t owner = getpid();
  void operator()(T* object) const {
    if (owner == getpid()) destroy(object);
  }
};

template <typename T>
using Owned = std::unique_ptr<T, Destroy<T>>;

template <typename T>
Owned<T> own(T* object, int (*destroy)(T*), const char* call) {
  check(object ? 0 : errno ? errno : EIO, call);
  return Owned<T>(object, {destroy});
}

struct Device {
  explicit Device(const std::string& name);
  Device(const Device&) = delete;
  // False for good once the device has been reset or removed. It must then be opened again.
  bool is_alive() const;

  std::string name;
  Owned<ibv_context> context;
  Owned<ibv_pd> domain;
  ibv_device_attr limits;
};

// Peers can read it if it is `exposed`, and our own reads can land in it if it is not. No peer can
// ever write it. `dmabuf` is a descriptor for GPU memory that starts at `address`, or -1.
// If it is `relaxed`, PCIe may reorder the NIC's accesses, but a completion still follows its data.
struct Registration {
  Registration(std::shared_ptr<Device> device, int64_t address, int64_t nbytes, bool exposed,
               bool on_gpu, int dmabuf, bool relaxed);
  void close() { region.reset(); }

  std::shared_ptr<Device> device;
  Owned<ibv_mr> region;
  uint32_t key;
};

}  // namespace tensorferry
