// Gather into, and scatter out of, a stream socket.
#include <poll.h>
#include <sched.h>
#include <sys/socket.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <climits>
#include <system_error>

#include "bounce.h"
#include "move.h"

namespace tensorferry {
namespace {

constexpr int64_t kChunk = 1 << 20;  // Bounds one call, and so the time that it holds the gate.

// Calls `move(message)` until it has moved all the vectors. `move` returns as sendmsg does.
template <typename Move>
int64_t pump(int socket, short readiness, double timeout, iovec* vectors, size_t count, Move move) {
  const int milliseconds = timeout > 0 ? std::min<double>(timeout * 1e3 + 1, INT_MAX) : -1;
  int64_t total = 0;
  while (count) {
    msghdr message{};
    message.msg_iov = vectors;
    message.msg_iovlen = count;
    ssize_t moved = move(message);
    if (moved > 0) {
      consume(vectors, count, moved);
      total += moved;
    } else if (moved < 0 && (errno == EAGAIN || errno == EINTR)) {
      pollfd waiting{socket, readiness, 0};
      if (!poll(&waiting, 1, milliseconds))
        throw std::system_error(ETIMEDOUT, std::generic_category());
    } else {
      throw std::system_error(moved ? errno : ECONNRESET, std::generic_category());
    }
  }
  return total;
}

// From pieces of 4 KiB, the bounce buffer costs a socket more than it saves.
bool should_bounce(const Walk& walk) {
  return is_streamed(walk) && walk.nbytes() / walk.pieces() <= 2048;
}

// Vectors for the walk's next bytes: its own pieces, or else the bounce buffer.
size_t next_vectors(const Walk& walk, int64_t position, bool bounce, iovec* vectors) {
  int64_t nbytes = std::min(bounce ? kBounceBytes : kChunk, walk.nbytes() - position);
  if (!bounce) return Cursor(walk, position, position + nbytes).fill(vectors, IOV_MAX);
  *vectors = bounce_buffer(nbytes);
  return 1;
}

}  // namespace

void send(int socket, const Walk& source, double timeout, bool more) {
  const bool bounce = should_bounce(source);
  iovec vectors[IOV_MAX];
  for (int64_t position = 0; position < source.nbytes();) {
    size_t count = next_vectors(source, position, bounce, vectors);
    if (bounce) fill_bounce(source, position, position + vectors->iov_len);
    position += pump(socket, POLLOUT, timeout, vectors, count, [&](msghdr& message) {
      return sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL | (more ? MSG_MORE : 0));
    });
  }
}

void receive(int socket, const Walk& destination, Gate& gate, double timeout) {
  const bool bounce = should_bounce(destination);
  iovec vectors[IOV_MAX];
  for (int64_t position = 0, nbytes; position < destination.nbytes(); position += nbytes) {
    size_t count = next_vectors(destination, position, bounce, vectors);
    nbytes = pump(socket, POLLIN, timeout, vectors, count, [&](msghdr& message) {
      ssize_t moved = 0;
      if (gate.pass([&] { moved = recvmsg(socket, &message, MSG_DONTWAIT); })) return moved;
      size_t wanted = 0;
      for (size_t i = 0; i < message.msg_iovlen; ++i) wanted += message.msg_iov[i].iov_len;
      iovec discarded = bounce_buffer(std::min<int64_t>(wanted, kBounceBytes));
      return recv(socket, discarded.iov_base, discarded.iov_len, MSG_DONTWAIT);
    });
    if (bounce) gate.pass([&] { drain_bounce(destination, position, position + nbytes); });
  }
}

size_t receive_soon(int socket, iovec into, double seconds) {
  using Clock = std::chrono::steady_clock;
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  // Unlike recv, poll takes no lock that the sender needs.
  for (pollfd waiting{socket, POLLIN, 0}; poll(&waiting, 1, 0) == 0;) {
    sched_yield();  // Any thread that has work for this core comes first.
    if (Clock::now() > deadline) return 0;
  }
  return std::max<ssize_t>(recv(socket, into.iov_base, into.iov_len, MSG_DONTWAIT), 0);
}

}  // namespace tensorferry
