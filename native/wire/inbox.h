// Cuts a socket's bytes into frames: a 4-byte little-endian length, then that many bytes.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <system_error>

#include "ring.h"

namespace tensorferry {

class Inbox {
 public:
  static constexpr size_t kHeader = 4, kMaxFrame = 32 << 20;

  // Never waits. It reads the ring, if there is one, and the socket, unless that is -1. Returns 0,
  // or why the stream ends after these bytes: ECONNRESET if the peer has closed it.
  int receive(int socket, Ring* ring = nullptr) {
    if (taken_ == data_.size() && data_.capacity() > 2 * kChunk) std::string().swap(data_);
    data_.erase(0, taken_);
    taken_ = 0;
    char chunk[kChunk];
    ssize_t nbytes = 0;
    int error = 0;
    if (socket >= 0 && (nbytes = recv(socket, chunk, kChunk, MSG_DONTWAIT)) <= 0) {
      error = !nbytes ? ECONNRESET : errno == EAGAIN || errno == EINTR ? 0 : errno;
      nbytes = 0;
    }
    if (ring) ring->read(data_, nbytes);
    data_.append(chunk, nbytes);
    return error;
  }

  // The next frame, as `first_frame` gives it. It is valid until `receive`.
  std::string_view next() {
    const std::string_view frame = first_frame(std::string_view(data_).substr(taken_));
    taken_ += frame.size();
    return frame;
  }

  // With its header, or empty unless it is whole. A frame that is too long is cut to its header, so
  // no message can be read from it.
  static std::string_view first_frame(std::string_view data) {
    if (data.size() < kHeader) return {};
    uint32_t length;
    std::memcpy(&length, data.data(), kHeader);
    const size_t nbytes = kHeader + (length > kMaxFrame ? 0 : length);
    return data.substr(0, data.size() < nbytes ? 0 : nbytes);
  }

 private:
  static constexpr size_t kChunk = 64 << 10;
  std::string data_;
  size_t taken_ = 0;
};

}  // namespace tensorferry
