// Reading and matching. copies.cpp and waits.cpp have the rest of the Dispatcher.
#include "dispatcher.h"

#include <sys/epoll.h>

#include <chrono>
#include <utility>

namespace tensorferry {
namespace {

constexpr int64_t kStop = -1;                   // In place of a sender's number.
constexpr size_t kMostReportedBytes = 1 << 20;  // Beyond this, a sender waits for Python.

void control(int epoll, int operation, int socket, int64_t number, bool reads = true) {
  epoll_event event{reads ? EPOLLIN : 0u, {}};
  event.data.u64 = number;
  if (epoll_ctl(epoll, operation, socket, &event))
    throw std::system_error(errno, std::generic_category());
}

}  // namespace

Dispatcher::Dispatcher(std::vector<Span> regions, std::vector<Layer> layers)
    : regions_(std::move(regions)),
      layers_(std::make_shared<std::vector<Layer>>(std::move(layers))) {}

void Dispatcher::open(Descriptors fds) {
  control(fds.sleep, EPOLL_CTL_ADD, fds.inner, kStop);
  control(fds.sleep, EPOLL_CTL_ADD, fds.senders, 0);
  std::lock_guard lock(mutex_);
  fds_ = fds;
}

void Dispatcher::run() {
  std::unique_lock lock(mutex_);
  for (const Descriptors fds = fds_;; signal()) {
    lock.unlock();
    epoll_event ready[16];
    for (int n = epoll_wait(fds.sleep, ready, 2, -1); n-- > 0;)
      if (int64_t(ready[n].data.u64) == kStop) return;
    const int count = epoll_wait(fds.senders, ready, std::size(ready), 0);
    lock.lock();
    for (int n = 0; n < count; ++n) read_socket(ready[n].data.u64);
  }
}

void Dispatcher::close() {
  std::lock_guard lock(mutex_);
  fds_ = {};
}

// Waking the dispatcher's thread would cost a sender more than the rest of a small hand-off.
void Dispatcher::count_spinners(int change) {
  const bool had_any = spinners_;
  if (bool(spinners_ += change) == had_any) return;
  control(fds_.sleep, EPOLL_CTL_MOD, fds_.senders, 0, had_any);
  for (const auto& [_, sender] : senders_) poll_ring(sender);
}

// Tells the sender whether anyone will look at its ring again, and reads what is there.
void Dispatcher::poll_ring(const std::shared_ptr<Sender>& sender) {
  if (!sender->ring) return;
  sender->ring->set_polled(sender->watched && (spinners_ || sender->copying));
  if (!sender->ended && sender->ring->has_bytes()) read(sender, -1);
}

std::vector<Event> Dispatcher::events() {
  std::lock_guard lock(mutex_);
  for (const auto& sender : std::exchange(unattended_, {})) {
    sender->reported_bytes = 0;
    watch(*sender, !sender->ended);
    start_copies(*sender);
  }
  char byte;
  if (std::exchange(signalled_, false)) recv(fds_.outer, &byte, 1, MSG_DONTWAIT);
  needs_signal_ = false;
  if (!std::exchange(has_messages_, false)) unpause();
  return std::exchange(events_, {});
}

void Dispatcher::resume() {
  std::lock_guard lock(mutex_);
  for (const auto& sender : unattended_) start_copies(*sender);
  if (!has_messages_) unpause();
  signal();
}

void Dispatcher::remind() {
  std::lock_guard lock(mutex_);
  needs_signal_ = true;
  signal();
}

void Dispatcher::add(int64_t number, int socket, std::shared_ptr<Ring> ring,
                     std::shared_ptr<const Route> route, std::shared_ptr<Reader> reader) {
  auto sender = std::make_shared<Sender>();
  sender->number = number, sender->socket = socket, sender->ring = std::move(ring);
  sender->route = std::move(route), sender->reader = std::move(reader);
  std::lock_guard lock(mutex_);
  watch(*sender, true);
  senders_[number] = sender;
}

void Dispatcher::remove(int64_t number) {
  std::lock_guard lock(mutex_);
  auto found = senders_.extract(number);
  if (!found) return;
  Sender& sender = *found.mapped();
  sender.ended = sender.removed = true;
  sender.copies.clear();
  sender.has_work.notify_one();
  watch(sender, false);
}

Dispatcher::Handle Dispatcher::expect(int64_t number, std::vector<Key> keys, Selection selection,
                                      Gate gate) {
  auto receive = std::make_shared<Receive>(number, std::move(keys), gate,
                                           Expectation(layers_, std::move(selection)));
  std::lock_guard lock(mutex_);
  for (const Key& key : receive->keys) receives_[key] = receive;
  pause(receive);
  return receive;
}

bool Dispatcher::take(const Handle& receive, int64_t number, const Announce& announce) {
  std::lock_guard lock(mutex_);
  auto found = senders_.find(number);
  if (found == senders_.end() || !found->second->route->fits(*announce.selection)) return false;
  unattended_.push_back(found->second);
  return claim(receive, *found->second, announce);
}

std::map<int64_t, int64_t> Dispatcher::taken(Receive& receive) {
  std::lock_guard lock(mutex_);
  return receive.taken;
}

void Dispatcher::watch(Sender& sender, bool wanted) {
  if (wanted == sender.watched || fds_.senders < 0) return;
  control(fds_.senders, wanted ? EPOLL_CTL_ADD : EPOLL_CTL_DEL, sender.socket, sender.number);
  sender.watched = wanted;
}

void Dispatcher::read_socket(int64_t number) {
  auto found = senders_.find(number);
  if (found != senders_.end() && found->second->watched) read(found->second, found->second->socket);
}

void Dispatcher::read(const std::shared_ptr<Sender>& shared, int socket) {
  Sender& sender = *shared;
  const size_t reported_before = sender.reported_bytes;
  int error = 0;
  try {
    error = sender.inbox.receive(socket, sender.ring.get());
    for (std::string_view frame; !(frame = sender.inbox.next()).empty();) handle(sender, frame);
    start_copies(sender);
  } catch (const std::system_error& failure) {
    error = failure.code().value();
  } catch (const std::bad_alloc&) {
    error = ENOMEM;
  }
  if (sender.reported_bytes && !reported_before) unattended_.push_back(shared);
  if (error) {
    events_.push_back({Event::kClosed, sender.number, {}, error});
    sender.ended = needs_signal_ = true;
  }
  watch(sender, !sender.ended && sender.reported_bytes <= kMostReportedBytes);
}

void Dispatcher::handle(Sender& sender, std::string_view frame) {
  auto receive = receives_.end();
  try {
    auto message = read_message(Unpacker(frame.substr(Inbox::kHeader)));
    if (auto* abort = std::get_if<Abort>(&message)) receive = receives_.find(abort->key);
    if (auto* announce = std::get_if<Announce>(&message)) {
      const bool repeats = !announce->selection;
      if (!repeats) {
        sender.selection = sender.route->fits(*announce->selection) ? announce->selection : nullptr;
        sender.unreported.clear();
      }
      if ((announce->selection = sender.selection))
        receive =
            receives_.find(announce->fetch ? Key(*announce->fetch) : sender.selection->request);
      if (receive != receives_.end() && !receive->second->paused &&
          claim(receive->second, sender, *announce)) {
        if (!repeats) sender.unreported = frame;
        return;
      }
    }
  } catch (const Malformed&) {
    sender.selection = nullptr;  // Python says what is wrong, or can read it after all.
  }
  if (receive != receives_.end()) pause(receive->second);
  if (!sender.unreported.empty())
    events_.push_back({Event::kSelection, sender.number, std::exchange(sender.unreported, {})});
  events_.push_back({Event::kMessage, sender.number, std::string(frame)});
  sender.reported_bytes += frame.size() + sizeof(Event);
  has_messages_ = needs_signal_ = true;
}

bool Dispatcher::claim(const Handle& receive, Sender& sender, const Announce& announce) {
  if (receive->withdrawn) return false;
  auto parts =
      receive->expectation.claim(sender.number, sender.route, *announce.selection, announce.layer);
  if (!parts) return false;
  int64_t nbytes = 0;
  for (const Part& part : *parts) nbytes += nbytes_of(*sender.route, part);
  const auto now = std::chrono::steady_clock::now().time_since_epoch();
  if (receive->taken.empty()) receive->started = std::chrono::duration<double>(now).count();
  ++receive->taken[sender.number];
  Copy copy{receive, announce, std::move(*parts), nbytes};
  if (nbytes) {
    sender.copies.push_back(std::move(copy));
  } else {
    finish(sender, {copy}, true);
  }
  return true;
}

void Dispatcher::pause(const Handle& receive) {
  if (!std::exchange(receive->paused, true)) paused_.push_back(receive);
}

void Dispatcher::unpause() {
  for (const Handle& receive : std::exchange(paused_, {})) receive->paused = false;
}

void Dispatcher::signal() {
  if (needs_signal_ && !signalled_ && fds_.inner >= 0)
    signalled_ = send(fds_.inner, "", 1, MSG_DONTWAIT | MSG_NOSIGNAL) == 1;
}

}  // namespace tensorferry
