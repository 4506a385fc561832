// Mappings that Python's mmap cannot make: aligned for huge pages, and holding no descriptor.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <system_error>

#include "unlocked.h"

namespace nb = nanobind;

namespace tensorferry {
namespace {

constexpr size_t kHugePage = 2 << 20;

struct Reservation {
  void* address;
  size_t nbytes;
};

[[noreturn]] void fail() { throw std::system_error(errno, std::generic_category()); }

nb::ndarray<nb::numpy, uint8_t> map(int fd, size_t nbytes, int protection, int flags) {
  size_t reserved = nbytes + kHugePage;
  void* start = mmap(nullptr, reserved, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (start == MAP_FAILED) fail();
  nb::capsule owner(new Reservation{start, reserved}, [](void* pointer) noexcept {
    auto reservation = static_cast<Reservation*>(pointer);
    munmap(reservation->address, reservation->nbytes);
    delete reservation;
  });
  char* aligned = static_cast<char*>(start) + -reinterpret_cast<uintptr_t>(start) % kHugePage;
  if (mmap(aligned, nbytes, protection, flags | MAP_FIXED, fd, 0) == MAP_FAILED) fail();
  return {aligned, {nbytes}, owner};
}

}  // namespace

void bind_mapping(nb::module_& module) {
  module.attr("HUGE_PAGE") = kHugePage;
  module.attr("MAP_NORESERVE") = MAP_NORESERVE;
  module.def("map", map);
  module.def("madvise", [](uintptr_t address, size_t nbytes, int advice) {
    unlocked([&] {
      if (madvise(reinterpret_cast<void*>(address), nbytes, advice) != 0) fail();
    });
  });
}

}  // namespace tensorferry
