#pragma once

#include <nanobind/nanobind.h>

namespace tensorferry {

// An object's memory. It asks for no format, which numpy cannot give for bfloat16 and the like.
struct Buffer : Py_buffer {
  explicit Buffer(nanobind::handle object) {
    if (PyObject_GetBuffer(object.ptr(), this, PyBUF_STRIDES) != 0) throw nanobind::python_error();
  }
  Buffer(const Buffer&) = delete;
  ~Buffer() { PyBuffer_Release(this); }
};

}  // namespace tensorferry
