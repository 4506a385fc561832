// How the Dispatcher completes a receive, and how callers wait for that.
#include <linux/futex.h>
#include <sched.h>
#include <sys/epoll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <climits>
#include <utility>

#include "dispatcher.h"

namespace tensorferry {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int64_t kMostSpinBytes = 256 << 10;  // A larger copy has better use for the core.

bool is_ready(const Receive& receive, std::optional<size_t> layer) {
  return receive.withdrawn || receive.failed || !receive.expectation.lacking(layer);
}

// One of no bytes can come at any time, even once all is in place, so it is left among the events.
struct IsCopyOf {
  const Receive& receive;
  bool operator()(const Event& event) const {
    return event.kind == Event::kCopied && event.receive == receive.number && event.holds[0].second;
  }
};

void wake_waiters(Receive& receive) {
  ++receive.changes;
  if (receive.waiters) syscall(SYS_futex, &receive.changes, FUTEX_WAKE_PRIVATE, INT_MAX);
}

}  // namespace

void Dispatcher::finish(Sender& sender, const std::vector<Copy>& batch, bool whole) {
  if (sender.removed) return;
  Receive& receive = *batch[0].receive;
  Event& event = events_.emplace_back(Event{Event::kCopied, sender.number});
  event.receive = receive.number, event.fetch = batch[0].announce.fetch, event.whole = whole;
  for (const Copy& copy : batch) {
    event.holds.emplace_back(copy.announce.hold, copy.nbytes);
    if (whole) receive.expectation.arrive(*sender.route, copy.parts);
  }
  receive.failed |= !whole;
  if (is_ready(receive, {}) || receive.wanted_by_layer) wake_waiters(receive);
  // Another thread would only compete with the waiter for the GIL.
  needs_signal_ |= receive.expectation.lacking({}) || !receive.waiters || !batch[0].nbytes;
}

std::vector<Event> Dispatcher::copies_of(const Receive& receive) {
  std::lock_guard lock(mutex_);
  std::vector<Event> copies;
  if (!receive.expectation.lacking({}))
    std::copy_if(events_.begin(), events_.end(), std::back_inserter(copies), IsCopyOf{receive});
  return copies;
}

void Dispatcher::discard(const Receive& receive) {
  std::lock_guard lock(mutex_);
  events_.erase(std::remove_if(events_.begin(), events_.end(), IsCopyOf{receive}), events_.end());
}

void Dispatcher::withdraw(Receive& receive) {
  std::lock_guard lock(mutex_);
  if (!std::exchange(receive.withdrawn, true))
    for (const Key& key : receive.keys) receives_.erase(key);
  wake_waiters(receive);
}

bool Dispatcher::has(Receive& receive, std::optional<size_t> layer) {
  std::lock_guard lock(mutex_);
  return !receive.expectation.lacking(layer);
}

bool Dispatcher::spin(Receive& receive, std::optional<size_t> layer, double seconds) {
  std::unique_lock lock(mutex_);
  receive.wanted_by_layer |= layer.has_value();
  const int epoll = fds_.senders;
  if (is_ready(receive, layer) || epoll < 0 || receive.expectation.lacking(layer) > kMostSpinBytes)
    return is_ready(receive, layer);
  const auto deadline = Clock::now() + Seconds(seconds);
  const int spins = seconds > 0;
  std::vector<std::shared_ptr<Sender>> local;
  for (const auto& [_, sender] : senders_)
    if (spins && sender->ring) local.push_back(sender);
  auto has_bytes = [](const auto& sender) { return sender->ring->has_bytes(); };
  ++receive.waiters;
  count_spinners(spins);
  for (bool goes_on = !is_ready(receive, layer); goes_on;) {
    const uint32_t seen = receive.changes;
    lock.unlock();
    epoll_event ready[16];
    int count = 0;
    while (std::none_of(local.begin(), local.end(), has_bytes) &&
           (count = epoll_wait(epoll, ready, std::size(ready), 0)) <= 0 &&
           receive.changes == seen && Clock::now() < deadline)
      sched_yield();  // Any thread that has work for this core comes first.
    while (!lock.try_lock()) sched_yield();
    for (int n = 0; n < count; ++n) read_socket(ready[n].data.u64);
    for (const auto& sender : local) poll_ring(sender);
    // The caller has the GIL, and a message for Python must not wait for the deadline.
    goes_on = !is_ready(receive, layer) && !needs_signal_ && Clock::now() < deadline;
  }
  count_spinners(-spins);
  return end_wait(receive, layer);
}

bool Dispatcher::sleep(Receive& receive, std::optional<size_t> layer, double seconds) {
  std::unique_lock lock(mutex_);
  const auto deadline = Clock::now() + Seconds(std::min(seconds, 86'400.0));
  ++receive.waiters;
  for (bool goes_on = true; goes_on && !is_ready(receive, layer); lock.lock()) {
    const uint32_t seen = receive.changes;
    lock.unlock();
    const double left = std::max(0.0, Seconds(deadline - Clock::now()).count());
    const timespec limit{time_t(left), long((left - time_t(left)) * 1e9)};
    goes_on =
        !syscall(SYS_futex, &receive.changes, FUTEX_WAIT_PRIVATE, seen, &limit) || errno == EAGAIN;
  }
  return end_wait(receive, layer);
}

bool Dispatcher::end_wait(Receive& receive, std::optional<size_t> layer) {
  --receive.waiters;
  signal();
  return is_ready(receive, layer);
}

}  // namespace tensorferry
