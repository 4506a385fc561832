// Both ends of `tcp`. `Read` in src/tensorferry/transfer/transports/tcp.py is its one message.
#include <poll.h>
#include <sys/socket.h>

#include <algorithm>
#include <exception>
#include <thread>

#include "../wire/inbox.h"
#include "../wire/msgpack.h"
#include "move.h"
#include "reader.h"

namespace tensorferry {
namespace {

constexpr int64_t kLeastStripe = 512 << 10;  // A smaller one does not pay for its thread.

void pack(Packer& packer, const std::vector<Group>& groups) {
  packer.array(groups.size());
  for (const auto& [regions, pieces] : groups) {
    packer.array(5);
    for (const auto* numbers : {&regions, &pieces.bases, &pieces.rows}) packer.numbers(*numbers);
    packer.array(pieces.loops.size());
    for (auto [count, stride] : pieces.loops) {
      packer.array(2);
      packer.integer(count);
      packer.integer(stride);
    }
    packer.integer(pieces.run);
  }
}

Walk unpack_walk(Unpacker& message, const std::vector<Span>& regions) {
  Walk walk;
  for (size_t groups = message.array(); groups--;) {
    message.array(5);
    const std::vector<int64_t> region_ids = message.numbers();
    Pieces pieces{message.numbers(), message.numbers(), {}, 0};
    for (size_t loops = message.array(); loops--;) {
      message.array(2);
      pieces.loops.push_back({message.integer(), message.integer()});
    }
    pieces.run = message.integer();
    walk.add(std::move(pieces), region_ids, regions);
  }
  return walk;
}

void answer(int socket, Unpacker message, const std::vector<Span>& regions) {
  message.array(5);
  if (message.text() != "Read") throw Malformed();
  const Walk whole = unpack_walk(message, regions), trailer = unpack_walk(message, regions);
  const int64_t begin = message.integer();
  const int64_t nbytes = message.skip_nil() ? whole.nbytes() : message.integer();
  message.end();
  send(socket, whole.part(begin, nbytes), 0, trailer.nbytes() > 0);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  send(socket, trailer, 0);
}

}  // namespace

std::vector<Span> stripes(int64_t nbytes, int64_t streams) {
  const int64_t count = std::clamp<int64_t>(nbytes / kLeastStripe, 1, streams);
  const int64_t each = nbytes / count / 4096 * 4096;
  std::vector<Span> parts;
  for (int64_t n = 0; n < count; ++n)
    parts.push_back({n * each, n + 1 < count ? each : nbytes - n * each});
  return parts;
}

bool SocketReader::read(const std::vector<Group>& source, const Walk& destination, Gate& gate,
                        const std::vector<int64_t>& holds) {
  const std::vector<Span> parts = stripes(destination.nbytes(), sockets_.size());
  std::atomic<size_t> next{0};
  std::atomic<bool> whole{true}, failed{false};
  std::exception_ptr failure;
  auto work = [&] {
    try {
      for (size_t n; (n = next++) < parts.size();)
        if (!read_stripe(sockets_[n], source, parts[n], destination, gate, holds)) whole = false;
    } catch (const std::exception&) {
      if (!failed.exchange(true)) failure = std::current_exception();
      for (int socket : sockets_) shutdown(socket, SHUT_RDWR);  // The others must not wait on.
    }
  };
  std::vector<std::thread> threads;
  try {
    while (threads.size() + 1 < parts.size()) threads.emplace_back(work);
  } catch (const std::exception&) {
    // With no room for a thread, the others take its stripe.
  }
  work();
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
  return whole && !gate.closed();
}

// Each stripe ends with the holds as they were after its own bytes.
bool SocketReader::read_stripe(int socket, const std::vector<Group>& source, Span stripe,
                               const Walk& destination, Gate& gate,
                               const std::vector<int64_t>& holds) const {
  Packer request;
  request.array(5);
  request.text("Read");
  pack(request, source);
  pack(request, {words_of(holds, hold_region_)});
  request.integer(stripe.address);
  request.integer(stripe.nbytes);
  const std::string& frame = request.frame();
  send(socket, Walk(frame.data(), frame.size()), timeout_);
  receive(socket, destination.part(stripe.address, stripe.nbytes), gate, timeout_);
  std::vector<int64_t> seen(holds.size());
  receive(socket, Walk(seen.data(), 8 * seen.size()), gate, timeout_);
  return seen == holds;
}

void serve_reads(int socket, const std::vector<Span>& regions) {
  for (Inbox inbox;;) {
    pollfd waiting{socket, POLLIN, 0};
    poll(&waiting, 1, -1);
    if (int error = inbox.receive(socket)) throw std::system_error(error, std::generic_category());
    for (std::string_view frame; !(frame = inbox.next()).empty();)
      answer(socket, Unpacker(frame.substr(Inbox::kHeader)), regions);
  }
}

}  // namespace tensorferry
