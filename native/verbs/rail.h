// A rail joins one port to one port of a peer, by several queue pairs: each has few reads in
// flight.
#pragma once

#include <array>
#include <deque>
#include <vector>

#include "../copy/gate.h"
#include "device.h"
#include "requests.h"

namespace tensorferry {

// What the other end needs in order to connect.
struct Terminal {
  std::array<uint8_t, 16> gid;
  int lid, mtu, reads;  // `reads` is how many a queue pair can have in flight.
  uint32_t first_packet;
  std::vector<uint32_t> queues;
  bool needs_grh;  // Whether the port takes only packets with a global route header.
};

// The headers of a rail's packets.
struct Path {
  bool has_grh;
  int traffic_class, service_level;
};

class Rail {
 public:
  // Peers can read through it only if it `serves`.
  Rail(std::shared_ptr<Device> device, int port, int gid_index, int pkey_index, bool serves);
  Rail(const Rail&) = delete;

  const Terminal& terminal() const { return terminal_; }
  void connect(const Terminal& peer, const Path& path);
  ibv_qp_attr query() const;  // The address and the partition, as the NIC reports them.
  // Why a read has closed it, or empty.
  const std::string& failure() const { return failure_; }
  // After this, the NIC touches no memory on its behalf.
  void close() { queues_.clear(); }

 private:
  friend class Striping;
  struct Queue {
    Owned<ibv_qp> pair;
    std::deque<Range> chains;  // In flight. They complete in order.
  };

  std::shared_ptr<Device> device_;
  int port_, gid_index_, scatter_;
  std::string failure_;
  Terminal terminal_;
  Owned<ibv_comp_channel> channel_;
  Owned<ibv_cq> completions_;
  std::deque<Queue> queues_;
};

struct Route {
  Rail* rail;
  Keys remote, local;
};

// Reads over all the routes, inside the gate. Once that closes, it posts no more, and returns when
// those in flight have landed. A rail that fails is closed, and the others read what it had in
// flight; ENETDOWN is thrown if none is left. If it throws, it has closed the rails. A readable
// `wakeup` ends it so.
void read(const std::vector<Route>& routes, const Walk& source, const Walk& destination, Gate& gate,
          int wakeup);

}  // namespace tensorferry
