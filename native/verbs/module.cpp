// The Python bindings. src/tensorferry/_verbs.pyi documents them.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/array.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "../unlocked.h"
#include "rail.h"

namespace nb = nanobind;
using namespace tensorferry;

namespace {

using Table = nb::ndarray<const int64_t, nb::shape<-1, 3>, nb::c_contig, nb::device::cpu>;
using Fields =
    std::tuple<std::array<uint8_t, 16>, int, int, int, uint32_t, std::vector<uint32_t>, bool>;
using PathFields = std::tuple<bool, uint8_t, uint8_t>;

Keys keys_of(const Table& table) {
  return {reinterpret_cast<const Keyed*>(table.data()), table.shape(0)};
}

// `_native` turns a std::system_error into an OSError too, but without the name of the call.
template <typename Work>
void call(Work&& work) {
  try {
    unlocked(work);
  } catch (const std::system_error& error) {
    PyErr_SetObject(PyExc_OSError, nb::make_tuple(error.code().value(), error.what()).ptr());
    throw nb::python_error();
  }
}

template <typename T, typename... Arguments>
void construct(T* self, Arguments... arguments) {
  call([&] { new (self) T(arguments...); });
}

// Closes without the GIL when Python drops it: the kernel unpins a registration page by page, and
// waits for the NIC to give up a queue pair.
template <typename T>
struct ClosedUnlocked : T {
  using T::T;
  ~ClosedUnlocked() {
    unlocked([&] { this->close(); });
  }
};
using PyRegistration = ClosedUnlocked<Registration>;
using PyRail = ClosedUnlocked<Rail>;

}  // namespace

NB_MODULE(_verbs, module) {
  nb::set_leak_warnings(false);
  nb::module_::import_("tensorferry._native");  // For Walk and Gate.
  using Nic = std::shared_ptr<Device>;

  nb::class_<Device>(module, "Device")
      .def("__init__", construct<Device, std::string>)
      .def("is_alive", &Device::is_alive);
  nb::class_<PyRegistration>(module, "Registration")
      .def("__init__", construct<PyRegistration, Nic, int64_t, int64_t, bool, bool, int, bool>)
      .def_ro("key", &Registration::key);
  nb::class_<PyRail>(module, "Rail")
      .def("__init__", construct<PyRail, Nic, int, int, int, bool>)
      .def_prop_ro("terminal",
                   [](const PyRail& rail) {
                     const Terminal& t = rail.terminal();
                     return Fields{t.gid,          t.lid,    t.mtu,      t.reads,
                                   t.first_packet, t.queues, t.needs_grh};
                   })
      .def_prop_ro("failure", [](const PyRail& rail) { return rail.failure(); })
      .def("query",
           [](const PyRail& rail) {
             ibv_qp_attr state;
             call([&] { state = rail.query(); });
             const ibv_ah_attr& to = state.ah_attr;
             PathFields path(to.is_global, to.grh.traffic_class, to.sl);
             return std::make_tuple(path, state.pkey_index);
           })
      .def("connect",
           [](PyRail& rail, const Fields& peer, const PathFields& headers) {
             auto& [gid, lid, mtu, reads, first_packet, queues, needs_grh] = peer;
             auto& [has_grh, traffic_class, service_level] = headers;
             Terminal terminal{gid, lid, mtu, reads, first_packet, queues, needs_grh};
             Path path{has_grh, traffic_class, service_level};
             call([&] { rail.connect(terminal, path); });
           })
      .def("close", [](PyRail& rail) { call([&] { rail.close(); }); });

  module.def("read", [](const std::vector<std::tuple<PyRail*, Table, Table>>& given,
                        const Walk& source, const Walk& destination, Gate& gate, int wakeup) {
    std::vector<Route> routes;
    for (auto& [rail, remote, local] : given)
      routes.push_back({rail, keys_of(remote), keys_of(local)});
    call([&] { read(routes, source, destination, gate, wakeup); });
  });
  module.def("count_requests", [](const Table& remote_table, const Table& local_table,
                                  const Walk& source, const Walk& destination) {
    Keys remote = keys_of(remote_table), local = keys_of(local_table);
    int64_t reads = 0, chains = 0;
    require_same_size(source, destination);
    for (Requests requests(source, destination, {0, source.nbytes()}); !requests.done(); ++chains)
      for (auto read = requests.next(remote, local, kMaxScatter, 0); read; read = read->next)
        ++reads;
    return std::make_tuple(reads, chains);
  });
}
