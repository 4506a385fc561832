// Reads and makes DLPack capsules, for any dtype code: numpy's own support stops at its built-ins.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "buffer.h"
#include "exchange.h"

namespace nb = nanobind;

namespace tensorferry {

void bind_rows(nb::module_& module);

// The DLPack type of elements of that many bits. A float4 element is a pair of values in a byte.
nb::dlpack::dtype element_type(uint8_t code, uint8_t bits) {
  constexpr uint8_t kFloat4 = 17;
  return code == kFloat4 ? nb::dlpack::dtype{code, 4, 2} : nb::dlpack::dtype{code, bits, 1};
}

namespace {

constexpr const char* kUnconsumed = "dltensor";
constexpr int kUnknown = -1;
constexpr int kUInt = static_cast<int>(nb::dlpack::dtype_code::UInt);
constexpr int kComplex = static_cast<int>(nb::dlpack::dtype_code::Complex);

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
const nb::dlpack::dltensor& tensor_in(nb::handle capsule) {
  auto managed = static_cast<Managed*>(PyCapsule_GetPointer(capsule.ptr(), kUnconsumed));
  if (!managed) throw nb::python_error();
  return managed->tensor;
}

struct Imported {
  explicit Imported(nb::handle capsule) : Imported(capsule, tensor_in(capsule)) {}

  Imported(nb::handle keep, const nb::dlpack::dltensor& tensor) : owner(nb::borrow(keep)) {
    on_cpu = tensor.device.device_type == nb::device::cpu::value;
    gpu = tensor.device.device_type == nb::device::cuda::value ? tensor.device.device_id : -1;
    data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    bits = tensor.dtype.bits * tensor.dtype.lanes;
    code = tensor.dtype == element_type(tensor.dtype.code, bits) ? tensor.dtype.code : kUnknown;
    ndim = tensor.ndim;
    nbytes = bits / 8;
    axes.resize(2 * ndim);
    for (int axis = ndim; axis--;) {
      shape()[axis] = tensor.shape[axis];
      strides()[axis] = tensor.strides ? tensor.strides[axis] * (bits / 8) : nbytes;
      contiguous &= shape()[axis] == 1 || strides()[axis] == nbytes;
      if (__builtin_mul_overflow(nbytes, shape()[axis], &nbytes))
        throw nb::value_error("This tensor's size in bytes overflows.");
    }
  }

  Py_ssize_t* shape() { return axes.data(); }
  Py_ssize_t* strides() { return axes.data() + ndim; }

  bool has_form_of(Imported& other) {
    return code == other.code && bits == other.bits &&
           std::equal(shape(), strides(), other.shape(), other.strides());
  }

  nb::object owner;
  char* data;
  int code, bits, ndim, gpu;
  Py_ssize_t nbytes;
  bool on_cpu, contiguous = true;
  std::vector<Py_ssize_t> axes;  // A copy, since the tensor's own may be changed in place.
};

nb::object tuple_of(const Py_ssize_t* numbers, int count) {
  nb::object tuple = nb::steal(PyTuple_New(count));
  if (!tuple) throw nb::python_error();
  for (int i = 0; i < count; ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

nb::object form_of(Imported& tensor) {
  nb::object form = nb::steal(PyTuple_New(2 + tensor.ndim));
  if (!form) throw nb::python_error();
  for (int i = 0; i < 2 + tensor.ndim; ++i) {
    Py_ssize_t number = i >= 2 ? tensor.shape()[i - 2] : i ? tensor.bits : tensor.code;
    PyTuple_SET_ITEM(form.ptr(), i, nb::int_(number).release().ptr());
  }
  return form;
}

int export_buffer(PyObject* self, Py_buffer* view, int flags) {
  Imported& tensor = *nb::inst_ptr<Imported>(self);
  if ((flags & ~PyBUF_WRITABLE) != PyBUF_STRIDES) {
    view->obj = nullptr;
    PyErr_SetString(PyExc_BufferError, "An imported tensor has strides, and no format.");
    return -1;
  }
  if (PyBuffer_FillInfo(view, self, tensor.data, tensor.nbytes, 0, flags) != 0) return -1;
  view->itemsize = tensor.bits / 8;
  view->ndim = tensor.ndim;
  view->shape = tensor.shape();
  view->strides = tensor.strides();
  return 0;
}

PyType_Slot imported_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_buffer)},
                                {0, nullptr}};

Imported import_through(nb::handle exporter, nb::handle tensor) {
  if (!PyCapsule_CheckExact(exporter.ptr())) return Imported(exporter(tensor));
  const Exchange& api = Exchange::in(exporter);
  if (!api.describe) return Imported(tensor.attr("__dlpack__")());
  nb::dlpack::dltensor found;
  if (api.describe(tensor.ptr(), &found) != 0) throw nb::python_error();
  return {tensor, found};
}

// A tensor can be given other memory, by `data =` or `set_`, so it is the storage that we hold.
nb::object storage_of(nb::handle tensor) {
  static const nb::handle untyped_storage = PyUnicode_InternFromString("untyped_storage"),
                          data_ptr = PyUnicode_InternFromString("data_ptr");
  try {
    nb::object storage = tensor.attr(untyped_storage)();
    if (nb::cast<uintptr_t>(storage.attr(data_ptr)())) return storage;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  throw nb::type_error("This tensor has no memory: its storage was freed, or never allocated.");
}

// torch exports int1 to int7 as int8, and uint1 to uint7 as uint8.
bool is_sub_byte_integer(const Imported& found, nb::handle tensor) {
  if (found.bits != 8 || found.code > kUInt) return false;
  static const nb::handle dtype = PyUnicode_InternFromString("dtype");
  static nb::handle whole[2];  // Set under the GIL: an import could deadlock in a static's guard.
  nb::handle& expected = whole[found.code == kUInt];
  if (!expected) {
    nb::object named = nb::module_::import_("torch").attr(found.code == kUInt ? "uint8" : "int8");
    expected = named.release();
  }
  return !tensor.attr(dtype).is(expected);
}

// What `Tensor.__dlpack__` does, at a fraction of its cost. Whatever this declines, that explains.
std::optional<Imported> import_plain(nb::handle exporter, nb::handle tensor, bool or_gpu) {
  static const nb::handle is_neg = PyUnicode_InternFromString("is_neg"),
                          is_conj = PyUnicode_InternFromString("is_conj");
  try {
    if (tensor.attr(is_neg)().is(Py_True)) return {};
    Imported found = import_through(exporter, tensor);
    if (!(found.on_cpu || (or_gpu && found.gpu >= 0)) || is_sub_byte_integer(found, tensor))
      return {};
    if (found.code == kComplex && tensor.attr(is_conj)().is(Py_True)) return {};
    if (found.nbytes) found.owner = storage_of(tensor);
    return found;
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return {};
  }
}

nb::object import_torch(nb::handle exporter, nb::handle tensor) {
  auto found = import_plain(exporter, tensor, false);
  return found ? nb::cast(std::move(*found)) : nb::none();
}

// Each tensor's address and the number of its layout, or -1; the layouts; and the storages.
nb::tuple survey_torch(nb::handle exchange, nb::handle tensor_class, nb::handle parameter_class,
                       nb::list tensors) {
  const bool or_gpu = Exchange::in(exchange).describe;  // `__dlpack__` would wait for a stream.
  std::vector<int64_t> numbers;
  std::map<std::vector<Py_ssize_t>, int64_t> known;
  std::vector<Py_ssize_t> key;
  nb::list layouts, storages;
  for (size_t i = 0; i < tensors.size(); ++i) {
    nb::object tensor = tensors[i];
    const bool is_plain = tensor.type().is(tensor_class) || tensor.type().is(parameter_class);
    auto found = is_plain ? import_plain(exchange, tensor, or_gpu) : std::nullopt;
    if (!found) {
      numbers.insert(numbers.end(), {0, -1});
      continue;
    }
    key.assign(found->axes.begin(), found->axes.end());
    key.insert(key.end(), {found->code, found->bits, found->gpu});
    auto [layout, is_new] = known.try_emplace(key, known.size());
    if (is_new)
      layouts.append(nb::make_tuple(found->code, found->bits, tuple_of(found->shape(), found->ndim),
                                    tuple_of(found->strides(), found->ndim),
                                    found->on_cpu ? nb::none() : nb::cast(found->gpu)));
    numbers.insert(numbers.end(), {reinterpret_cast<int64_t>(found->data), layout->second});
    storages.append(found->owner);
  }
  return nb::make_tuple(nb::bytes(numbers.data(), 8 * numbers.size()), layouts, storages);
}

// Stops at the first that is of another class, or that `import_torch` declines.
nb::object import_all_torch(nb::handle exporter, nb::handle kind, nb::list tensors) {
  nb::list imported, forms;
  Imported* last = nullptr;
  nb::object form;
  for (size_t i = 0; i < tensors.size(); ++i) {
    nb::object tensor = tensors[i];
    nb::object each = tensor.type().is(kind) ? import_torch(exporter, tensor) : nb::none();
    if (each.is_none()) return each;
    Imported* found = nb::inst_ptr<Imported>(each);
    if (!last || !last->has_form_of(*found)) form = form_of(*found);
    last = found;
    imported.append(each);
    forms.append(form);
  }
  return nb::make_tuple(imported, forms);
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
              element_type(code, 8 * buffer.itemsize), {buffer.shape, buffer.shape + buffer.ndim},
              std::move(strides));
}

nb::object make_cuda_capsule(nb::object owner, uintptr_t address, int32_t device, uint8_t code,
                             uint8_t bits, std::vector<int64_t> shape,
                             std::vector<int64_t> strides) {
  return wrap(std::move(owner), reinterpret_cast<void*>(address), {nb::device::cuda::value, device},
              element_type(code, bits), std::move(shape), std::move(strides));
}

}  // namespace

void bind_dlpack(nb::module_& module) {
  nb::class_<Imported>(module, "Imported", nb::type_slots(imported_slots))
      .def(nb::init<nb::handle>())
      .def("hold_storage", [](Imported& self, nb::handle of) { self.owner = storage_of(of); })
      .def_ro("nbytes", &Imported::nbytes)
      .def_ro("contiguous", &Imported::contiguous)
      .def_prop_ro("address", [](Imported& self) { return reinterpret_cast<uintptr_t>(self.data); })
      .def_prop_ro("dtype", [](Imported& self) { return nb::make_tuple(self.code, self.bits); })
      .def_prop_ro("form", form_of)
      .def_prop_ro("shape", [](Imported& self) { return tuple_of(self.shape(), self.ndim); })
      .def_prop_ro("strides", [](Imported& self) { return tuple_of(self.strides(), self.ndim); });
  module.def("import_torch", import_torch);
  module.def("import_all_torch", import_all_torch);
  module.def("survey_torch", survey_torch);
  bind_rows(module);
  module.def("make_capsule", make_capsule);
  module.def("make_cuda_capsule", make_cuda_capsule);
  module.def("address_of",
             [](nb::handle array) { return reinterpret_cast<uintptr_t>(Buffer(array).buf); });
}

}  // namespace tensorferry
