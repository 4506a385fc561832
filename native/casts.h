// Python's forms of regions, plans and tables, as src/tensorferry/_native.pyi gives them.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <memory>

#include "copy/form.h"
#include "copy/reader.h"

namespace tensorferry {

namespace nb = nanobind;

using Numbers = nb::ndarray<const int64_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using RegionTable = nb::ndarray<const int64_t, nb::shape<-1, 2>, nb::c_contig, nb::device::cpu>;
using PyPieces = std::tuple<Numbers, Numbers, Numbers, std::vector<Loop>, int64_t>;

// Python holds a shared pointer, so that a native thread can drop its own without the GIL.
struct SharedReader {
  std::shared_ptr<Reader> reader;
};

inline std::vector<int64_t> to_vector(const Numbers& numbers) {
  return {numbers.data(), numbers.data() + numbers.size()};
}

inline std::vector<Span> to_regions(const RegionTable& table) {
  auto first = reinterpret_cast<const Span*>(table.data());
  return {first, first + table.shape(0)};
}

inline std::vector<Group> to_groups(const std::vector<PyPieces>& all) {
  std::vector<Group> groups;
  for (const auto& [regions, offsets, rows, loops, run] : all)
    groups.push_back({to_vector(regions), {to_vector(offsets), to_vector(rows), loops, run}});
  return groups;
}

// `Form` of src/tensorferry/transfer/planner.py.
inline Form to_form(nb::tuple form) {
  auto strides = [](nb::handle axes, nb::tuple paging) {
    return Strides{nb::cast<int64_t>(paging[0]), nb::cast<int64_t>(paging[1]),
                   nb::cast<std::vector<int64_t>>(axes)};
  };
  std::vector<int64_t> lengths;
  const nb::tuple box = form[0];
  for (size_t axis = 1; axis < box.size(); ++axis)
    lengths.push_back(nb::len(nb::handle(box[axis])));
  return {lengths, nb::cast<int64_t>(form[1]), strides(form[2], form[4]),
          strides(form[3], form[5])};
}

}  // namespace tensorferry
