// Stands in for the node's epoll, and answers local clients' small writes and deletes. It only
// peeks at a socket until it has served a request, so whatever it declines is still there for
// Python to read. It serves with the GIL and the reactor's lock, as Python does.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>
#include <poll.h>
#include <sys/socket.h>

#include "../unlocked.h"
#include "change.h"
#include "index_writer.h"
#include "poller.h"

namespace nb = nanobind;

namespace tensorferry {
namespace {

bool is_true(nb::handle object) { return PyObject_IsTrue(object.ptr()); }

// Then it takes a reply whole, if it is a Unix socket.
bool has_room(int socket) {
  pollfd wanted{socket, POLLOUT, 0};
  return poll(&wanted, 1, 0) == 1 && wanted.revents == POLLOUT;
}

// The Python side of the node. _native.pyi describes these.
struct Service {
  nb::handle client(nb::handle socket) const { return PyDict_GetItem(clients.ptr(), socket.ptr()); }

  nb::handle clients, on_put;
  bool every_put;
  nb::handle on_delete;
};

class ChangeServer {
 public:
  ChangeServer(IndexWriter& writer, int epoll, nb::handle lock)
      : writer_(writer),
        epoll_(epoll),
        acquire_(lock.attr("acquire")),
        release_(lock.attr("release")) {}

  nb::list poll(std::optional<double> seconds, const Service& service) {
    const int64_t deadline = seconds ? Poller::now() + int64_t(*seconds * 1e9) : INT64_MAX;
    nb::list unserved;
    do {
      int count = 0;
      unlocked([&] { count = poller_.wait(epoll_, deadline, heard_client_); });
      heard_client_ = false;
      for (int i = 0; i < count; ++i) {
        const uint32_t events = poller_.events[i].events;
        nb::int_ socket(int(poller_.events[i].data.fd));
        const bool is_client = service.client(socket).is_valid();
        heard_client_ |= is_client;
        // None overtakes an event that is left to Python.
        const bool may_serve = is_client && events == EPOLLIN && !unserved.size();
        if (!may_serve || !serve_locked(socket, service))
          unserved.append(nb::make_tuple(socket, events));
      }
    } while (!unserved.size() && Poller::now() < deadline);
    return unserved;
  }

  int64_t writes = 0, written_bytes = 0;

 private:
  bool serve_locked(nb::handle socket, const Service& service) {
    if (!is_true(acquire_(false))) return false;
    bool served;
    try {
      served = serve(socket, service);
    } catch (const std::exception&) {
      release_();
      throw;
    }
    release_();
    return served;
  }

  // Serves the requests at the front of the socket, up to one that it declines. False if none.
  bool serve(nb::handle number, const Service& service) {
    if (!is_between_messages(service.client(number))) return false;
    const int socket = nb::cast<int>(number);
    const ssize_t peeked = recv(socket, buffer_, sizeof buffer_, MSG_PEEK | MSG_DONTWAIT);
    std::string_view rest(buffer_, std::max<ssize_t>(peeked, 0));
    char* frame = buffer_;
    while (take_change(rest, change_) && has_room(socket)) {
      int64_t expires = 0, deleted = 0;
      if (!(change_.is_delete ? remove(deleted) : store(expires))) break;
      const std::string reply = reply_to(change_, deleted);
      const ssize_t sent = send(socket, reply.data(), reply.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
      // This reads the same bytes into the same place, so the keys stay valid.
      const ssize_t nbytes = rest.data() - frame, taken = recv(socket, frame, nbytes, MSG_DONTWAIT);
      frame += nbytes;
      const bool is_lost = sent != ssize_t(reply.size()) || taken != nbytes;
      if (is_lost) shutdown(socket, SHUT_RDWR);  // Python then reports it.
      if (change_.is_delete) {
        service.on_delete(change_.keys);
      } else if (service.every_put || expires) {
        service.on_put(change_.keys, expires, change_.cache);
      }
      if (is_lost || rest.empty() || !is_between_messages(service.client(number))) break;
    }
    return frame != buffer_;
  }

  bool is_between_messages(nb::handle client) const {
    return client && !is_true(client[0]) && !is_true(client[1]) && !is_true(client[2].attr(ended_));
  }

  // False if it takes more than free space: reclaiming, growing or evicting.
  bool store(int64_t& expires) {
    const size_t count = change_.keys.size();
    if (writer_.should_reclaim() || !writer_.can_index(count)) return false;
    sizes_.clear();
    for (std::string_view value : change_.values) sizes_.push_back(value.size());
    std::optional<Reservation> reservation = writer_.reserve(change_.keys, sizes_);
    if (!reservation) return false;
    for (size_t i = 0; i < count; ++i) {
      char* place = writer_.index().at(reservation->entries[i].offset);
      std::memcpy(place, change_.values[i].data(), sizes_[i]);
      written_bytes += sizes_[i];
    }
    if (change_.ttl >= 0) expires = nanoseconds(CLOCK_REALTIME) + int64_t(change_.ttl * 1e9);
    writer_.publish(*reservation, writer_.new_versions(count), expires, change_.cache);
    writes += count;
    return true;
  }

  // False unless all of them are live in memory: one that is not may be on disk.
  bool remove(int64_t& deleted) {
    const int64_t now = nanoseconds(CLOCK_REALTIME), before = writer_.count;
    for (std::string_view key : change_.keys) {
      std::optional<Entry> entry = writer_.find(key);
      if (!entry || entry->expired(now)) return false;
      if (change_.version && *change_.version != entry->version) return false;
    }
    writer_.remove(change_.keys);
    deleted = before - writer_.count;
    return true;
  }

  IndexWriter& writer_;
  int epoll_;
  nb::object acquire_, release_, ended_ = nb::steal(PyUnicode_InternFromString("ended"));
  Poller poller_;
  bool heard_client_ = false;
  char buffer_[64 << 10];
  Change change_;
  std::vector<int64_t> sizes_;
};

}  // namespace

void bind_change_server(nb::module_& module) {
  nb::class_<ChangeServer>(module, "ChangeServer")
      .def(nb::init<IndexWriter&, int, nb::handle>(), nb::keep_alive<1, 2>())
      .def_ro("writes", &ChangeServer::writes)
      .def_ro("written_bytes", &ChangeServer::written_bytes)
      .def(
          "poll",
          [](ChangeServer& server, std::optional<double> seconds, nb::dict clients,
             nb::handle on_put, bool every_put, nb::handle on_delete) {
            return server.poll(seconds, {clients, on_put, every_put, on_delete});
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg());
}

}  // namespace tensorferry
