// Lets the owner of a destination stop all writes to it without waiting for any peer.
#pragma once

#include <atomic>
#include <chrono>
#include <limits>
#include <memory>
#include <thread>

namespace tensorferry {

// A copy is the same gate.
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
    } inside{state_->writers};
    ++state_->writers;
    if (closed()) return false;
    write();
    return true;
  }

  // After this returns, no write will start. One that is running goes on.
  void begin_close() { state_->closed = true; }

  // It closes by itself once the monotonic clock shows these seconds, so no thread has to be
  // running at that moment.
  void close_at(double deadline) { state_->deadline = deadline; }

  // After `begin_close` and then this, no write is running.
  void drain() const {
    while (has_writers()) std::this_thread::sleep_for(std::chrono::microseconds(20));
  }

  bool has_writers() const { return state_->writers; }
  bool closed() const {
    if (state_->closed) return true;
    const double deadline = state_->deadline;
    return deadline != kNever && now() >= deadline;
  }

 private:
  static constexpr double kNever = std::numeric_limits<double>::infinity();
  static double now() {
    using namespace std::chrono;
    return duration<double>(steady_clock::now().time_since_epoch()).count();
  }

  struct State {
    std::atomic<bool> closed{false};
    std::atomic<int> writers{0};
    std::atomic<double> deadline{kNever};
  };
  std::shared_ptr<State> state_ = std::make_shared<State>();
};

}  // namespace tensorferry
