// The sizes of csrc/saved.h for Python, on numbers that torch.compile may have made symbolic.
#pragma once

#include <optional>

#include "../saved.h"
#include "bindings/casters.h"

namespace lv {

// An int or a torch.SymInt. Nothing here looks at its value, which would fix it in a traced graph.
struct PythonSize {
  py::object value;

  PythonSize(Index n = 0) : value(py::int_(n)) {}
  explicit PythonSize(py::object n) : value(std::move(n)) {}

  PythonSize operator+(const PythonSize& other) const { return PythonSize(value + other.value); }
  PythonSize operator*(const PythonSize& other) const { return PythonSize(value * other.value); }
  friend PythonSize ceil_div(const PythonSize& a, Index b) {
    return PythonSize(owned(PyNumber_FloorDivide((a + (b - 1)).value.ptr(), py::int_(b).ptr())));
  }
  friend PythonSize least(const PythonSize& a, const PythonSize& b) {
    return PythonSize(py::module_::import("torch").attr("sym_min")(a.value, b.value));
  }
};

}  // namespace lv

template <>
struct pybind11::detail::type_caster<lv::PythonSize> {
  PYBIND11_TYPE_CASTER(lv::PythonSize, const_name("int"));
  bool load(handle source, bool) { return value.value = reinterpret_borrow<object>(source), true; }
  static handle cast(const lv::PythonSize& size, return_value_policy, handle) {
    return size.value.inc_ref();
  }
};

namespace lv {

inline void bind_saved_sizes(py::module_& module) {
  using Size = PythonSize;
  module.def(
      "mlp_saved",
      [](Size rows, Size groups, const std::vector<Size>& widths,
         const std::vector<Activation>& activations) -> std::optional<Size> {
        // Only a last layer can save nothing, so the first says whether any does.
        if (activations.empty() || saved_arrays(activations, 0) == 0) return std::nullopt;
        return mlp_saved(rows, groups, widths, activations);
      },
      py::arg("rows"), py::arg("groups"), py::arg("widths"), py::arg("activations"));
  module.def(
      "mlp_saved_on_gpu",
      [](Size rows, Size groups, const std::vector<Size>& widths,
         const std::vector<Activation>& activations) {
        return SavedLayers<Size>(rows, groups, widths, activations).end;
      },
      py::arg("rows"), py::arg("groups"), py::arg("widths"), py::arg("activations"));
  module.def("reparameterize_kl_saved", reparameterize_kl_saved<Size>, py::arg("z"));
  module.def("guidance_loss_saved", guidance_loss_saved<Size>, py::arg("z"), py::arg("parameters"));
}

}  // namespace lv
