// The Python bindings. src/tensorferry/_native.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <cerrno>
#include <exception>
#include <system_error>

#include "buffer.h"
#include "casts.h"
#include "copy/cpus.h"
#include "copy/file.h"
#include "copy/gather.h"
#include "copy/move.h"
#include "copy/pool.h"
#include "unlocked.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tensorferry {

void bind_transports(nb::module_& module);
void bind_dispatcher(nb::module_& module);
void bind_dlpack(nb::module_& module);
void bind_mapping(nb::module_& module);
void bind_store(nb::module_& module);

namespace {

void make_walk(Walk* self, const RegionTable& table, const std::vector<PyPieces>& pieces) {
  new (self) Walk(to_groups(pieces), to_regions(table));
}

// Each object's elements in row-major order, whatever its strides.
Walk walk_over(nb::list objects) {
  Walk walk;
  for (nb::handle object : objects) {
    Buffer buffer(object);
    if (!buffer.len) continue;
    Pieces pieces{{0}, {0}, {}, buffer.itemsize};
    int axes = buffer.ndim;
    while (axes && (buffer.strides[axes - 1] == pieces.run || buffer.shape[axes - 1] == 1))
      pieces.run *= buffer.shape[--axes];
    for (int axis = 0; axis < axes; ++axis)
      pieces.loops.emplace_back(buffer.shape[axis], buffer.strides[axis]);
    pieces.bases[0] = reinterpret_cast<int64_t>(buffer.buf);
    walk.add(std::move(pieces), {0}, {{0, INT64_MAX}});
  }
  return walk;
}

Walk walk_extents(nb::handle memory, const std::vector<int64_t>& offsets,
                  const std::vector<int64_t>& sizes) {
  if (offsets.size() != sizes.size()) throw std::invalid_argument("each offset needs one size");
  Buffer buffer(memory);
  const std::vector<Span> region{{reinterpret_cast<int64_t>(buffer.buf), buffer.len}};
  Walk walk;
  for (size_t i = 0; i < offsets.size(); ++i)
    walk.add({{offsets[i]}, {0}, {}, sizes[i]}, {0}, region);
  return walk;
}

nb::bytes join(nb::list objects) {
  Walk walk = walk_over(objects);
  std::string joined;
  Cursor cursor(walk, 0, walk.nbytes());
  for (Span span; (span = cursor.take()).nbytes;)
    joined.append(reinterpret_cast<const char*>(span.address), span.nbytes);
  return nb::bytes(joined.data(), joined.size());
}

nb::tuple gather_table(const Walk& source, const Walk& destination) {
  require_same_size(source, destination);
  GatherTable table(source, destination);
  nb::ndarray<nb::numpy, int64_t> words(table.words.data(), {table.words.size()});
  return nb::make_tuple(words.cast(nb::rv_policy::copy), table.tiles);
}

std::vector<std::pair<int64_t, int64_t>> spans_of(const Walk& walk, size_t limit) {
  std::vector<std::pair<int64_t, int64_t>> spans;
  Cursor cursor(walk, 0, walk.nbytes());
  for (Span span; spans.size() < limit && (span = cursor.take()).nbytes;)
    spans.emplace_back(span.address, span.nbytes);
  return spans;
}

// Getting the GIL back can take milliseconds, so it is released only to wait for a write.
void close_gate(Gate& gate) {
  gate.begin_close();
  if (gate.has_writers()) unlocked([&] { gate.drain(); });
}

void translate_errno(const std::exception_ptr& failure, void*) {
  try {
    std::rethrow_exception(failure);
  } catch (const std::system_error& error) {
    errno = error.code().value();
    PyErr_SetFromErrno(PyExc_OSError);
  }
}

}  // namespace
}  // namespace tensorferry

NB_MODULE(_native, module) {
  using namespace tensorferry;
  nb::set_leak_warnings(false);  // Daemon threads may still hold objects at exit.
  nb::register_exception_translator(translate_errno);
  bind_transports(module);
  bind_dispatcher(module);
  bind_dlpack(module);
  bind_mapping(module);
  bind_store(module);

  nb::class_<Walk>(module, "Walk")
      .def("__init__", make_walk)
      .def_static("over", walk_over)
      .def_static("extents", walk_extents)
      .def_prop_ro("nbytes", &Walk::nbytes)
      .def("part", &Walk::part)
      .def("spans", spans_of, "limit"_a = SIZE_MAX);

  nb::class_<Gate>(module, "Gate")
      .def(nb::init<>())
      .def("begin_close", &Gate::begin_close)
      .def("close", close_gate)
      .def("close_at", &Gate::close_at)
      .def_prop_ro("has_writers", &Gate::has_writers)
      .def_prop_ro("closed", &Gate::closed);

  module.def("join", join);
  module.def("gather_table", gather_table);
  module.def("copy_threads", copy_threads);
  module.def("set_cpus", set_cpus);
  module.def("write_file", [](int fd, int64_t offset, const Walk& source) {
    unlocked([&] { write_file(fd, offset, source); });
  });
  module.def("has_streaming_stores", has_streaming_stores);
  module.def("fence", [] { std::atomic_thread_fence(std::memory_order_seq_cst); });
  module.def(
      "copy",
      [](const Walk& source, const Walk& destination, Gate& gate, bool portable) {
        require_same_size(source, destination);
        unlocked([&] { copy(source, destination, gate, portable); });
      },
      "source"_a, "destination"_a, "gate"_a, "portable"_a = false);
  module.def("read_process",
             [](pid_t pid, const Walk& source, const Walk& destination, Gate& gate) {
               require_same_size(source, destination);
               unlocked([&] { read_process(pid, source, destination, gate); });
             });
  module.def("send", [](int socket, const Walk& source, double timeout) {
    unlocked([&] { tensorferry::send(socket, source, timeout); });
  });
  module.def("receive", [](int socket, const Walk& destination, Gate& gate, double timeout) {
    unlocked([&] { receive(socket, destination, gate, timeout); });
  });
  module.def("receive_soon", [](int socket, double seconds) {
    char data[4096];
    size_t nbytes = 0;
    unlocked([&] { nbytes = receive_soon(socket, {data, sizeof data}, seconds); });
    return nb::bytes(data, nbytes);
  });
}
