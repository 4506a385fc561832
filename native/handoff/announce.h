// Reads the two messages of src/tensorferry/handoff/messages.py that decide what is copied.
#pragma once

#include <memory>
#include <variant>

#include "../wire/inbox.h"
#include "../wire/msgpack.h"
#include "route.h"

namespace tensorferry {

using Key = std::variant<int64_t, std::string>;  // The number of a Fetch, or a request id.

struct Announce {
  int64_t hold;
  std::shared_ptr<const Selection> selection;  // Null repeats the last one.
  std::optional<size_t> layer;
  std::optional<int64_t> fetch;
};

struct Abort {
  Key key;
};

// Whether `data` is one whole frame, with an Announce as msgspec writes it.
inline bool is_one_announce(std::string_view data) {
  constexpr std::string_view kStart =
      "\x95\xa8"
      "Announce";
  return !data.empty() && Inbox::first_frame(data).size() == data.size() &&
         data.substr(Inbox::kHeader, kStart.size()) == kStart;
}

// Nothing for a message of another kind. Throws Malformed.
inline std::variant<std::monostate, Announce, Abort> read_message(Unpacker message) {
  const size_t items = message.array();
  const std::string_view kind = message.text();
  if (kind == "Abort")
    return Abort{message.at_text() ? Key(std::string(message.text())) : Key(message.integer())};
  if (kind != "Announce") return {};
  if (items != 5) throw Malformed();
  Announce announce{message.integer(), {}, {}, {}};
  if (!message.skip_nil()) {
    auto selection = std::make_shared<Selection>();
    message.array(3);
    selection->request = message.text();
    for (size_t spans = message.array(); spans--;) {
      message.array(3);
      selection->spans.push_back({message.numbers(), message.integer(), message.integer()});
    }
    selection->digest = message.binary();
    announce.selection = std::move(selection);
  }
  if (!message.skip_nil()) announce.layer = message.integer();
  if (!message.skip_nil()) announce.fetch = message.integer();
  message.end();
  return announce;
}

}  // namespace tensorferry
