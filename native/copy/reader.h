// The transports that need no Python: each copies from a source's regions into host memory.
#pragma once

#include <sys/types.h>

#include "gate.h"
#include "walk.h"

namespace tensorferry {

constexpr int64_t kMaxHolds = 1 << 16;  // As in src/tensorferry/transfer/holds.py.

class Reader {
 public:
  virtual ~Reader() = default;

  // Copies, and then looks at the holds in the source's last region. The bytes are whole and right
  // only if it returns true. Throws std::invalid_argument for pieces outside the source's regions,
  // and std::system_error if the source has gone.
  virtual bool read(const std::vector<Group>& source, const Walk& destination, Gate& gate,
                    const std::vector<int64_t>& holds) = 0;
  virtual bool waits_for_peer() const = 0;

 protected:
  static Group words_of(const std::vector<int64_t>& holds, int64_t region);
};

// For regions that are mapped here, if `pid` is 0, or else that lie in that process.
class MemoryReader : public Reader {
 public:
  MemoryReader(pid_t pid, std::vector<Span> regions) : pid_(pid), regions_(std::move(regions)) {}
  bool read(const std::vector<Group>& source, const Walk& destination, Gate& gate,
            const std::vector<int64_t>& holds) override;
  bool waits_for_peer() const override { return false; }

 private:
  const pid_t pid_;
  const std::vector<Span> regions_;
};

// Shares a large read out over its sockets, with a thread for each. One call at a time.
class SocketReader : public Reader {
 public:
  SocketReader(std::vector<int> sockets, int64_t hold_region, double timeout)
      : sockets_(std::move(sockets)), hold_region_(hold_region), timeout_(timeout) {}
  bool read(const std::vector<Group>& source, const Walk& destination, Gate& gate,
            const std::vector<int64_t>& holds) override;
  bool waits_for_peer() const override { return true; }

 private:
  bool read_stripe(int socket, const std::vector<Group>& source, Span stripe,
                   const Walk& destination, Gate& gate, const std::vector<int64_t>& holds) const;

  const std::vector<int> sockets_;
  const int64_t hold_region_;
  const double timeout_;
};

// The parts of `nbytes` that up to `streams` sockets carry, each as its start and its size.
std::vector<Span> stripes(int64_t nbytes, int64_t streams);

// Answers the reads on one socket. It ends only by throwing, once the socket closes or a request is
// wrong.
[[noreturn]] void serve_reads(int socket, const std::vector<Span>& regions);

}  // namespace tensorferry
