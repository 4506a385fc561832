// Waits on an epoll, and spins first while requests follow each other closely: waking a core that
// has gone to sleep takes longer than a client takes to make its next call. One thread uses it.
#pragma once

#include <sched.h>
#include <sys/epoll.h>

#include <algorithm>

#include "index.h"

namespace tensorferry {

class Poller {
 public:
  static constexpr int kMaxEvents = 64;

  // How many `events` it has filled. 0 after a signal, or at `deadline` on the monotonic clock.
  int wait(int epoll, int64_t deadline, bool may_spin) {
    const int64_t start = now();
    int count =
        may_spin && last_wait_was_short_ && deadline > start + kSpin ? spin(epoll, start) : 0;
    if (count <= 0) {
      int64_t milliseconds = (std::clamp<int64_t>(deadline - now(), 0, kDay) + 999'999) / 1'000'000;
      count = epoll_wait(epoll, events, kMaxEvents, deadline == INT64_MAX ? -1 : milliseconds);
    }
    last_wait_was_short_ = now() - start < 2 * kSpin;  // That allows for waking up.
    return std::max(count, 0);
  }

  static int64_t now() { return nanoseconds(CLOCK_MONOTONIC); }

  epoll_event events[kMaxEvents];

 private:
  static constexpr int64_t kSpin = 100'000, kLongestYield = 3'000, kDay = 86'400'000'000'000;
  static constexpr int kMaxPause = 256;  // In waits.

  // After a miss it pauses from spinning, for longer each time. Giving way to another thread is a
  // miss too: a core that has other work stays awake, and runs a sleeper sooner than a spinner.
  int spin(int epoll, int64_t start) {
    if (pause_) {
      --pause_;
      return 0;
    }
    for (;;) {
      if (int count = epoll_wait(epoll, events, kMaxEvents, 0)) {
        next_pause_ = next_pause_ * 15 / 16;
        return count;
      }
      const int64_t before = now();
      sched_yield();
      if (before > start + kSpin || now() > before + kLongestYield) break;
    }
    pause_ = next_pause_;
    next_pause_ = std::min(2 * next_pause_ + 1, kMaxPause);
    return 0;
  }

  bool last_wait_was_short_ = false;
  int pause_ = 0, next_pause_ = 0;
};

}  // namespace tensorferry
