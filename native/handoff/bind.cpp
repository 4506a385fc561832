// The Dispatcher's bindings.
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/variant.h>

#include "../buffer.h"
#include "../casts.h"
#include "../unlocked.h"
#include "dispatcher.h"

namespace tensorferry {
namespace {

// Python holds a shared pointer, so that a native thread can drop its own without the GIL.
struct SharedReceive {
  Dispatcher::Handle receive;
  int64_t nbytes;
};

struct SharedRing {
  std::shared_ptr<Ring> ring;
};

// Only an announcement may wait in the ring for a copy to end. An abort must be heard at once.
size_t send(SharedRing& self, int socket, nb::handle given) {
  Buffer buffer(given);
  const std::string_view data(static_cast<const char*>(buffer.buf), buffer.len);
  return is_one_announce(data) && self.ring->write(data) ? data.size()
                                                         : self.ring->send(socket, data);
}

using PyPair = std::tuple<size_t, size_t, size_t, size_t, int64_t, int64_t, int64_t, int64_t>;
using PySpan = std::tuple<nb::bytes, int64_t, int64_t>;
using PySelection = std::tuple<std::string, std::vector<PySpan>, nb::bytes>;
using OneLayer = std::optional<size_t>;

Selection to_selection(const PySelection& given) {
  const auto& [request, spans, digest] = given;
  Selection selection{request, {}, {digest.c_str(), digest.size()}};
  for (const auto& [table, start, end] : spans)
    selection.spans.push_back({Unpacker::numbers_in({table.c_str(), table.size()}), start, end});
  return selection;
}

void make(Dispatcher* self, const RegionTable& regions,
          const std::vector<std::tuple<size_t, int64_t, int64_t>>& given) {
  std::vector<Layer> layers;
  for (auto [table, position_bytes, unit] : given) layers.push_back({table, position_bytes, unit});
  new (self) Dispatcher(to_regions(regions), std::move(layers));
}

void add(Dispatcher& self, int64_t sender, int socket, const SharedRing* ring,
         const SharedReader& reader, const std::vector<nb::tuple>& forms,
         const std::vector<PyPair>& given_pairs,
         const std::vector<std::optional<Range>>& given_pools) {
  std::vector<Route::Shape> shapes;
  for (const nb::tuple& form : forms) {
    Route::Shape& shape = shapes.emplace_back(Route::Shape{to_form(form), {}});
    const nb::tuple box = form[0];
    for (size_t axis = 1; axis < box.size(); ++axis)
      shape.section.emplace_back(nb::cast<int64_t>(box[axis].attr("start")),
                                 nb::cast<int64_t>(box[axis].attr("stop")));
  }
  std::vector<Route::Pair> pairs;
  for (const PyPair& pair : given_pairs)
    pairs.push_back(std::apply([](auto... each) { return Route::Pair{each...}; }, pair));
  std::vector<std::optional<Route::Pool>> pools(given_pools.size());
  for (size_t table = 0; table < pools.size(); ++table)
    if (auto pool = given_pools[table]) pools[table] = {pool->first, pool->second};
  self.add(sender, socket, ring ? ring->ring : nullptr,
           std::make_shared<Route>(shapes, pairs, pools), reader.reader);
}

nb::list to_python(const std::vector<Event>& events) {
  nb::list all;
  for (const Event& event : events) {
    nb::object detail = nb::bytes(event.frame.data(), event.frame.size());
    if (event.kind == Event::kClosed) detail = nb::int_(event.error);
    if (event.kind == Event::kCopied)
      detail = nb::make_tuple(event.receive, event.fetch, event.holds, event.whole);
    all.append(nb::make_tuple(int(event.kind), event.sender, detail));
  }
  return all;
}

// Only once it has been withdrawn, so that they no longer change.
nb::list claims(const SharedReceive& self) {
  nb::list all;
  const auto& by_layer = self.receive->expectation.claims();
  for (size_t layer = 0; layer < by_layer.size(); ++layer)
    for (const auto& [sender, _, positions] : by_layer[layer])
      all.append(nb::make_tuple(sender, layer, positions.first, positions.second));
  return all;
}

}  // namespace

void bind_dispatcher(nb::module_& module) {
  using namespace nb::literals;
  nb::class_<SharedReceive>(module, "Expectation")
      .def_ro("nbytes", &SharedReceive::nbytes)
      .def_prop_ro("started", [](SharedReceive& self) { return self.receive->started.load(); })
      .def("claims", claims);

  module.attr("RING_BYTES") = Ring::kBytes;
  nb::class_<SharedRing>(module, "Ring")
      .def("__init__",
           [](SharedRing* self, int fd) { new (self) SharedRing{std::make_shared<Ring>(fd)}; })
      .def("send", send);

  nb::class_<Dispatcher>(module, "Dispatcher")
      .def("__init__", make)
      .def("open", [](Dispatcher& self, int senders, int sleep, int outer,
                      int inner) { self.open({senders, sleep, outer, inner}); })
      .def("run", [](Dispatcher& self) { unlocked([&] { self.run(); }); })
      .def("close", &Dispatcher::close)
      .def("events", [](Dispatcher& self) { return to_python(self.events()); })
      .def("resume", &Dispatcher::resume)
      .def("copies_of", [](Dispatcher& self,
                           SharedReceive& of) { return to_python(self.copies_of(*of.receive)); })
      .def("discard", [](Dispatcher& self, SharedReceive& of) { self.discard(*of.receive); })
      .def("remind", &Dispatcher::remind)
      .def("add", add, "sender"_a, "socket"_a, "ring"_a.none(), "reader"_a, "forms"_a, "pairs"_a,
           "pools"_a)
      .def("remove", &Dispatcher::remove)
      .def("copy", [](Dispatcher& self, int64_t sender) { unlocked([&] { self.copy(sender); }); })
      .def("interrupt", &Dispatcher::interrupt)
      .def("expect",
           [](Dispatcher& self, int64_t number, std::vector<Key> keys, const PySelection& selection,
              const Gate& gate) {
             auto receive = self.expect(number, std::move(keys), to_selection(selection), gate);
             return SharedReceive{receive, receive->expectation.lacking({})};
           })
      .def(
          "take",
          [](Dispatcher& self, SharedReceive& of, int64_t sender, int64_t hold,
             const PySelection& selection, OneLayer layer) {
            auto announced = std::make_shared<Selection>(to_selection(selection));
            return self.take(of.receive, sender, {hold, announced, layer, {}});
          },
          "expectation"_a, "sender"_a, "hold"_a, "selection"_a, "layer"_a.none())
      .def("withdraw",
           [](Dispatcher& self, SharedReceive& of) { return self.withdraw(*of.receive); })
      .def("taken", [](Dispatcher& self, SharedReceive& of) { return self.taken(*of.receive); })
      .def(
          "has",
          [](Dispatcher& self, SharedReceive& of, OneLayer layer) {
            return self.has(*of.receive, layer);
          },
          "expectation"_a, "layer"_a.none())
      .def(
          "spin",
          [](Dispatcher& self, SharedReceive& of, OneLayer layer, double seconds) {
            return self.spin(*of.receive, layer, seconds);
          },
          "expectation"_a, "layer"_a.none(), "seconds"_a)
      .def(
          "sleep",
          [](Dispatcher& self, SharedReceive& of, OneLayer layer, double seconds) {
            bool ready = false;
            unlocked([&] { ready = self.sleep(*of.receive, layer, seconds); });
            return ready;
          },
          "expectation"_a, "layer"_a.none(), "seconds"_a);
}

}  // namespace tensorferry
