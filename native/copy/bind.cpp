// The bindings of the planner's arithmetic and of the native transports.
#include <sys/socket.h>

#include <algorithm>
#include <cstring>
#include <system_error>

#include "../buffer.h"
#include "../casts.h"
#include "../unlocked.h"
#include "reader.h"
#include "table.h"

namespace tensorferry {
namespace {

nb::bytes to_python(const std::vector<int64_t>& numbers) {
  return nb::bytes(numbers.data(), 8 * numbers.size());
}

nb::tuple to_python(const std::vector<Loop>& loops) { return nb::tuple(nb::cast(loops)); }

nb::tuple to_python(const Pieces& pieces) {
  return nb::make_tuple(to_python(pieces.rows), to_python(pieces.loops), pieces.run);
}

nb::tuple to_python(const Group& group) {
  const auto& [bases, rows, loops, run] = group.pieces;
  return nb::make_tuple(to_python(group.regions), to_python(bases), to_python(rows),
                        to_python(loops), run);
}

nb::list fold_table(const Table& table, size_t begin, size_t end, const RegionTable& source,
                    const RegionTable& destination) {
  nb::list pairs;  // It is over sooner than a busy thread would give the GIL back.
  for (const auto& [from, to] : table.fold(begin, end, to_regions(source), to_regions(destination)))
    pairs.append(nb::make_tuple(to_python(from), to_python(to)));
  return pairs;
}

nb::list cut_form(nb::tuple form, int64_t start, int64_t end, Numbers source, Numbers destination) {
  nb::list cuts;
  for (const auto& [from, to] : cut(to_form(form), start, end, {source.data(), source.size()},
                                    {destination.data(), destination.size()}))
    cuts.append(nb::make_tuple(to_python(from), to_python(to)));
  return cuts;
}

int64_t first_outside(nb::bytes table, uint64_t blocks) {
  for (size_t index = 0; index < table.size() / 8; ++index) {
    uint64_t block;  // A negative id becomes a huge one.
    std::memcpy(&block, table.c_str() + 8 * index, 8);
    if (block >= blocks) return index;
  }
  return -1;
}

size_t send_now(int socket, nb::handle data) {
  Buffer buffer(data);
  const ssize_t sent = ::send(socket, buffer.buf, buffer.len, MSG_DONTWAIT | MSG_NOSIGNAL);
  if (sent < 0) throw std::system_error(errno, std::generic_category());
  return sent;
}

}  // namespace

void bind_transports(nb::module_& module) {
  module.def("cut", cut_form);
  module.def("first_outside", first_outside);
  module.def("send_now", send_now);
  module.def("stripes", [](int64_t nbytes, int64_t streams) {
    std::vector<Loop> parts;
    for (Span part : stripes(nbytes, streams)) parts.emplace_back(part.address, part.nbytes);
    return parts;
  });
  module.def("serve_reads", [](int socket, const RegionTable& table) {
    const std::vector<Span> regions = to_regions(table);
    unlocked([&] { serve_reads(socket, regions); });
  });

  nb::class_<Table>(module, "Table")
      .def(nb::init<>())
      .def("__len__", &Table::size)
      .def_prop_ro("nbytes", &Table::nbytes)
      .def("add", &Table::add)
      .def("fold", fold_table);

  using Shared = std::shared_ptr<Reader>;
  nb::class_<SharedReader>(module, "Reader")
      .def_static("of_memory",
                  [](pid_t pid, const RegionTable& table) {
                    return SharedReader{Shared(new MemoryReader(pid, to_regions(table)))};
                  })
      .def_static("of_sockets",
                  [](std::vector<int> sockets, int64_t hold_region, double timeout) {
                    return SharedReader{Shared(new SocketReader(sockets, hold_region, timeout))};
                  })
      .def("read", [](SharedReader& self, const std::vector<PyPieces>& pieces,
                      const Walk& destination, Gate& gate, const std::vector<int64_t>& holds) {
        const std::vector<Group> source = to_groups(pieces);
        bool whole = false;
        unlocked([&] { whole = self.reader->read(source, destination, gate, holds); });
        return whole;
      });
}

}  // namespace tensorferry
