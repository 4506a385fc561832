// The usual forms of Put and Delete, and their replies, as in store/protocol.py and net/wire.py.
// It accepts only what msgspec would decode to the same request, and leaves the rest to msgspec.
#pragma once

#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tensorferry {

// The views are of the frame that it was parsed from.
struct Change {
  bool is_delete;
  std::string_view id;  // Still encoded.
  std::vector<std::string_view> keys, values;
  double ttl;  // Of a Put. Negative for none.
  bool cache;
  std::optional<uint64_t> version;  // Of a Delete.
};

class ChangeParser {
 public:
  // Takes a whole frame off the front of `data`, or else returns false and leaves it.
  static bool take(std::string_view& data, Change& change) {
    if (data.size() < 4) return false;
    size_t size = 0;
    for (int i = 3; i >= 0; --i) size = size << 8 | uint8_t(data[i]);
    if (size > data.size() - 4 || !ChangeParser(data.substr(4, size)).parse(change)) return false;
    data.remove_prefix(4 + size);
    return true;
  }

 private:
  static constexpr std::string_view kNone = "\xc0";
  static constexpr size_t kMaxKeyBytes = 4096;
  static constexpr double kMaxTtl = 1e9;  // So that an expiry fits in 63 bits.

  explicit ChangeParser(std::string_view body) : rest_(body) {}

  bool parse(Change& change) {
    change.is_delete = skip(
        "\x94\xa6"
        "Delete");
    if (!change.is_delete && !skip("\x96\xa3Put")) return false;
    const char* start = rest_.data();
    integer();
    change.id = {start, size_t(rest_.data() - start)};
    change.keys.clear();
    change.values.clear();
    for (size_t left = array(); left && sound_; --left) change.keys.push_back(key());
    if (change.is_delete) {
      change.version = skip(kNone) ? std::nullopt : std::optional(integer());
    } else {
      for (size_t left = array(); left && sound_; --left) change.values.push_back(value());
      change.ttl = skip(kNone) ? -1 : ttl();
      change.cache = skip("\xc3");
      require((change.cache || skip("\xc2")) && change.keys.size() == change.values.size());
    }
    return sound_ && rest_.empty() && !change.keys.empty();
  }

  uint64_t integer() {
    uint8_t tag = number(1);
    if (tag < 0x80) return tag;
    require(tag >> 2 == 0xcc >> 2);
    return number(1 << (tag & 3));
  }

  size_t array() {
    uint8_t tag = number(1);
    require(tag >> 4 == 9 || tag == 0xdc);
    return tag == 0xdc ? number(2) : tag & 15;
  }

  std::string_view key() {
    uint8_t tag = number(1);
    require(tag >> 5 == 5 || tag == 0xd9 || tag == 0xda);
    std::string_view text = bytes(tag >> 5 == 5 ? tag & 31 : number(tag == 0xd9 ? 1 : 2));
    require(text.size() <= kMaxKeyBytes);
    for (uint8_t letter : text) require(letter < 0x80);
    return text;
  }

  std::string_view value() {
    uint8_t tag = number(1);
    require(tag == 0xc4 || tag == 0xc5);
    std::string_view data = bytes(number(tag == 0xc4 ? 1 : 2));
    require(!data.empty());
    return data;
  }

  double ttl() {
    uint8_t tag = number(1);
    uint64_t bits = number(8);
    double seconds;
    std::memcpy(&seconds, &bits, sizeof seconds);
    require(tag == 0xcb && seconds >= 0 && seconds <= kMaxTtl);
    return seconds;
  }

  uint64_t number(size_t nbytes) {
    uint64_t result = 0;
    for (uint8_t byte : bytes(nbytes)) result = result << 8 | byte;
    return result;
  }

  // Only these two read the body.
  bool skip(std::string_view wanted) {
    if (rest_.substr(0, wanted.size()) != wanted) return false;
    rest_.remove_prefix(wanted.size());
    return true;
  }

  std::string_view bytes(size_t nbytes) {
    require(nbytes <= rest_.size());
    std::string_view taken = rest_.substr(0, nbytes);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void require(bool condition) { sound_ &= condition; }

  std::string_view rest_;
  bool sound_ = true;
};

// A whole frame. `deleted` is at most the number of keys, which has 16 bits.
inline std::string reply_to(const Change& change, uint16_t deleted) {
  std::string frame(4, '\0');
  frame.append(change.is_delete ? "\x93" : "\x92").append("\xa5Reply").append(change.id);
  if (change.is_delete) frame.append({'\x91', '\xcd', char(deleted >> 8), char(deleted)});
  frame[0] = frame.size() - 4;
  return frame;
}

}  // namespace tensorferry
