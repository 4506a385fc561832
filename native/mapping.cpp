// Mappings that Python's mmap cannot make: aligned for huge pages, and holding no descriptor.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "buffer.h"
#include "unlocked.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace tensorferry {
namespace {

constexpr size_t kHugePage = 2 << 20;

struct Reservation {
  void* address;
  size_t nbytes;
  nb::object kept;
};

[[noreturn]] void fail() { throw std::system_error(errno, std::generic_category()); }

nb::ndarray<nb::numpy, uint8_t> map(int fd, size_t nbytes, int protection, int flags, off_t offset,
                                    nb::object keep) {
  size_t reserved = nbytes + kHugePage;
  void* start = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail();
  nb::capsule owner(new Reservation{start, reserved, keep}, [](void* pointer) noexcept {
    auto reservation = static_cast<Reservation*>(pointer);
    munmap(reservation->address, reservation->nbytes);
    delete reservation;
  });
  char* aligned = static_cast<char*>(start);
  aligned += (offset - reinterpret_cast<uintptr_t>(start)) % kHugePage;
  if (mmap(aligned, nbytes, protection, flags | MAP_FIXED, fd, offset) == MAP_FAILED) fail();
  return {aligned, {nbytes}, owner};
}

// At the limit on mappings, Linux refuses even one that replaces another. Giving up this one, which
// is shared and so merges with no other, makes room. The GIL guards it.
void* map_spare() { return mmap(nullptr, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0); }
void* spare = map_spare();

// If it fails, the view is left read-only.
void remap_privately(nb::handle view, int fd, off_t offset) {
  Buffer buffer(view);
  size_t skip = offset % getpagesize();
  char* start = static_cast<char*>(buffer.buf) - skip;
  auto remap = [&] {
    int flags = MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE;
    void* mapped = mmap(start, skip + buffer.len, PROT_READ | PROT_WRITE, flags, fd, offset - skip);
    return mapped == MAP_FAILED ? errno : 0;
  };
  if (!remap()) return;
  if (spare != MAP_FAILED) munmap(spare, 1);
  int error = remap();
  spare = map_spare();
  if (!error) return;
  mprotect(start, skip + buffer.len, PROT_READ);
  throw std::system_error(error, std::generic_category());
}

// Some bytes of a buffer that never moves. It costs a fraction of a numpy view.
struct Slice {
  Slice(nb::handle memory, int64_t offset, int64_t nbytes, nb::handle keep = {})
      : memory(nb::borrow(memory)), kept(nb::borrow(keep)), nbytes(nbytes) {
    Buffer whole(memory);
    if (!PyBuffer_IsContiguous(&whole, 'C') || offset < 0 || nbytes < 0 ||
        nbytes > whole.len - offset)
      throw nb::value_error("its bytes lie outside the buffer");
    data = static_cast<char*>(whole.buf) + offset;
    readonly = whole.readonly;
  }

  nb::object memory, kept;
  char* data;
  int64_t nbytes;
  bool readonly;
};

int export_slice(PyObject* self, Py_buffer* view, int flags) {
  const Slice& slice = *nb::inst_ptr<Slice>(self);
  return PyBuffer_FillInfo(view, self, slice.data, slice.nbytes, slice.readonly, flags);
}

PyType_Slot slice_slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(export_slice)},
                             {0, nullptr}};

}  // namespace

void bind_mapping(nb::module_& module) {
  module.attr("HUGE_PAGE") = kHugePage;
  module.attr("MAP_NORESERVE") = MAP_NORESERVE;
  module.def("map", map, "fd"_a, "nbytes"_a, "protection"_a, "flags"_a, "offset"_a = 0,
             "keep"_a = nb::none());
  nb::class_<Slice>(module, "Slice", nb::type_slots(slice_slots))
      .def(nb::init<nb::handle, int64_t, int64_t, nb::handle>())
      .def(nb::init<nb::handle, int64_t, int64_t>());
  module.def("remap_privately", remap_privately);
  module.def("madvise", [](uintptr_t address, size_t nbytes, int advice) {
    unlocked([&] {
      if (madvise(reinterpret_cast<void*>(address), nbytes, advice) != 0) fail();
    });
  });
}

}  // namespace tensorferry
