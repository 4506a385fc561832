// Reads and makes DLPack capsules, for any dtype code: numpy's own support stops at its built-ins.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <memory>
#include <vector>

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

nb::object make_capsule(uintptr_t address, uint8_t code, uint8_t bits, std::vector<int64_t> shape,
                        std::vector<int64_t> strides, nb::object owner) {
  if (shape.size() != strides.size()) throw nb::value_error("each axis needs one stride");
  auto result = std::make_unique<Export>(Export{{}, shape, strides, owner});
  auto& tensor = result->managed.tensor;
  tensor.data = reinterpret_cast<void*>(address);
  tensor.device = {nb::device::cpu::value, 0};
  tensor.ndim = static_cast<int32_t>(shape.size());
  tensor.dtype = {code, bits, 1};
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

}  // namespace

void bind_dlpack(nb::module_& module) {
  module.def("describe_capsule", describe);
  module.def("make_capsule", make_capsule);
}

}  // namespace tensorferry
