// Tensors within flat memory: the rows of a queue's pack, as in docs/formats.md, or just one.
#include <nanobind/nanobind.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <memory>
#include <vector>

#include "buffer.h"
#include "exchange.h"

namespace nb = nanobind;

namespace tensorferry {

nb::dlpack::dtype element_type(uint8_t code, uint8_t bits);

namespace {

constexpr int64_t kAlignment = 64;

nb::tuple measure_rows(nb::list buffers) {
  nb::list sizes, lengths;
  std::vector<int64_t> axes;
  for (nb::handle each : buffers) {
    Buffer buffer(each);
    sizes.append(buffer.len);
    lengths.append(buffer.ndim ? buffer.shape[0] : -1);
    axes.push_back(buffer.ndim);
    axes.insert(axes.end(), buffer.shape, buffer.shape + buffer.ndim);
  }
  return nb::make_tuple(sizes, lengths, nb::bytes(axes.data(), sizeof(int64_t) * axes.size()));
}

void require(bool condition) {
  if (!condition) throw nb::value_error("a pack's shapes do not fit its tensor");
}

// What all the rows of one split point to. The last to go may be on any thread.
struct Flat {
  ~Flat() {
    if (!nb::is_alive()) return;
    nb::gil_scoped_acquire gil;
    owner.dec_ref();
  }

  nb::handle owner;
  std::vector<int64_t> axes, strides;
};

struct Row {
  Versioned managed;
  std::shared_ptr<Flat> flat;
};

// Calls `found` with each row. Trusts nothing in `axes`.
template <typename Found>
void locate(Flat& flat, const Buffer& memory, int64_t offset, uint8_t code, uint8_t bits,
            Found found) {
  int64_t count = flat.axes.size();
  flat.strides.resize(count);
  for (int64_t at = 0; at < count;) {
    int64_t ndim = flat.axes[at++], size = 1, extent = 1, nbytes;
    require(0 <= ndim && ndim <= count - at && ndim <= 64);
    for (int64_t axis = at + ndim; axis-- > at;) {
      int64_t length = flat.axes[axis];
      flat.strides[axis] = extent;
      require(length >= 0 && !__builtin_mul_overflow(extent, length ? length : 1, &extent));
      size *= length;
    }
    require(!__builtin_mul_overflow(size, bits / 8, &nbytes) && nbytes <= memory.len - offset);
    nb::dlpack::dltensor row;
    row.data = static_cast<char*>(memory.buf) + offset;
    row.device = {nb::device::cpu::value, 0};
    row.ndim = ndim;
    row.dtype = element_type(code, bits);
    row.shape = flat.axes.data() + at;
    row.strides = flat.strides.data() + at;
    offset += (nbytes + kAlignment - 1) / kAlignment * kAlignment;
    at += ndim;
    found(row);
  }
}

nb::object make(const Exchange& api, const nb::dlpack::dltensor& found,
                std::shared_ptr<Flat> flat) {
  auto release = [](Versioned* managed) { delete static_cast<Row*>(managed->context); };
  auto row = new Row{{1, 0, nullptr, release, 0, found}, std::move(flat)};
  row->managed.context = row;
  void* tensor;
  if (api.make(&row->managed, &tensor) != 0) throw nb::python_error();  // It owns the row.
  return nb::steal(static_cast<PyObject*>(tensor));
}

bool is_plain(const Buffer& memory) {
  return !memory.readonly && PyBuffer_IsContiguous(&memory, 'C');
}

nb::object make_tensor(nb::handle exchange, uint8_t code, uint8_t bits, nb::tuple shape,
                       size_t offset, nb::handle array) {
  Buffer memory(array);
  require(bits >= 8 && offset <= size_t(memory.len));
  if (!is_plain(memory) || (reinterpret_cast<uintptr_t>(memory.buf) + offset) % (bits / 8))
    return nb::none();
  auto flat = std::make_shared<Flat>();
  flat->owner = array.inc_ref();
  flat->axes.resize(1 + shape.size(), shape.size());
  for (size_t axis = 0; axis < shape.size(); ++axis)
    flat->axes[1 + axis] = nb::cast<int64_t>(shape[axis]);
  nb::dlpack::dltensor only;
  locate(*flat, memory, offset, code, bits, [&](const auto& row) { only = row; });
  return make(Exchange::in(exchange), only, std::move(flat));
}

nb::list split_rows(nb::handle exchange, nb::handle array, uint8_t code, nb::bytes axes,
                    const std::vector<size_t>& indexes) {
  const Exchange& api = Exchange::in(exchange);
  Buffer memory(array);
  if (!is_plain(memory)) throw nb::value_error("a pack must be writable and contiguous");
  auto flat = std::make_shared<Flat>();
  flat->owner = array.inc_ref();
  flat->axes.resize(axes.size() / sizeof(int64_t));
  std::copy_n(axes.c_str(), flat->axes.size() * sizeof(int64_t),
              reinterpret_cast<char*>(flat->axes.data()));
  std::vector<nb::dlpack::dltensor> rows;
  locate(*flat, memory, 0, code, 8 * memory.itemsize,
         [&](const auto& row) { rows.push_back(row); });
  nb::list tensors;
  for (size_t index : indexes) tensors.append(make(api, rows.at(index), flat));
  return tensors;
}

}  // namespace

void bind_rows(nb::module_& module) {
  module.def("measure_rows", measure_rows);
  module.def("make_tensor", make_tensor);
  module.def("split_rows", split_rows);
}

}  // namespace tensorferry
