// Lets the owner of a destination stop all writes to it without waiting for any peer.
#pragma once

#include <atomic>
#include <chrono>
#include <thread>

namespace tensorferry {

class Gate {
 public:
  // Runs `write` unless the gate is closed, and says whether it ran. `write` must be short and
  // must not wait for a peer.
  template <typename Write>
  bool pass(Write&& write) {
    // Both sides store and then load, sequentially consistent, so at least one sees the other.
    struct Inside {
      std::atomic<int>& count;
      ~Inside() { --count; }
    } inside{writers_};
    ++writers_;
    if (closed_) return false;
    write();
    return true;
  }

  // After this returns, no write will start. One that is running goes on.
  void begin_close() { closed_ = true; }

  // After `begin_close` and then this, no write is running.
  void drain() const {
    while (has_writers()) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  bool has_writers() const { return writers_; }
  bool closed() const { return closed_; }

 private:
  std::atomic<bool> closed_{false};
  std::atomic<int> writers_{0};
};

}  // namespace tensorferry
