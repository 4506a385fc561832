// Reads and makes DLPack capsules, for any dtype code: numpy's own support stops at its built-ins.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <vector>

#include "buffer.h"

namespace nb = nanobind;

namespace tensorferry {
namespace {

constexpr const char* kUnconsumed = "dltensor";

struct Managed {  // DLManagedTensor
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(Managed*);
};

struct Export {
  Managed managed{};
  std::vector<int64_t> shape, strides;
  nb::object owner;
};

// Leaves the capsule unconsumed, so it keeps the tensor's memory alive for as long as it lives.
nb::tuple describe(nb::capsule capsule) {
  auto managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kUnconsumed));
  if (!managed) throw nb::python_error();
  const auto& tensor = managed->tensor;
  auto axes = [&](const int64_t* values) {
    return values ? nb::cast(std::vector<int64_t>(values, values + tensor.ndim)) : nb::list();
  };
  return nb::make_tuple(reinterpret_cast<uintptr_t>(tensor.data) + tensor.byte_offset,
                        tensor.dtype.code, tensor.dtype.bits * tensor.dtype.lanes,
                        axes(tensor.shape), axes(tensor.strides));
}

void release(Managed* managed) {
  if (!nb::is_alive()) return;  // A framework may let go after the interpreter has.
  nb::gil_scoped_acquire gil;
  delete static_cast<Export*>(managed->context);
}

// Strides are in elements.
nb::object wrap(nb::object owner, void* data, nb::dlpack::device device, nb::dlpack::dtype dtype,
                std::vector<int64_t> shape, std::vector<int64_t> strides) {
  if (shape.size() != strides.size()) throw std::invalid_argument("each axis needs one stride");
  auto result = std::make_unique<Export>();
  result->owner = std::move(owner);
  result->shape = std::move(shape);
  result->strides = std::move(strides);
  auto& tensor = result->managed.tensor;
  tensor.data = data;
  tensor.device = device;
  tensor.ndim = result->shape.size();
  tensor.dtype = dtype;
  tensor.shape = result->shape.data();
  tensor.strides = result->strides.data();
  result->managed.context = result.get();
  result->managed.deleter = release;
  PyObject* capsule = PyCapsule_New(&result->managed, kUnconsumed, [](PyObject* self) {
    if (PyCapsule_IsValid(self, kUnconsumed))  // A consumer renames it, and calls the deleter.
      release(static_cast<Managed*>(PyCapsule_GetPointer(self, kUnconsumed)));
  });
  if (!capsule) throw nb::python_error();
  result.release();
  return nb::steal(capsule);
}

nb::object make_capsule(nb::object array, uint8_t code) {
  Buffer buffer(array);
  std::vector<int64_t> strides(buffer.strides, buffer.strides + buffer.ndim);
  for (int64_t& stride : strides) stride /= buffer.itemsize;
  return wrap(array, buffer.buf, {nb::device::cpu::value, 0},
              {code, static_cast<uint8_t>(8 * buffer.itemsize), 1},
              {buffer.shape, buffer.shape + buffer.ndim}, std::move(strides));
}

nb::object make_cuda_capsule(nb::object owner, uintptr_t address, int32_t device, uint8_t code,
                             uint8_t bits, std::vector<int64_t> shape,
                             std::vector<int64_t> strides) {
  return wrap(std::move(owner), reinterpret_cast<void*>(address), {nb::device::cuda::value, device},
              {code, bits, 1}, std::move(shape), std::move(strides));
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  module.def("describe_capsule", describe);
  module.def("make_capsule", make_capsule);
  module.def("make_cuda_capsule", make_cuda_capsule);
  module.def("address_of",
             [](nb::handle array) { return reinterpret_cast<uintptr_t>(Buffer(array).buf); });
}

}  // namespace tensorferry
