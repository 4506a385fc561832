// Closes a Gate before each atomic operation of a `pass` in turn, as another thread could.
// Prints, for each, whether the write was refused, awaited by the close, or late.
#include <atomic>
#include <chrono>
#include <cstdio>
#include <functional>
#include <memory>
#include <thread>

static int steps_left = -1;
static std::function<void()> interrupt;

static void step() {
  if (steps_left-- == 0) interrupt();
}

namespace std {
template <typename T>
struct stepped {
  T value;
  operator T() const { return step(), value; }
  void operator=(T other) { step(), value = other; }
  void operator++() { step(), ++value; }
  void operator--() { step(), --value; }
};
}  // namespace std

#define atomic stepped
#include "gate.h"

int main() {
  for (int steps = 0;; ++steps) {
    tensorferry::Gate gate;
    bool interrupted = false, close_returned = false, late = false;
    interrupt = [&] {
      interrupted = true;
      gate.begin_close();
      close_returned = !gate.has_writers();  // Otherwise it waits for the write.
    };
    steps_left = steps;
    bool wrote = gate.pass([&] { step(), late = close_returned; });
    if (!interrupted) return 0;
    std::printf("%s\n", late ? "late" : wrote ? "awaited" : "refused");
  }
}
