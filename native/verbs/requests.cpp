#include "requests.h"

#include <algorithm>
#include <stdexcept>

namespace tensorferry {
namespace {

// Small enough that one long piece spreads over the NICs, and that a cancel drains quickly.
constexpr int64_t kChainBytes = 512 << 10;

bool covers(const Keyed& row, int64_t address) {
  return address >= row.address && address - row.address < row.nbytes;
}

int64_t room(const Keyed& row, int64_t address) { return row.nbytes - (address - row.address); }

void advance(Span& span, int64_t nbytes, Cursor& cursor) {
  span = span.nbytes > nbytes ? Span{span.address + nbytes, span.nbytes - nbytes} : cursor.take();
}

}  // namespace

const Keyed& Keys::find(int64_t address) {
  if (latest && covers(*latest, address)) return *latest;
  auto after = std::upper_bound(rows, rows + count, address,
                                [](int64_t at, const Keyed& row) { return at < row.address; });
  if (after == rows || !covers(after[-1], address))
    throw std::invalid_argument("the plan reaches outside registered memory");
  return *(latest = after - 1);
}

Requests::Requests(const Walk& source, const Walk& destination, Range range)
    : source_(source, range.begin, range.end),
      destination_(destination, range.begin, range.end),
      from_(source_.take()),
      to_(destination_.take()),
      position_(range.begin) {}

ibv_send_wr* Requests::next(Keys& remote, Keys& local, int scatter, uint64_t id) {
  int64_t budget = kChainBytes;
  for (int number = 0;; ++number) {
    const Keyed& there = remote.find(from_.address);
    int64_t wanted = std::min({from_.nbytes, room(there, from_.address), budget}), taken = 0;
    ibv_send_wr& read = reads_[number];
    read.wr_id = id;
    read.opcode = IBV_WR_RDMA_READ;
    read.wr.rdma.remote_addr = from_.address;
    read.wr.rdma.rkey = there.key;
    read.sg_list = pieces_[number];
    for (read.num_sge = 0; taken < wanted && read.num_sge < scatter;) {
      const Keyed& here = local.find(to_.address);
      int64_t nbytes = std::min({wanted - taken, to_.nbytes, room(here, to_.address)});
      read.sg_list[read.num_sge++] = {uint64_t(to_.address), uint32_t(nbytes), uint32_t(here.key)};
      advance(to_, nbytes, destination_);
      taken += nbytes;
    }
    advance(from_, taken, source_);
    budget -= taken;
    position_ += taken;
    bool last = done() || !budget || number + 1 == kChainReads;
    read.send_flags = last ? IBV_SEND_SIGNALED : 0;
    read.next = last ? nullptr : &read + 1;
    if (last) return reads_;
  }
}

}  // namespace tensorferry
