// The Python bindings of the store's index. They keep the GIL, which is their lock.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "buffer.h"
#include "lookup.h"
#include "shelf.h"

namespace nb = nanobind;

namespace tensorferry {
namespace {

Span span_of(nb::handle memory) {
  Buffer buffer(memory);
  return {reinterpret_cast<int64_t>(buffer.buf), buffer.len};
}

// A pinned value, as a read-only buffer. `home` owns the Lookup and all the mappings.
struct Pin {
  Pin(nb::handle home, Lookup& lookup, const char* arena, Found found)
      : home(nb::borrow(home)), lookup(lookup), data(arena + found.entry.offset), found(found) {}
  Pin(const Pin&) = delete;
  ~Pin() { lookup.unpin(found.slot); }

  nb::object home;
  Lookup& lookup;
  const char* data;
  Found found;
};

int export_pin(PyObject* self, Py_buffer* view, int flags) {
  const Pin& pin = *nb::inst_ptr<Pin>(self);
  return PyBuffer_FillInfo(view, self, const_cast<char*>(pin.data), pin.found.entry.nbytes, 1,
                           flags);
}

PyType_Slot pin_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_pin)}, {0, nullptr}};

struct Reader {
  Reader(nb::handle index, nb::handle writable, nb::handle readable, nb::handle table)
      : lookup({span_of(index), span_of(writable)}, span_of(table)), arena(span_of(readable)) {}

  nb::object wrap(nb::handle home, const Found& found) {
    if (!found.entry.version) return nb::none();
    nb::object pin = nb::inst_alloc(nb::type<Pin>());
    new (nb::inst_ptr<Pin>(pin)) Pin(home, lookup, reinterpret_cast<char*>(arena.address), found);
    nb::inst_mark_ready(pin);
    return pin;
  }

  Lookup lookup;
  Span arena;
};

void bind_reader(nb::module_& module) {
  nb::class_<Pin>(module, "Pin", nb::type_slots(pin_slots))
      .def_prop_ro("offset", [](const Pin& pin) { return pin.found.entry.offset; })
      .def_prop_ro("nbytes", [](const Pin& pin) { return pin.found.entry.nbytes; })
      .def_prop_ro("start",
                   [](const Pin& pin) {
                     return nb::bytes(pin.data, std::min<int64_t>(64, pin.found.entry.nbytes));
                   })
      .def_prop_ro("version", [](const Pin& pin) { return pin.found.entry.version; })
      .def_prop_ro("home", [](const Pin& pin) { return pin.home; });

  nb::class_<Reader>(module, "Lookup")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle>())
      .def("usable", [](const Reader& reader) { return reader.lookup.node_is_alive(); })
      .def("rehome", [](Reader& reader, nb::handle table) { reader.lookup.rehome(span_of(table)); })
      .def("get",
           [](Reader& reader, nb::handle home, nb::handle text) {
             std::string_view key;
             Found found;
             bool hit = nb::try_cast(text, key, false) && reader.lookup.node_is_alive() &&
                        reader.lookup.find(&key, 1, &found);
             return hit ? reader.wrap(home, found) : nb::none();
           })
      .def("find",
           [](Reader& reader, nb::handle home, const Keys& keys) -> nb::object {
             std::vector<Found> found(keys.size());
             if (!reader.lookup.find(keys.data(), keys.size(), found.data())) return nb::none();
             nb::list pins;
             for (const Found& each : found) pins.append(reader.wrap(home, each));
             return pins;
           })
      .def("contains",
           [](const Reader& reader, std::string_view key) {
             bool present = false;
             return reader.lookup.contains(key, present) ? std::optional(present) : std::nullopt;
           })
      .def("pin",
           [](Reader& reader, nb::handle home, int64_t offset, int64_t nbytes, uint64_t version) {
             if (offset < 0 || nbytes <= 0 || nbytes > reader.arena.nbytes - offset || !version)
               throw nb::value_error("the value lies outside the arena");
             Entry entry{version, offset, nbytes, 0, 0, 0, 0};
             return reader.wrap(home, {entry, reader.lookup.pin(offset, nbytes)});
           });
}

nb::list find(const Shelf& shelf, const Keys& keys, bool touch, nb::handle record) {
  nb::list found;
  for (std::string_view key : keys) {
    auto entry = shelf.find(key);
    if (!entry) {
      found.append(nb::none());
      continue;
    }
    auto& last_use = shelf.index().stamp_of(*entry);
    if (touch) last_use = nanoseconds(CLOCK_MONOTONIC);
    found.append(record(entry->offset, entry->nbytes, entry->version, entry->expires,
                        bool(entry->cache), last_use.load(std::memory_order_relaxed)));
  }
  return found;
}

// A client that scribbles over a key must not make the node raise.
nb::object text_of(const Shelf& shelf, const Entry& entry) {
  std::string_view key = shelf.index().key_of(entry);
  return nb::steal(PyUnicode_DecodeUTF8(key.data(), key.size(), "replace"));
}

nb::list coldest(const Shelf& shelf, size_t count, bool cache_only) {
  std::vector<std::pair<int64_t, const Entry*>> all;
  shelf.for_each([&](const Entry& entry) {
    if (entry.cache || !cache_only) all.emplace_back(shelf.index().stamp_of(entry), &entry);
  });
  count = std::min(count, all.size());
  std::partial_sort(all.begin(), all.begin() + count, all.end());
  nb::list result;
  for (size_t i = 0; i < count; ++i)
    result.append(nb::make_tuple(text_of(shelf, *all[i].second), all[i].first));
  return result;
}

void bind_shelf(nb::module_& module) {
  module.attr("ENTRY_BYTES") = sizeof(Entry);
  module.attr("FIRST_SLOTS") = kFirstSlots;

  nb::class_<Reservation>(module, "Reservation")
      .def_prop_ro("count", [](const Reservation& self) { return self.entries.size(); })
      .def_prop_ro("offsets", [](const Reservation& self) {
        nb::list offsets;
        for (const Entry& entry : self.entries) offsets.append(entry.offset);
        return offsets;
      });

  nb::class_<Shelf>(module, "Shelf")
      .def("__init__", [](Shelf* self, nb::handle index,
                          nb::handle arena) { new (self) Shelf({span_of(index), span_of(arena)}); })
      .def_ro("count", &Shelf::count)
      .def_ro("cache_count", &Shelf::cache_count)
      .def_ro("plain_bytes", &Shelf::plain_bytes)
      .def_ro("newly_retired", &Shelf::newly_retired)
      .def_ro("newly_retired_bytes", &Shelf::newly_retired_bytes)
      .def_prop_ro("free", [](const Shelf& shelf) { return shelf.allocator().free(); })
      .def("come_alive", &Shelf::come_alive)
      .def("extend", &Shelf::extend)
      .def("rehash", &Shelf::rehash)
      .def("reserve", &Shelf::reserve)
      .def("fill",
           [](const Shelf& shelf, const Reservation& reservation,
              const std::vector<nb::bytes>& values) {
             for (size_t i = 0; i < values.size(); ++i) {
               const Entry& entry = reservation.entries.at(i);
               std::memcpy(shelf.index().at(entry.offset), values[i].data(),
                           std::min<size_t>(entry.nbytes, values[i].size()));
             }
           })
      .def("discard", &Shelf::discard)
      .def("publish", &Shelf::publish)
      .def("publish_each",
           [](Shelf& shelf, Reservation& reservation, const std::vector<uint64_t>& versions,
              const std::vector<int64_t>& expiries, bool cache) {
             for (size_t i = 0; i < reservation.entries.size(); ++i) {
               Entry& entry = reservation.entries[i];
               entry.version = versions.at(i);
               entry.expires = expiries.at(i);
               entry.cache = cache;
             }
             shelf.publish_labelled(reservation);
           })
      .def("remove", &Shelf::remove)
      .def("reclaim", &Shelf::reclaim)
      .def("compact", &Shelf::compact)
      .def("begin_change", &Shelf::begin_change)
      .def("end_change", &Shelf::end_change)
      .def("coldest", coldest)
      .def("find", find)
      .def("keys",
           [](const Shelf& shelf, std::string_view prefix) {
             nb::list keys;
             shelf.for_each([&](const Entry& entry) {
               if (shelf.index().key_of(entry).substr(0, prefix.size()) == prefix)
                 keys.append(text_of(shelf, entry));
             });
             return keys;
           })
      .def("expired", [](const Shelf& shelf, int64_t now) {
        nb::list keys;
        int64_t next = INT64_MAX;
        shelf.for_each([&](const Entry& entry) {
          if (entry.expired(now)) {
            keys.append(text_of(shelf, entry));
          } else if (entry.expires) {
            next = std::min(next, entry.expires);
          }
        });
        return nb::make_tuple(keys, next);
      });
}

}  // namespace

void bind_store(nb::module_& module) {
  bind_reader(module);
  bind_shelf(module);
}

}  // namespace tensorferry
