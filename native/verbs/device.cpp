#include "device.h"

namespace tensorferry {

Device::Device(const std::string& wanted) : name(wanted) {
  // Before Linux 5.12, a fork would otherwise leave the NIC with the child's copy of our pages.
  if (ibv_is_fork_initialized() == IBV_FORK_DISABLED) check(ibv_fork_init(), "ibv_fork_init");
  std::unique_ptr<ibv_device*, void (*)(ibv_device**)> list(ibv_get_device_list(nullptr),
                                                            ibv_free_device_list);
  check(list ? 0 : errno, "ibv_get_device_list");
  ibv_device** found = list.get();
  while (*found && name != ibv_get_device_name(*found)) ++found;
  check(*found ? 0 : ENODEV, "ibv_get_device_list");
  context = own(ibv_open_device(*found), ibv_close_device, "ibv_open_device");
  domain = own(ibv_alloc_pd(context.get()), ibv_dealloc_pd, "ibv_alloc_pd");
  check(ibv_query_device(context.get(), &limits), "ibv_query_device");
}

bool Device::is_alive() const {
  ibv_port_attr state;
  return !ibv_query_port(context.get(), 1, &state);
}

Registration::Registration(std::shared_ptr<Device> nic, int64_t address, int64_t nbytes,
                           bool exposed, bool on_gpu, int dmabuf, bool relaxed)
    : device(std::move(nic)) {
  int access = exposed ? IBV_ACCESS_REMOTE_READ : IBV_ACCESS_LOCAL_WRITE;
  // Asked only to read, a kernel with no peer-memory driver may pin the empty host mapping that
  // reserves the GPU's addresses, and peers would read zeros. Asked to write, it refuses.
  if (on_gpu) access |= IBV_ACCESS_LOCAL_WRITE;
  if (relaxed) access |= IBV_ACCESS_RELAXED_ORDERING;  // Ignored where it is not supported.
  ibv_pd* domain = device->domain.get();
  region = dmabuf < 0 ? own(ibv_reg_mr(domain, reinterpret_cast<void*>(address), nbytes, access),
                            ibv_dereg_mr, "ibv_reg_mr")
                      : own(ibv_reg_dmabuf_mr(domain, 0, nbytes, address, dmabuf, access),
                            ibv_dereg_mr, "ibv_reg_dmabuf_mr");
  key = exposed ? region->rkey : region->lkey;
}

}  // namespace tensorferry
