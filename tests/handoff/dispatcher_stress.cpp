// For ThreadSanitizer: two senders, one in memory and one on sockets, each have a layer of every
// request. Two callers wait for the requests, or cancel them, while a third thread takes events.
// Prints how many arrived whole and how many were cancelled.
#include <poll.h>
#include <sys/epoll.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <thread>

#include "handoff/dispatcher.h"

using namespace tensorferry;

constexpr int64_t kRow = 4096, kRows = 256, kLayer = kRow * kRows, kHold = 7;

void require(bool condition, int line = __builtin_LINE()) {
  if (condition) return;
  std::fprintf(stderr, "The check at line %d failed.\n", line);
  std::abort();
}

Span span_of(const void* start, int64_t nbytes) { return {int64_t(start), nbytes}; }

std::array<int, 2> socket_pair() {
  std::array<int, 2> ends;
  require(!socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()));
  return ends;
}

void announce(int socket, Ring* ring, const std::string& request, int64_t rows, int64_t layer) {
  Packer packer;
  packer.array(5), packer.text("Announce"), packer.integer(kHold);
  packer.array(3), packer.text(request);
  packer.array(1), packer.array(3), packer.numbers({0}), packer.integer(0), packer.integer(rows);
  packer.numbers({}), packer.integer(layer);
  std::string frame = packer.frame() + '\xc0';  // No fetch.
  ++frame[0];
  static std::mutex senders_lock;
  std::lock_guard lock(senders_lock);
  if (ring && ring->write(frame)) return;
  require(frame.size() ==
          (ring ? ring->send(socket, frame) : send(socket, frame.data(), frame.size(), 0)));
}

int main() {
  std::vector<char> source(kLayer, 1), destination(4 * kLayer);
  std::vector<int64_t> holds(kMaxHolds, kHold);
  const std::vector<Span> exposed{span_of(source.data(), kLayer),
                                  span_of(holds.data(), 8 * kMaxHolds)};
  Dispatcher dispatcher({span_of(destination.data(), 4 * kLayer)}, {{0, kRow, 1}, {0, kRow, 1}});
  const auto signal = socket_pair();
  dispatcher.open({epoll_create1(0), epoll_create1(0), signal[0], signal[1]});
  std::vector<std::thread> threads;
  threads.emplace_back([&] { dispatcher.run(); });

  std::vector<int> streams;
  for (int n = 0; n < 2; ++n) {
    auto [ours, theirs] = socket_pair();
    streams.push_back(ours);
    threads.emplace_back([&, socket = theirs] {
      try {
        serve_reads(socket, exposed);
      } catch (const std::system_error&) {
      }
    });
  }
  const std::shared_ptr<Reader> readers[]{std::make_shared<MemoryReader>(0, exposed),
                                          std::make_shared<SocketReader>(streams, 1, 0)};
  const Form form{{kRow}, 1, {kRows, kLayer, {kRow, 1}}, {kRows, 2 * kLayer, {kRow, 1}}};
  const int ring_fd = memfd_create("ring", 0);
  require(!ftruncate(ring_fd, Ring::kBytes));
  Ring ring(ring_fd);
  int control[2];
  for (size_t n = 0; n < 2; ++n) {
    auto [ours, theirs] = socket_pair();
    control[n] = theirs;
    const Route route({{form, {{0, kRow}}}}, {{0, n, 0, n, 0, 0, 0, int64_t(n) * kLayer}},
                      {Route::Pool{kRows, 1}});
    dispatcher.add(n, ours, n ? nullptr : std::make_shared<Ring>(ring_fd),
                   std::make_shared<Route>(route), readers[n]);
    threads.emplace_back([&, n] { dispatcher.copy(n); });
  }

  std::mutex python;
  std::map<std::string, Dispatcher::Handle> receives;
  // A late announcement of a cancelled request keeps new receives paused, so theirs come here.
  auto catch_up = [&] {
    for (std::vector<Event> events; !(events = dispatcher.events()).empty();)
      for (const Event& event : events) {
        if (event.kind != Event::kMessage) continue;
        const auto body = std::string_view(event.frame).substr(Inbox::kHeader);
        const auto message = std::get<Announce>(read_message(Unpacker(body)));
        dispatcher.take(receives.at(message.selection->request), event.sender, message);
      }
  };
  std::atomic<bool> done{false};
  threads.emplace_back([&] {
    for (pollfd ready{signal[0], POLLIN, 0}; !done; poll(&ready, 1, 10)) {
      std::lock_guard lock(python);
      catch_up();
    }
  });
  std::atomic<int> arrived{0}, cancelled{0};
  auto call = [&](int64_t block) {
    for (int64_t n = block; n < 600; n += 2) {
      const std::string request = std::to_string(n);
      const int64_t rows = n % 3 ? 2 : kRows;
      char* blocks = destination.data() + 2 * kLayer * block;
      std::memset(blocks, 0, 2 * kLayer);
      Gate gate;
      std::unique_lock lock(python);
      auto receive = dispatcher.expect(n, {request}, {request, {{{block}, 0, rows}}, ""}, gate);
      receives[request] = receive;
      dispatcher.resume();
      lock.unlock();
      for (int layer : {0, 1})
        announce(control[layer], layer ? nullptr : &ring, request, rows, layer);
      if (n % 5) {
        if (n % 7 == 0)
          require(dispatcher.spin(*receive, 0, 1e-4) || dispatcher.sleep(*receive, 0, 20));
        require(dispatcher.spin(*receive, {}, 1e-4) || dispatcher.sleep(*receive, {}, 20));
        require(blocks[rows * kRow - 1] && blocks[kLayer + rows * kRow - 1]);
        arrived += !dispatcher.copies_of(*receive).empty();
        dispatcher.discard(*receive);
      } else {
        std::this_thread::sleep_for(std::chrono::microseconds(n));
        ++cancelled;
      }
      gate.begin_close();
      dispatcher.withdraw(*receive);
      gate.drain();
    }
  };
  std::thread other(call, 1);
  call(0);
  other.join();

  while (!dispatcher.events().empty()) continue;
  std::this_thread::sleep_for(std::chrono::milliseconds(100));  // For the last cancelled reads.
  for (int n : {0, 1}) dispatcher.remove(n);
  for (int socket : {signal[0], streams[0], streams[1]}) shutdown(socket, SHUT_WR);
  done = true;
  for (std::thread& thread : threads) thread.join();
  std::printf("%d %d\n", arrived.load(), cancelled.load());
}
