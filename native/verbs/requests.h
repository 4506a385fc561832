// Turns two walks into chains of RDMA reads. No I/O.
#pragma once

#include <infiniband/verbs.h>

#include "../copy/walk.h"

namespace tensorferry {

constexpr int kChainReads = 32;  // Only the last of a chain asks for a completion.
constexpr int kMaxScatter = 8;   // Pieces of the destination for one read.

struct Keyed {
  int64_t address, nbytes, key;
};

// Registered memory, sorted by address.
struct Keys {
  const Keyed* rows;
  size_t count;
  const Keyed* latest = nullptr;

  // Throws std::invalid_argument if the address is not registered.
  const Keyed& find(int64_t address);
};

// The positions [begin, end) of the walks' streams.
struct Range {
  int64_t begin, end;
};

class Requests {
 public:
  // The walks must be of one size.
  Requests(const Walk& source, const Walk& destination, Range range);

  bool done() const { return !from_.nbytes; }
  int64_t position() const { return position_; }  // Where the next chain begins.
  // The next chain, which is valid until the next call.
  ibv_send_wr* next(Keys& remote, Keys& local, int scatter, uint64_t id);

 private:
  Cursor source_, destination_;
  Span from_, to_;
  int64_t position_;
  ibv_send_wr reads_[kChainReads]{};
  ibv_sge pieces_[kChainReads][kMaxScatter];
};

}  // namespace tensorferry
