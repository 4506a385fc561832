// Numbered frames go through a ring or its socket, while the reader starts and stops polling. Each
// must arrive once and in order, and none may be left in the ring while the reader sleeps. Then
// both sides meet random counters. Prints how many frames went each way.
#include <poll.h>
#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <thread>

#include "wire/inbox.h"

using namespace tensorferry;

constexpr uint32_t kFrames = 100'000;

void require(bool condition) {
  if (!condition) std::abort();
}

std::string frame_of(uint32_t number) {
  const uint32_t header[]{4 + number * 7919 % (number % 50 ? 300 : 20'000), number};
  return std::string(reinterpret_cast<const char*>(header), 8).append(header[0] - 4, number);
}

int main() {
  const int fd = memfd_create("ring", 0);
  int ends[2];
  require(!ftruncate(fd, Ring::kBytes) && !socketpair(AF_UNIX, SOCK_STREAM, 0, ends));
  Ring writer(fd), reader(fd);
  std::atomic<uint32_t> arrived{0};
  uint32_t by_ring = 0;
  std::thread sender([&] {
    for (uint32_t number = 0; number < kFrames; ++number) {
      while (number > arrived + number / 1000 % 4) std::this_thread::yield();
      const std::string frame = frame_of(number);
      if (writer.write(frame)) {
        ++by_ring;
      } else {
        require(writer.send(ends[0], frame) == frame.size());
      }
    }
  });
  std::mt19937_64 random(0);
  Inbox inbox;
  auto read = [&](int socket) {
    require(!inbox.receive(socket, &reader));
    for (std::string_view frame; !(frame = inbox.next()).empty(); ++arrived)
      require(frame == frame_of(arrived));
  };
  while (arrived < kFrames) {
    reader.set_polled(true);
    for (int turns = random() % 8; turns--; std::this_thread::yield())
      read(random() % 2 ? ends[1] : -1);
    reader.set_polled(false);
    read(-1);
    pollfd waiting{ends[1], POLLIN, 0};
    require(arrived == kFrames || poll(&waiting, 1, 20'000) == 1);
    read(ends[1]);
  }
  sender.join();

  for (int n = 0; n < 20'000; ++n) {
    const uint64_t tail = random() >> n % 64, head = tail + random() % (3 * Ring::kBytes) - 100;
    const uint64_t counters[]{2 * head + 1, tail, 0};
    require(pwrite(fd, counters, sizeof counters, 0) > 0);
    Ring(fd).write(frame_of(n));
    try {
      std::string stream;
      reader.read(stream, 0);
      require(stream.size() < Ring::kBytes);
    } catch (const std::system_error&) {
    }
  }
  std::printf("%u %u\n", by_ring, kFrames - by_ring);
}
