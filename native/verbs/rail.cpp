#include "rail.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace tensorferry {
namespace {

constexpr int kQueues = 4;
constexpr int kChains = 4;  // in flight on each
constexpr int kDepth = kChains * kChainReads;
// Closing a gate waits for reads in flight, so a rail then has only this long to progress.
constexpr int kPollTimeoutMs = 1000;

[[noreturn]] void fail(int error, const std::string& what) {
  throw std::system_error(error, std::generic_category(), what);
}

}  // namespace

Rail::Rail(std::shared_ptr<Device> device, int port, int gid_index, bool serves)
    : device_(std::move(device)), port_(port), gid_index_(gid_index) {
  ibv_context* context = device_->context.get();
  const ibv_device_attr& limits = device_->limits;
  ibv_port_attr state;
  ibv_gid gid;
  check(ibv_query_port(context, port, &state), "ibv_query_port");
  check(ibv_query_gid(context, port, gid_index, &gid), "ibv_query_gid");
  routed_ = state.link_layer == IBV_LINK_LAYER_ETHERNET;
  scatter_ = std::clamp(limits.max_sge_rd, 1, kMaxScatter);
  int reads = std::min(serves ? limits.max_qp_rd_atom : limits.max_qp_init_rd_atom, 16);
  terminal_ = {{}, state.lid, state.active_mtu, reads, std::random_device()() & 0xffffff, {}};
  std::memcpy(terminal_.gid.data(), gid.raw, sizeof gid.raw);

  int depth = serves ? 1 : kDepth;
  channel_ =
      own(ibv_create_comp_channel(context), ibv_destroy_comp_channel, "ibv_create_comp_channel");
  check(fcntl(channel_->fd, F_SETFL, O_NONBLOCK), "fcntl");
  // A queue pair that fails completes every request, signalled or not.
  completions_ = own(ibv_create_cq(context, kQueues * depth, nullptr, channel_.get(), 0),
                     ibv_destroy_cq, "ibv_create_cq");
  for (int number = 0; number < kQueues; ++number) {
    ibv_qp_init_attr kind{};
    kind.send_cq = kind.recv_cq = completions_.get();
    kind.cap = {uint32_t(depth), 1, uint32_t(scatter_), 1, 0};
    kind.qp_type = IBV_QPT_RC;
    auto pair = own(ibv_create_qp(device_->domain.get(), &kind), ibv_destroy_qp, "ibv_create_qp");
    ibv_qp_attr init{};
    init.qp_state = IBV_QPS_INIT;
    init.port_num = port;
    init.qp_access_flags = serves ? IBV_ACCESS_REMOTE_READ : 0;
    check(ibv_modify_qp(pair.get(), &init,
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
          "ibv_modify_qp to INIT");
    terminal_.queues.push_back(pair->qp_num);
    queues_.push_back({std::move(pair)});
  }
}

void Rail::connect(const Terminal& peer) {
  if (peer.queues.size() != queues_.size()) fail(EPROTO, "the peer's queue pairs");
  ibv_qp_attr to{};
  to.path_mtu = ibv_mtu(std::min(terminal_.mtu, peer.mtu));
  to.rq_psn = peer.first_packet;
  to.sq_psn = terminal_.first_packet;
  to.max_rd_atomic = to.max_dest_rd_atomic = std::min(terminal_.reads, peer.reads);
  to.min_rnr_timer = 12;
  to.timeout = 17;   // 4.096 us times two to this, so a silent peer fails after about 4 s.
  to.retry_cnt = 6;  // Soft-RoCE takes 7 to mean for ever.
  to.ah_attr.port_num = port_;
  to.ah_attr.dlid = peer.lid;
  to.ah_attr.is_global = routed_;
  to.ah_attr.grh.sgid_index = gid_index_;
  to.ah_attr.grh.hop_limit = 255;
  std::memcpy(to.ah_attr.grh.dgid.raw, peer.gid.data(), peer.gid.size());
  for (size_t number = 0; number < queues_.size(); ++number) {
    ibv_qp* pair = queues_[number].pair.get();
    to.dest_qp_num = peer.queues[number];
    to.qp_state = IBV_QPS_RTR;
    check(ibv_modify_qp(pair, &to,
                        IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                            IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER),
          "ibv_modify_qp to RTR");
    to.qp_state = IBV_QPS_RTS;
    check(ibv_modify_qp(pair, &to,
                        IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                            IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC),
          "ibv_modify_qp to RTS");
  }
}

// One read. Each chain goes to the next queue pair with room, so a faster NIC takes more of them.
class Striping {
 public:
  Striping(std::vector<Route>& routes, Gate& gate, int wakeup) : routes_(routes), gate_(gate) {
    for (Route& route : routes) {
      if (route.rail->queues_.empty()) fail(ENOTCONN, route.rail->device_->name);
      watched_.push_back({route.rail->channel_->fd, POLLIN, 0});
    }
    watched_.push_back({wakeup, POLLIN, 0});
  }

  void run(Requests& requests) {
    for (post(requests); in_flight_; post(requests)) {
      if (reap()) continue;
      for (Route& route : routes_)
        check(ibv_req_notify_cq(route.rail->completions_.get(), 0), "ibv_req_notify_cq");
      if (!reap()) sleep();  // One may have come before the request for an event.
    }
  }

 private:
  void post(Requests& requests) {
    size_t turns = routes_.size() * kQueues;
    for (size_t full = 0; full < turns && !requests.done() && !gate_.closed(); ++turn_) {
      Route& route = routes_[turn_ % routes_.size()];
      size_t number = turn_ / routes_.size() % kQueues;
      Rail::Queue& queue = route.rail->queues_[number];
      if (queue.chains == kChains) {
        ++full;
        continue;
      }
      ibv_send_wr *chain = requests.next(route.remote, route.local, route.rail->scatter_, number),
                  *refused;
      check(ibv_post_send(queue.pair.get(), chain, &refused), "ibv_post_send");
      ++queue.chains, ++in_flight_, full = 0;
    }
  }

  bool reap() {
    int before = in_flight_;
    for (Route& route : routes_) {
      Rail& rail = *route.rail;
      ibv_wc done[kQueues * kChains];
      int count = ibv_poll_cq(rail.completions_.get(), std::size(done), done);
      if (count < 0) fail(EIO, "ibv_poll_cq");
      for (int i = 0; i < count; ++i) {
        if (done[i].status != IBV_WC_SUCCESS)
          fail(EIO, "a read on " + rail.device_->name + ", " + ibv_wc_status_str(done[i].status));
        --rail.queues_[done[i].wr_id].chains, --in_flight_;
      }
    }
    return in_flight_ < before;
  }

  void sleep() {
    int ready = poll(watched_.data(), watched_.size(), kPollTimeoutMs);
    if (watched_.back().revents) fail(ECONNRESET, "reading");
    if (!ready && gate_.closed()) fail(ETIMEDOUT, "draining a cancelled read");
    for (Route& route : routes_) {
      ibv_cq* queue;
      void* context;
      while (!ibv_get_cq_event(route.rail->channel_.get(), &queue, &context))
        ibv_ack_cq_events(queue, 1);
    }
  }

  std::vector<Route>& routes_;
  Gate& gate_;
  std::vector<pollfd> watched_;
  size_t turn_ = 0;
  int in_flight_ = 0;
};

void read(std::vector<Route>& routes, const Walk& source, const Walk& destination, Gate& gate,
          int wakeup) {
  if (routes.empty()) fail(ENOTCONN, "reading");
  Requests requests(source, destination);
  gate.pass([&] {
    try {
      Striping(routes, gate, wakeup).run(requests);
    } catch (...) {
      for (Route& route : routes) route.rail->close();
      throw;
    }
  });
}

}  // namespace tensorferry
