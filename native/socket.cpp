// Gather into, and scatter out of, a stream socket.
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

#include "move.h"

namespace tensorferry {
namespace {

constexpr int64_t kChunk = 1 << 20;  // Bounds one call, and so the time that it holds the gate.

// Calls `move(message)` until it has moved the whole walk. `move` returns as sendmsg does.
template <typename Move>
void pump(int socket, short readiness, const Walk& walk, Move move) {
  iovec storage[IOV_MAX];
  for (int64_t position = 0; position < walk.nbytes();) {
    Cursor cursor(walk, position, position + std::min(kChunk, walk.nbytes() - position));
    iovec* vectors = storage;
    for (size_t count = cursor.fill(storage, IOV_MAX); count;) {
      msghdr message{};
      message.msg_iov = vectors;
      message.msg_iovlen = count;
      ssize_t moved = move(message);
      if (moved > 0) {
        consume(vectors, count, moved);
        position += moved;
      } else if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
        pollfd waiting{socket, readiness, 0};
        poll(&waiting, 1, -1);
      } else {
        throw std::system_error(moved ? errno : ECONNRESET, std::generic_category());
      }
    }
  }
}

}  // namespace

void send(int socket, const Walk& source) {
  pump(socket, POLLOUT, source,
       [&](msghdr& message) { return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL); });
}

void receive(int socket, const Walk& destination, Gate& gate) {
  pump(socket, POLLIN, destination, [&](msghdr& message) {
    ssize_t moved = 0;
    if (gate.pass([&] { moved = recvmsg(socket, &message, MSG_DONTWAIT); })) return moved;
    char discarded[64 << 10];
    size_t nbytes = 0;
    for (size_t i = 0; i < message.msg_iovlen; ++i) nbytes += message.msg_iov[i].iov_len;
    return recv(socket, discarded, std::min(nbytes, sizeof discarded), MSG_DONTWAIT);
  });
}

}  // namespace tensorferry
