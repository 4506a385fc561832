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

class Requests {
 public:
  Requests(const Walk& source, const Walk& destination);

  bool done() const { return !from_.nbytes; }
  // The next chain, which is valid until the next call.
  ibv_send_wr* next(Keys& remote, Keys& local, int scatter, uint64_t id);

 private:
  Cursor source_, destination_;
  Span from_, to_;
  ibv_send_wr reads_[kChainReads]{};
  ibv_sge pieces_[kChainReads][kMaxScatter];
};

}  // namespace tensorferry
