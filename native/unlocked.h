#pragma once

#include <Python.h>
#include <unistd.h>

#include <exception>

namespace tensorferry {

// Runs `work` without the GIL. At interpreter exit, taking the GIL back ends a daemon thread by
// unwinding it, which would abort the process if it happened in a destructor.
template <typename Work>
void unlocked(Work&& work) {
  std::exception_ptr failure;
  PyThreadState* state = PyEval_SaveThread();
  try {
    work();
  } catch (const std::exception&) {
    failure = std::current_exception();
  }
  try {
    PyEval_RestoreThread(state);
  } catch (...) {
    for (;;) pause();  // nanobind would swallow the unwinding, which aborts too.
  }
  if (failure) std::rethrow_exception(failure);
}

}  // namespace tensorferry
