// The usual forms of Put and Delete, and their replies, as in store/protocol.py and net/wire.py.
// It accepts only what msgspec would decode to the same request, and leaves the rest to msgspec.
#pragma once

#include <algorithm>
#include <optional>

#include "../wire/inbox.h"
#include "../wire/msgpack.h"

namespace tensorferry {

// The views are of the frame that it was parsed from.
struct Change {
  bool is_delete;
  int64_t id;
  std::vector<std::string_view> keys, values;
  double ttl;  // Of a Put. Negative for none.
  bool cache;
  std::optional<uint64_t> version;  // Of a Delete.
};

// Throws Malformed, or returns false, for anything but a usual Put or Delete.
inline bool read_change(Unpacker message, Change& change) {
  constexpr size_t kMaxKeyBytes = 4096;
  constexpr std::string_view kWeights = ".weights/";  // Python keeps a list of these keys.
  constexpr double kMaxTtl = 1e9;  // So that an expiry fits in 63 bits.
  const size_t items = message.array();
  const std::string_view kind = message.text();
  change.is_delete = kind == "Delete";
  if (change.is_delete ? items != 4 : kind != "Put" || items != 7) return false;
  change.id = message.integer();
  change.keys.clear();
  change.values.clear();
  for (size_t left = message.array(); left--;) {
    const std::string_view key = change.keys.emplace_back(message.text());
    auto is_ascii = [](uint8_t letter) { return letter < 0x80; };
    if (key.size() > kMaxKeyBytes || !std::all_of(key.begin(), key.end(), is_ascii)) return false;
    if (key.substr(0, kWeights.size()) == kWeights) return false;
  }
  if (change.is_delete) {
    change.version.reset();
    if (!message.skip_nil() && int64_t(change.version.emplace(message.integer())) < 0) return false;
  } else {
    message.array(change.keys.size());
    while (change.values.size() < change.keys.size())
      if (change.values.emplace_back(message.binary()).empty()) return false;
    const bool expires = !message.skip_nil();
    change.ttl = expires ? message.real() : -1;
    if (expires && !(change.ttl >= 0 && change.ttl <= kMaxTtl)) return false;
    change.cache = message.boolean();
    if (message.integer() != 1) return false;  // Copies.
  }
  message.end();
  return change.id >= 0 && !change.keys.empty();
}

// Takes a whole frame off the front of `data`, or else returns false and leaves it.
inline bool take_change(std::string_view& data, Change& change) {
  const std::string_view frame = Inbox::first_frame(data);
  try {
    if (frame.empty() || !read_change(Unpacker(frame.substr(Inbox::kHeader)), change)) return false;
  } catch (const Malformed&) {
    return false;
  }
  data.remove_prefix(frame.size());
  return true;
}

// A whole frame.
inline std::string reply_to(const Change& change, int64_t deleted) {
  Packer reply;
  reply.array(change.is_delete ? 3 : 2);
  reply.text("Reply");
  reply.integer(change.id);
  if (change.is_delete) {
    reply.array(1);
    reply.integer(deleted);
  }
  return reply.frame();
}

}  // namespace tensorferry
