// The Dispatcher's copies.
#include <utility>

#include "dispatcher.h"

namespace tensorferry {
namespace {

// Copying this much from memory takes less time than waking a thread for it.
constexpr int64_t kInlineBytes = 32 << 10;
// Waiting copies of one request are made together, so that a layer-wise sender costs little more
// than a single write. For a caller who waits for a layer, only up to about this much.
constexpr int64_t kBatchBytes = 16 << 20;

}  // namespace

void Dispatcher::copy(int64_t number) {
  std::unique_lock lock(mutex_);
  auto found = senders_.find(number);
  if (found == senders_.end()) return;
  const std::shared_ptr<Sender> sender = found->second;
  for (;;) {
    sender->has_work.wait(
        lock, [&] { return sender->removed || sender->interrupted || !sender->copies.empty(); });
    if (sender->removed || std::exchange(sender->interrupted, false)) return;
    const std::vector<Copy> batch = next_batch(*sender);
    sender->copying = true;
    poll_ring(sender);
    signal();
    lock.unlock();
    bool whole;
    try {
      whole = move(*sender, batch);
    } catch (const std::exception&) {
      // The connection ends now. What it announced meanwhile must fail with it.
      lock.lock();
      sender->copying = false;
      poll_ring(sender);
      read_socket(number);
      signal();
      throw;
    }
    lock.lock();
    sender->copying = false;
    finish(*sender, batch, whole);
    poll_ring(sender);
    signal();
  }
}

void Dispatcher::interrupt(int64_t number) {
  std::lock_guard lock(mutex_);
  if (auto found = senders_.find(number); found != senders_.end()) {
    found->second->interrupted = true;
    found->second->has_work.notify_one();
  }
}

void Dispatcher::start_copies(Sender& sender) {
  if (sender.copies.empty() || sender.copying) return;
  if (sender.copies.size() == 1 && sender.copies[0].nbytes <= kInlineBytes &&
      !sender.reader->waits_for_peer()) {
    const std::vector<Copy> batch = next_batch(sender);
    try {
      return finish(sender, batch, move(sender, batch));
    } catch (const std::exception&) {
      sender.copies.push_back(batch[0]);  // Its own thread fails in the same way, and reports it.
    }
  }
  sender.has_work.notify_one();
}

std::vector<Dispatcher::Copy> Dispatcher::next_batch(Sender& sender) {
  const Handle receive = sender.copies.front().receive;
  std::vector<Copy> batch;
  int64_t nbytes = 0;
  while (!sender.copies.empty() && sender.copies.front().receive == receive &&
         nbytes < kBatchBytes) {
    batch.push_back(std::move(sender.copies.front()));
    sender.copies.pop_front();
    if (receive->wanted_by_layer) nbytes += batch.back().nbytes;
  }
  return batch;
}

bool Dispatcher::move(const Sender& sender, const std::vector<Copy>& batch) const {
  Receive& receive = *batch[0].receive;
  if (receive.gate.closed()) return false;
  Route::Plan plan;
  std::vector<int64_t> holds;
  std::vector<Part> parts;
  for (size_t n = 0; n < batch.size(); ++n) {
    const Announce& announce = batch[n].announce;
    holds.push_back(announce.hold);
    parts.insert(parts.end(), batch[n].parts.begin(), batch[n].parts.end());
    if (n + 1 == batch.size() || batch[n + 1].announce.selection != announce.selection)
      sender.route->extend(plan, std::exchange(parts, {}), *announce.selection,
                           receive.expectation.selection);
  }
  return sender.reader->read(plan.source, Walk(plan.destination, regions_), receive.gate, holds);
}

}  // namespace tensorferry
