// The few msgpack types that the data path's messages have. src/tensorferry/net/wire.py has the
// rest.
#pragma once

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry {

struct Malformed : std::invalid_argument {
  Malformed() : std::invalid_argument("a message is malformed") {}
};

// Each call consumes one item, or throws Malformed. Nothing is allocated for a claimed length.
class Unpacker {
 public:
  explicit Unpacker(std::string_view data) : rest_(data) {}

  bool at_text() const { return (peek() & 0xe0) == 0xa0 || (peek() >= 0xd9 && peek() <= 0xdb); }
  bool skip_nil() { return peek() == 0xc0 && (bytes(1), true); }
  void end() const { require(rest_.empty()); }

  int64_t integer() {
    const uint8_t tag = number(1);
    if (tag < 0x80 || tag >= 0xe0) return int8_t(tag);
    require(tag >= 0xcc && tag <= 0xd3);
    const int width = 1 << tag % 4, unused = 64 - 8 * width;
    const uint64_t bits = number(width);
    if (tag >= 0xd0) return int64_t(bits << unused) >> unused;
    require(bits <= INT64_MAX);
    return bits;
  }

  bool boolean() {
    const uint8_t tag = number(1);
    return require(tag == 0xc2 || tag == 0xc3), tag == 0xc3;
  }

  double real() {
    require(number(1) == 0xcb);
    const uint64_t bits = number(8);
    double value;
    std::memcpy(&value, &bits, sizeof value);
    return value;
  }

  // The number of items, which follow.
  size_t array() {
    const uint8_t tag = number(1);
    if ((tag & 0xf0) == 0x90) return tag & 0x0f;
    require(tag == 0xdc || tag == 0xdd);
    return number(2 << (tag - 0xdc));
  }
  void array(size_t items) { require(array() == items); }

  std::string_view text() {
    require(at_text());
    const uint8_t tag = number(1);
    return bytes(tag < 0xd9 ? tag & 0x1f : number(1 << (tag - 0xd9)));
  }

  std::string_view binary() {
    const uint8_t tag = number(1);
    require(tag >= 0xc4 && tag <= 0xc6);
    return bytes(number(1 << (tag - 0xc4)));
  }

  // A binary of int64.
  std::vector<int64_t> numbers() { return numbers_in(binary()); }

  static std::vector<int64_t> numbers_in(std::string_view data) {
    require(data.size() % 8 == 0);
    std::vector<int64_t> numbers(data.size() / 8);
    data.copy(reinterpret_cast<char*>(numbers.data()), data.size());
    return numbers;
  }

 private:
  static void require(bool condition) {
    if (!condition) throw Malformed();
  }

  uint8_t peek() const { return require(!rest_.empty()), rest_[0]; }

  std::string_view bytes(size_t count) {
    require(count <= rest_.size());
    std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(count);
    return taken;
  }

  uint64_t number(size_t width) {
    uint64_t value = 0;
    for (uint8_t byte : bytes(width)) value = value << 8 | byte;
    return value;
  }

  std::string_view rest_;
};

// Builds one frame. Every item has its widest form.
class Packer {
 public:
  void integer(int64_t value) { head(0xd3, value, 8); }
  void array(size_t items) { head(0xdd, items, 4); }
  void text(std::string_view text) {
    head(0xdb, text.size(), 4);
    frame_ += text;
  }
  void numbers(const std::vector<int64_t>& numbers) {
    head(0xc6, 8 * numbers.size(), 4);
    frame_.append(reinterpret_cast<const char*>(numbers.data()), 8 * numbers.size());
  }

  const std::string& frame() {
    const uint32_t nbytes = frame_.size() - 4;
    std::memcpy(frame_.data(), &nbytes, 4);
    return frame_;
  }

 private:
  void head(uint8_t tag, uint64_t value, int width) {
    frame_ += char(tag);
    while (width--) frame_ += char(value >> 8 * width);
  }

  std::string frame_ = std::string(4, 0);
};

}  // namespace tensorferry
