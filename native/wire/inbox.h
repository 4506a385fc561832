// Cuts a socket's bytes into frames: a 4-byte little-endian length, then that many bytes.
#pragma once

#include <sys/socket.h>

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <system_error>

namespace tensorferry {

class Inbox {
 public:
  static constexpr size_t kHeader = 4, kMaxFrame = 32 << 20;

  // Never waits, and returns whether any bytes came. The end of the stream is ECONNRESET.
  bool receive(int socket) {
    if (taken_ == data_.size() && data_.capacity() > 2 * kChunk) std::string().swap(data_);
    data_.erase(0, taken_);
    taken_ = 0;
    char chunk[kChunk];
    const ssize_t nbytes = recv(socket, chunk, kChunk, MSG_DONTWAIT);
    if (nbytes < 0 && (errno == EAGAIN || errno == EINTR)) return false;
    if (nbytes <= 0) throw std::system_error(nbytes ? errno : ECONNRESET, std::generic_category());
    data_.append(chunk, nbytes);
    return true;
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
