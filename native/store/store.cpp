// The Python bindings of the store's index. They keep the GIL, which is their lock.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "../buffer.h"
#include "index_writer.h"
#include "lookup.h"

namespace nb = nanobind;

namespace tensorferry {
namespace {

Span span_of(nb::handle memory) {
  Buffer buffer(memory);
  return {reinterpret_cast<int64_t>(buffer.buf), buffer.len};
}

// A pinned value, as a read-only buffer. `owner` owns the Lookup and all the mappings.
struct Pin {
  Pin(nb::handle owner, Lookup& lookup, const char* arena, Found found)
      : owner(nb::borrow(owner)), lookup(lookup), data(arena + found.entry.offset), found(found) {}
  Pin(const Pin&) = delete;
  ~Pin() { lookup.unpin(found.slot); }

  nb::object owner;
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

  nb::object wrap(nb::handle owner, const Found& found) {
    if (!found.entry.version) return nb::none();
    nb::object pin = nb::inst_alloc(nb::type<Pin>());
    new (nb::inst_ptr<Pin>(pin)) Pin(owner, lookup, reinterpret_cast<char*>(arena.address), found);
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
      .def_prop_ro("owner", [](const Pin& pin) { return pin.owner; });

  nb::class_<Reader>(module, "Lookup")
      .def(nb::init<nb::handle, nb::handle, nb::handle, nb::handle>())
      .def("usable", [](const Reader& reader) { return reader.lookup.node_is_alive(); })
      .def("switch_table",
           [](Reader& reader, nb::handle table) { reader.lookup.switch_table(span_of(table)); })
      .def("get",
           [](Reader& reader, nb::handle owner, nb::handle text) {
             std::string_view key;
             Found found;
             bool hit = nb::try_cast(text, key, false) && reader.lookup.node_is_alive() &&
                        reader.lookup.find(&key, 1, &found);
             return hit ? reader.wrap(owner, found) : nb::none();
           })
      .def("find",
           [](Reader& reader, nb::handle owner, const Keys& keys) -> nb::object {
             std::vector<Found> found(keys.size());
             if (!reader.lookup.find(keys.data(), keys.size(), found.data())) return nb::none();
             nb::list pins;
             for (const Found& each : found) pins.append(reader.wrap(owner, each));
             return pins;
           })
      .def("contains",
           [](const Reader& reader, std::string_view key) {
             bool present = false;
             return reader.lookup.contains(key, present) ? std::optional(present) : std::nullopt;
           })
      .def("pin",
           [](Reader& reader, nb::handle owner, int64_t offset, int64_t nbytes, uint64_t version) {
             if (offset < 0 || nbytes <= 0 || nbytes > reader.arena.nbytes - offset || !version)
               throw nb::value_error("the value lies outside the arena");
             Entry entry{version, offset, nbytes, 0, 0, 0, 0, 0};
             return reader.wrap(owner, {entry, reader.lookup.pin(offset, nbytes)});
           });
}

nb::list find(const IndexWriter& writer, const Keys& keys, bool touch, nb::handle record) {
  nb::list found;
  for (std::string_view key : keys) {
    auto entry = writer.find(key);
    if (!entry) {
      found.append(nb::none());
      continue;
    }
    auto& last_use = writer.index().stamp_of(*entry);
    if (touch) last_use = nanoseconds(CLOCK_MONOTONIC);
    found.append(record(entry->offset, entry->nbytes, entry->version, entry->expires,
                        bool(entry->cache), last_use.load(std::memory_order_relaxed)));
  }
  return found;
}

// A client that overwrites a key's bytes must not make the node raise.
nb::object text_of(const IndexWriter& writer, const Entry& entry) {
  std::string_view key = writer.index().key_of(entry);
  return nb::steal(PyUnicode_DecodeUTF8(key.data(), key.size(), "replace"));
}

nb::list coldest(const IndexWriter& writer, size_t count, bool cache_only) {
  std::vector<std::pair<int64_t, const Entry*>> all;
  writer.for_each([&](const Entry& entry) {
    if (!cache_only || (entry.cache && !entry.chained))
      all.emplace_back(writer.index().stamp_of(entry), &entry);
  });
  count = std::min(count, all.size());
  std::partial_sort(all.begin(), all.begin() + count, all.end());
  nb::list result;
  for (size_t i = 0; i < count; ++i)
    result.append(nb::make_tuple(text_of(writer, *all[i].second), all[i].first));
  return result;
}

void bind_index_writer(nb::module_& module) {
  module.attr("ENTRY_BYTES") = sizeof(Entry);
  module.attr("FIRST_SLOTS") = kFirstSlots;

  nb::class_<Reservation>(module, "Reservation")
      .def_prop_ro("count", [](const Reservation& self) { return self.entries.size(); })
      .def_prop_ro("offsets", [](const Reservation& self) {
        nb::list offsets;
        for (const Entry& entry : self.entries) offsets.append(entry.offset);
        return offsets;
      });

  nb::class_<IndexWriter>(module, "IndexWriter")
      .def("__init__",
           [](IndexWriter* self, nb::handle index, nb::handle arena) {
             new (self) IndexWriter({span_of(index), span_of(arena)});
           })
      .def_ro("count", &IndexWriter::count)
      .def_ro("cache_count", &IndexWriter::cache_count)
      .def_ro("plain_bytes", &IndexWriter::plain_bytes)
      .def("should_reclaim", &IndexWriter::should_reclaim)
      .def("can_index", &IndexWriter::can_index)
      .def("new_versions", &IndexWriter::new_versions)
      .def_prop_ro("free", [](const IndexWriter& writer) { return writer.allocator().free(); })
      .def("come_alive", &IndexWriter::come_alive)
      .def("extend", &IndexWriter::extend)
      .def("rehash", &IndexWriter::rehash)
      .def("reserve", &IndexWriter::reserve)
      .def("fill",
           [](const IndexWriter& writer, const Reservation& reservation,
              const std::vector<nb::bytes>& values) {
             for (size_t i = 0; i < values.size(); ++i) {
               const Entry& entry = reservation.entries.at(i);
               std::memcpy(writer.index().at(entry.offset), values[i].data(),
                           std::min<size_t>(entry.nbytes, values[i].size()));
             }
           })
      .def("discard", &IndexWriter::discard)
      .def("publish", &IndexWriter::publish)
      .def("publish_each",
           [](IndexWriter& writer, Reservation& reservation, const std::vector<uint64_t>& versions,
              const std::vector<int64_t>& expiries, bool cache) {
             for (size_t i = 0; i < reservation.entries.size(); ++i) {
               Entry& entry = reservation.entries[i];
               entry.version = versions.at(i);
               entry.expires = expiries.at(i);
               entry.cache = cache;
             }
             writer.publish_labelled(reservation);
           })
      .def("remove", &IndexWriter::remove)
      .def("mark_chained", &IndexWriter::mark_chained)
      .def("reclaim", &IndexWriter::reclaim)
      .def("compact", &IndexWriter::compact)
      .def("begin_change", &IndexWriter::begin_change)
      .def("end_change", &IndexWriter::end_change)
      .def("coldest", coldest)
      .def("find", find)
      .def("keys",
           [](const IndexWriter& writer, std::string_view prefix) {
             nb::list keys;
             writer.for_each([&](const Entry& entry) {
               if (writer.index().key_of(entry).substr(0, prefix.size()) == prefix)
                 keys.append(text_of(writer, entry));
             });
             return keys;
           })
      .def("expired", [](const IndexWriter& writer, int64_t now) {
        nb::list keys;
        int64_t next = INT64_MAX;
        writer.for_each([&](const Entry& entry) {
          if (entry.expired(now)) {
            keys.append(text_of(writer, entry));
          } else if (entry.expires) {
            next = std::min(next, entry.expires);
          }
        });
        return nb::make_tuple(keys, next);
      });
}

}  // namespace

void bind_change_server(nb::module_& module);

void bind_store(nb::module_& module) {
  bind_reader(module);
  bind_index_writer(module);
  bind_change_server(module);
}

}  // namespace tensorferry
