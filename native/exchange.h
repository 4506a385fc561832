// DLPack's C exchange API, version 1: a framework's tensors in and out, with no Python call.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

namespace tensorferry {

struct Versioned {  // DLManagedTensorVersioned
  uint32_t major, minor;
  void* context;
  void (*deleter)(Versioned*);
  uint64_t flags;
  nanobind::dlpack::dltensor tensor;
};

// DLPackExchangeAPI. A function that fails sets a Python error, and does not return 0.
struct Exchange {
  static const Exchange& in(nanobind::handle capsule) {
    auto api = static_cast<Exchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
    if (!api) throw nanobind::python_error();
    while (api && api->major != 1) api = api->previous;
    if (!api) throw nanobind::type_error("This framework has dropped version 1 of DLPack.");
    return *api;
  }

  uint32_t major, minor;
  Exchange* previous;
  void *allocate, *export_managed;
  int (*make)(Versioned* tensor, void** object);
  int (*describe)(void* object, nanobind::dlpack::dltensor* out);  // Optional.
};

}  // namespace tensorferry
