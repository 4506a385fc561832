// Shared memory beside a Unix socket. While the reader polls it, bytes can pass through it in place
// of the socket, with no system call and no wake-up. The two together are one ordered stream:
//
// - The writer uses the ring only once the reader has received all that went by the socket.
// - The reader empties the ring after each `recv`, and puts those bytes before the received ones.
// - One compare-and-swap publishes bytes, and fails if the reader has stopped polling. So a reader
//   that stops, and then empties the ring, can sleep on the socket alone.
//
// Either side may find any values in the memory, and stays within it.
#pragma once

#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <system_error>

namespace tensorferry {

// One side's view. One thread at a time may use it, but any may call `has_bytes`.
class Ring {
 public:
  static constexpr size_t kBytes = 16 << 10;

  // `fd` has at least kBytes, which start as zeros, and cannot shrink. It need not stay open.
  explicit Ring(int fd) {
    void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, fd, 0);
    if (memory == MAP_FAILED) throw std::system_error(errno, std::generic_category());
    shared_ = static_cast<Shared*>(memory);
  }
  Ring(const Ring&) = delete;
  ~Ring() { munmap(shared_, kBytes); }

  // For the writer: all of `data`, or nothing if it returns false.
  bool write(std::string_view data) {
    uint64_t state = shared_->state;
    const uint64_t head = state / kByte, used = head - shared_->tail;
    if (!(state & kPolled) || shared_->received != socket_bytes_) return false;
    if (used > kCapacity || data.size() > kCapacity - used) return false;
    const size_t start = head % kCapacity, first = std::min(data.size(), kCapacity - start);
    std::memcpy(shared_->data + start, data.data(), first);
    std::memcpy(shared_->data, data.data() + first, data.size() - first);
    return shared_->state.compare_exchange_strong(state, state + data.size() * kByte);
  }

  // For the writer, whose every byte on the socket goes this way. As many as go without waiting.
  size_t send(int socket, std::string_view data) {
    const ssize_t sent = ::send(socket, data.data(), data.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0) throw std::system_error(errno, std::generic_category());
    socket_bytes_ += sent;
    return sent;
  }

  // The rest is for the reader.
  void set_polled(bool polled) { polled ? shared_->state |= kPolled : shared_->state &= ~kPolled; }
  bool has_bytes() const { return shared_->state / kByte != shared_->tail; }

  // Appends the ring's bytes to `stream`. `received` have come by the socket since the last call,
  // and follow them.
  void read(std::string& stream, size_t received) {
    const uint64_t head = shared_->state / kByte, tail = shared_->tail, nbytes = head - tail;
    if (nbytes > kCapacity) throw std::system_error(EPROTO, std::generic_category());
    const size_t start = tail % kCapacity, first = std::min<size_t>(nbytes, kCapacity - start);
    stream.append(shared_->data + start, first).append(shared_->data, nbytes - first);
    shared_->tail = head;
    shared_->received = socket_bytes_ += received;
  }

 private:
  static constexpr uint64_t kPolled = 1, kByte = 2;
  static constexpr size_t kCapacity = kBytes - 64;

  struct Shared {
    std::atomic<uint64_t> state;     // kByte for each one ever written, plus kPolled.
    std::atomic<uint64_t> tail;      // Bytes ever read.
    std::atomic<uint64_t> received;  // The reader's count of the socket's bytes.
    alignas(64) char data[kCapacity];
  };
  static_assert(sizeof(Shared) == kBytes);

  Shared* shared_;
  uint64_t socket_bytes_ = 0;  // Sent or received.
};

}  // namespace tensorferry
