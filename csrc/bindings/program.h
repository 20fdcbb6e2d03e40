// The step program of csrc/program.h, for lvae_fast/ops/program.py, which keeps its tensors alive.
#pragma once

#include <limits>

#include "../program.h"
#include "bindings/checks.h"
#include "bindings/place.h"

namespace lv {

class BoundProgram {
 public:
  using Links = std::vector<std::pair<Tensor, Tensor>>;

  BoundProgram(py::handle where, Step step, const Links& inputs, const Links& outputs,
               const Tensors& state, const Tensor& shared_gradients, bool allow_tf32) {
    if (step.kernels.empty() || !std::holds_alternative<Adam>(step.kernels.back())) {
      throw py::value_error("a step must end with Adam");
    }
    const Place place = place_of(where, memory);
    for (const Kernel& kernel : step.kernels) check_arguments(kernel, place);
    for (const Tensor& tensor : state) check_device("state", tensor, place);
    if (shared_gradients) check_device("shared_gradients", shared_gradients, place);
    step.shared_gradients = shared_gradients;
    step.inputs = checked(inputs, place), step.outputs = checked(outputs, place);
    step.rows = rows, step.state = state, step.allow_tf32 = allow_tf32;
    device_ = takes_gpu_memory() ? place.device : Tensor::kCpu;
    program_ = compile(std::move(step), place);
  }

  void begin(py::handle where) { program_->begin(place_of(where, memory)); }

  void run(py::handle where, Index steps, py::handle multiply, py::handle all_reduce) {
    const Place place = place_of(where, memory);
    const auto locked = [](py::handle function) {
      return [function](auto... arguments) {
        const py::gil_scoped_acquire lock;
        function(arguments...);
      };
    };
    const py::gil_scoped_release unlocked;
    program_->run(steps, place, {locked(multiply), locked(all_reduce)});
  }

  // Each product's left, right and out, for torch.from_dlpack.
  py::list products() const {
    const auto lend = [&](Tensor matrix) { return matrix.device = device_, lv::lend(matrix); };
    py::list list;
    for (const Product& p : program_->products()) {
      list.append(py::make_tuple(lend(p.left), lend(p.right), lend(p.out)));
    }
    return list;
  }

  auto describe() const { return program_->describe(); }

  std::vector<py::object> memory;                  // what the back end has allocated
  Index rows = std::numeric_limits<Index>::max();  // of the shortest table

 private:
  std::vector<Link> checked(const Links& links, const Place& place) {
    std::vector<Link> result;
    for (const auto& [table, slot] : links) {
      check_device("a table", table, place), check_device("a slot", slot, place);
      if (table.ndim < 1 || !slot || !table.is_contiguous() || !slot.is_contiguous() ||
          table.dtype != slot.dtype || table.numel() != table.size[0] * slot.numel()) {
        throw py::value_error("a table must be contiguous, with rows of its slot's size and dtype");
      }
      rows = least(rows, table.size[0]);
      result.push_back({table, slot});
    }
    return result;
  }

  std::unique_ptr<Program> program_;
  int device_;
};

inline void bind_program(py::module_& module) {
  using Links = BoundProgram::Links;
  py::register_local_exception<Unsupported>(module, "Unsupported");
  py::class_<Step>(module, "Step", py::module_local()).def(py::init<>());
  py::class_<BoundProgram>(module, "Program", py::module_local())
      .def(py::init<py::handle, Step, const Links&, const Links&, const Tensors&, const Tensor&,
                    bool>(),
           py::arg("place"), py::arg("step"), py::arg("inputs"), py::arg("outputs"),
           py::arg("state"), py::arg("shared_gradients"), py::arg("allow_tf32"))
      .def("begin", &BoundProgram::begin)
      .def("run", &BoundProgram::run)
      .def("products", &BoundProgram::products)
      .def("describe", &BoundProgram::describe)
      .def_readonly("rows", &BoundProgram::rows);
}

}  // namespace lv
