// The Python module of one back end.
#include "bindings/launch.h"
#include "bindings/plan.h"
#include "bindings/program.h"
#include "bindings/saved.h"

namespace lv {

PYBIND11_MODULE(kernels, m) {
  torch.load();
  bind_kernels(m, Kernel());
  bind_saved_sizes(m);
  m.attr("likelihoods") = py::tuple(py::cast(member_names<Likelihood>()));
  m.attr("activations") = py::tuple(py::cast(member_names<Activation>()));
  m.attr("warp_border") = kWarpBorder;
  m.attr("max_warp_pixels") = kMaxWarpPixels;
  m.def("signature", signature);
  m.def("plan", [](py::str kernel, decltype(Plan::allocations) allocations,
                   decltype(Plan::constants) constants, decltype(Plan::arguments) arguments,
                   Plan::Places results) {
    return py::cpp_function([plan = Plan{kernel, allocations, constants, arguments, results}](
                                py::handle kernels, py::handle place, const py::tuple& tensors) {
      return plan.run(kernels, place, tensors);
    });
  });
  m.def("most_rows", most_rows);
  m.def("architectures", architectures);
  bind_program(m);
}

}  // namespace lv
