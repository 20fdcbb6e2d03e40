// Where a call runs, as Python gives it: a thread count, or (device, stream, allocate, allow_tf32).
#pragma once

#include "bindings/casters.h"

namespace lv {

// The tensors that `place.allocate` takes from torch are added to `held`.
inline Place place_of(py::handle where, std::vector<py::object>& held) {
  Place place;
  if (PyLong_Check(where.ptr())) {
    place.threads = where.cast<int>();
    if (place.threads < 1) throw py::value_error("a kernel needs at least one thread");
    return place;
  }
  const auto [device, stream, allocate, allow_tf32] =
      where.cast<std::tuple<int, std::uintptr_t, py::handle, bool>>();
  place.device = device, place.allow_tf32 = allow_tf32;
  place.stream = reinterpret_cast<void*>(stream);
  place.allocate = [&held, allocate = allocate](Index bytes) {
    return held.emplace_back(allocate(bytes)).cast<Tensor>().data;
  };
  return place;
}

}  // namespace lv
