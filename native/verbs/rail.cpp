#include "rail.h"

#include <fcntl.h>
#include <poll.h>

#include <algorithm>
#include <cstring>
#include <optional>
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

Rail::Rail(std::shared_ptr<Device> device, int port, int gid_index, int pkey_index, bool serves)
    : device_(std::move(device)), port_(port), gid_index_(gid_index) {
  ibv_context* context = device_->context.get();
  const ibv_device_attr& limits = device_->limits;
  ibv_port_attr state;
  ibv_gid gid;
  check(ibv_query_port(context, port, &state), "ibv_query_port");
  check(ibv_query_gid(context, port, gid_index, &gid), "ibv_query_gid");
  bool grh = state.link_layer == IBV_LINK_LAYER_ETHERNET || state.flags & IBV_QPF_GRH_REQUIRED;
  scatter_ = std::clamp(limits.max_sge_rd, 1, kMaxScatter);
  int reads = std::min(serves ? limits.max_qp_rd_atom : limits.max_qp_init_rd_atom, 16);
  terminal_ = {{}, state.lid, state.active_mtu, reads, std::random_device()() & 0xffffff, {}, grh};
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
    init.pkey_index = pkey_index;
    init.qp_access_flags = serves ? IBV_ACCESS_REMOTE_READ : 0;
    check(ibv_modify_qp(pair.get(), &init,
                        IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS),
          "ibv_modify_qp to INIT");
    terminal_.queues.push_back(pair->qp_num);
    queues_.push_back({std::move(pair), {}});
  }
}

void Rail::connect(const Terminal& peer, const Path& path) {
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
  to.ah_attr.sl = path.service_level;
  to.ah_attr.is_global = path.has_grh;
  to.ah_attr.grh.traffic_class = path.traffic_class;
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

ibv_qp_attr Rail::query() const {
  if (queues_.empty()) fail(ENOTCONN, device_->name);
  ibv_qp_attr state;
  ibv_qp_init_attr kind;
  check(ibv_query_qp(queues_[0].pair.get(), &state, IBV_QP_AV | IBV_QP_PKEY_INDEX, &kind),
        "ibv_query_qp");
  return state;
}

// One read. Each chain goes to the next queue pair with room, so a faster NIC takes more of them.
class Striping {
 public:
  Striping(const std::vector<Route>& routes, const Walk& source, const Walk& destination,
           Gate& gate, int wakeup)
      : source_(source), destination_(destination), gate_(gate), wakeup_(wakeup) {
    std::copy_if(routes.begin(), routes.end(), std::back_inserter(routes_),
                 [](const Route& route) { return !route.rail->queues_.empty(); });
    if (routes_.empty()) fail(ENETDOWN, "every rail has failed");
    requests_.emplace(source, destination, Range{0, source.nbytes()});
  }

  void run() {
    for (post(); in_flight_; post()) {
      if (reap()) continue;
      bool has_failed = for_each_rail([](Rail& rail) {
        check(ibv_req_notify_cq(rail.completions_.get(), 0), "ibv_req_notify_cq");
      });
      if (!has_failed && !reap()) sleep();  // One may have come before the request for an event.
    }
  }

 private:
  bool has_requests() {
    if (requests_->done() && !lost_.empty()) {
      requests_.emplace(source_, destination_, lost_.back());
      lost_.pop_back();
    }
    return !requests_->done();
  }

  void post() {
    for (size_t full = 0; full < routes_.size() * kQueues && has_requests() && !gate_.closed();
         ++turn_) {
      size_t place = turn_ % routes_.size(), number = turn_ / routes_.size() % kQueues;
      Route& route = routes_[place];
      Rail::Queue& queue = route.rail->queues_[number];
      if (queue.chains.size() == kChains) {
        ++full;
        continue;
      }
      int64_t begin = requests_->position();
      ibv_send_wr *chain = requests_->next(route.remote, route.local, route.rail->scatter_, number),
                  *refused;
      queue.chains.push_back({begin, requests_->position()});
      ++in_flight_, full = 0;
      run_or_drop(place, [&](Rail&) {
        check(ibv_post_send(queue.pair.get(), chain, &refused), "ibv_post_send");
      });
    }
  }

  // Whether any chain has landed or been lost.
  bool reap() {
    int before = in_flight_;
    for_each_rail([&](Rail& rail) {
      ibv_wc done[kQueues * kChains];
      int count = ibv_poll_cq(rail.completions_.get(), std::size(done), done);
      if (count < 0) fail(EIO, "ibv_poll_cq");
      for (int i = 0; i < count; ++i) {
        if (done[i].status != IBV_WC_SUCCESS)
          throw std::runtime_error(ibv_wc_status_str(done[i].status));
        rail.queues_[done[i].wr_id].chains.pop_front();
        --in_flight_;
      }
    });
    return in_flight_ < before;
  }

  void sleep() {
    watched_.clear();
    for (Route& route : routes_) watched_.push_back({route.rail->channel_->fd, POLLIN, 0});
    watched_.push_back({wakeup_, POLLIN, 0});
    int ready = poll(watched_.data(), watched_.size(), kPollTimeoutMs);
    if (watched_.back().revents) fail(ECONNRESET, "reading");
    bool is_suspect = !ready || std::any_of(watched_.begin(), watched_.end(),
                                            [](pollfd each) { return each.revents & ~POLLIN; });
    for_each_rail([&](Rail& rail) {
      // A device that has been removed may never complete what it had in flight.
      if (is_suspect && !rail.device_->is_alive()) fail(ENODEV, "the device was reset");
      auto is_busy = [](const Rail::Queue& queue) { return !queue.chains.empty(); };
      const auto& queues = rail.queues_;
      if (!ready && gate_.closed() && std::any_of(queues.begin(), queues.end(), is_busy))
        fail(ETIMEDOUT, "draining a cancelled read");
      ibv_cq* queue;
      void* context;
      while (!ibv_get_cq_event(rail.channel_.get(), &queue, &context)) ibv_ack_cq_events(queue, 1);
    });
  }

  // Whether any has failed.
  template <typename Work>
  bool for_each_rail(Work&& work) {
    size_t before = routes_.size();
    for (size_t place = before; place--;) run_or_drop(place, work);
    return routes_.size() < before;
  }

  // If `work` throws, the rail has failed, and its chains are left to the others.
  template <typename Work>
  void run_or_drop(size_t place, Work&& work) {
    Rail& rail = *routes_[place].rail;
    try {
      work(rail);
    } catch (const std::runtime_error& error) {
      for (const Rail::Queue& queue : rail.queues_) {
        lost_.insert(lost_.end(), queue.chains.begin(), queue.chains.end());
        in_flight_ -= queue.chains.size();
      }
      rail.close();  // Before the read can end, so that nothing of this rail's lands afterwards.
      rail.failure_ = "a read on " + rail.device_->name + " failed (" + error.what() + ")";
      routes_.erase(routes_.begin() + place);
      if (routes_.empty()) fail(ENETDOWN, rail.failure_);
    }
  }

  const Walk &source_, &destination_;
  Gate& gate_;
  int wakeup_;
  std::vector<Route> routes_;  // Those that have not failed.
  std::optional<Requests> requests_;
  std::vector<Range> lost_;  // With a rail that failed, and not yet asked for again.
  std::vector<pollfd> watched_;
  size_t turn_ = 0;
  int in_flight_ = 0;
};

void read(const std::vector<Route>& routes, const Walk& source, const Walk& destination, Gate& gate,
          int wakeup) {
  require_same_size(source, destination);
  gate.pass([&] {
    try {
      Striping(routes, source, destination, gate, wakeup).run();
    } catch (...) {
      for (const Route& route : routes) route.rail->close();
      throw;
    }
  });
}

}  // namespace tensorferry
