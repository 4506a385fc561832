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

  // After this returns, no write is running and none will start.
  void close() {
    closed_ = true;
    while (writers_) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  bool closed() const { return closed_; }

 private:
  std::atomic<bool> closed_{false};
  std::atomic<int> writers_{0};
};

}  // namespace tensorferry
