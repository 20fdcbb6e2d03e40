// Reads torch's tensors through DLPack's C exchange interface (version 1), which torch publishes on
// torch.Tensor. So the module needs neither libtorch's headers nor its library, and a tensor is
// read without making a Python object.
#pragma once

#include <dlpack.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <string>

#include "tensor.h"

namespace lv {

namespace py = pybind11;

inline py::object owned(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

// Set once, when the module loads, and never freed.
struct Torch {
  py::handle tensor, parameter;
  py::handle is_neg, new_empty, requires_grad;  // of torch.Tensor
  py::handle size_keyword, both_keywords;
  DLPackDLTensorFromPyObjectNoSync describe = nullptr;  // if it gives not 0, a Python error is set

  void load() {
    const py::module_ torch = py::module_::import("torch");
    const auto keep = [](py::object value) { return value.release(); };
    tensor = keep(torch.attr("Tensor")), parameter = keep(torch.attr("nn").attr("Parameter"));
    is_neg = keep(tensor.attr("is_neg")), new_empty = keep(tensor.attr("new_empty"));
    requires_grad = keep(tensor.attr("requires_grad"));
    const py::object intern = py::module_::import("sys").attr("intern");
    size_keyword = keep(py::make_tuple(intern("size")));
    both_keywords = keep(py::make_tuple(intern("size"), intern("dtype")));
    const py::capsule capsule(tensor.attr("__dlpack_c_exchange_api__"));
    const auto* api = capsule.get_pointer<DLPackExchangeAPIHeader>();
    while (api && api->version.major != DLPACK_MAJOR_VERSION) api = api->prev_api;
    if (api)
      describe = reinterpret_cast<const DLPackExchangeAPI*>(api)->dltensor_from_py_object_no_sync;
    if (!describe) throw py::import_error("this torch does not offer version 1 of DLPack");
  }
};
inline Torch torch;

inline bool has_kernels(DLDevice device) {
  return device.device_type == kDLCPU || device.device_type == kDLCUDA;
}

// Whether a kernel may read the tensor's memory. Zero tensors have none, and empty ones none to
// read. Sparse ones, and those that vmap batches, cannot be described.
inline bool describe_plain(py::handle tensor, DLTensor& t) {
  const py::handle type = py::type::handle_of(tensor);
  if (!type.is(torch.tensor) && !type.is(torch.parameter)) return false;
  if (torch.describe(tensor.ptr(), &t)) return PyErr_Clear(), false;
  return t.data && has_kernels(t.device) && !std::count(t.shape, t.shape + t.ndim, 0) &&
         owned(PyObject_CallOneArg(torch.is_neg.ptr(), tensor.ptr())).ptr() == Py_False;
}

// The device, and each tensor's dtype, shape and need of a gradient, as bytes. It is None unless
// all are on one device and a kernel may read them. Any but the first may be None.
inline py::object signature(const py::tuple& tensors) {
  std::vector<Index> words;
  words.reserve(64);
  for (const py::handle tensor : tensors) {
    if (tensor.is_none() && !words.empty()) {
      words.push_back(-1);
      continue;
    }
    DLTensor t;
    if (!describe_plain(tensor, t)) return py::none();
    const Index device = Index(t.device.device_type) << 32 | std::uint32_t(t.device.device_id);
    if (words.empty()) words.push_back(device);
    if (device != words[0]) return py::none();
    PyObject* const getter = torch.requires_grad.ptr();
    const bool learns =
        owned(Py_TYPE(getter)->tp_descr_get(getter, tensor.ptr(), nullptr)).ptr() == Py_True;
    words.push_back(Index(t.ndim) << 40 | Index(t.dtype.lanes) << 24 | t.dtype.code << 16 |
                    t.dtype.bits << 8 | learns);
    words.insert(words.end(), t.shape, t.shape + t.ndim);
  }
  return py::bytes(reinterpret_cast<const char*>(words.data()), words.size() * sizeof(Index));
}

// Keywords, because torch parses them in half the time of a positional shape.
inline py::object new_empty(py::handle like, py::handle size, py::handle dtype) {
  PyObject* const arguments[] = {like.ptr(), size.ptr(), dtype.ptr()};
  const py::handle keywords = dtype.is_none() ? torch.size_keyword : torch.both_keywords;
  return owned(PyObject_Vectorcall(torch.new_empty.ptr(), arguments, 1, keywords.ptr()));
}

inline DType dtype_in(const DLTensor& t) {
  // In the order of DType.
  constexpr DLDataTypeCode codes[] = {kDLFloat, kDLFloat, kDLBfloat, kDLFloat, kDLBool,
                                      kDLUInt,  kDLInt,   kDLInt,    kDLInt,   kDLInt};
  for (int i = 0; i < int(std::size(codes)); ++i) {
    if (t.dtype.code == codes[i] && t.dtype.bits == 8 * item_size(DType(i))) return DType(i);
  }
  throw py::type_error("has a dtype that the kernels do not take");
}

// An error's message is the rest of a sentence that starts with the argument's name.
inline void borrow(py::handle source, Tensor& tensor) {
  if (source.is_none()) return;
  if (!PyObject_TypeCheck(source.ptr(), reinterpret_cast<PyTypeObject*>(torch.tensor.ptr()))) {
    throw py::type_error("must be a tensor, not " + std::string(py::repr(source)));
  }
  DLTensor t;
  if (torch.describe(source.ptr(), &t)) {
    throw py::type_error("cannot be read: " + std::string(py::error_already_set().what()));
  }
  if (!has_kernels(t.device)) {
    throw py::type_error("must be on the CPU or a CUDA device");
  }
  if (t.ndim > kMaxDims) throw py::type_error("must have at most 8 axes");
  tensor.device = t.device.device_type == kDLCPU ? Tensor::kCpu : t.device.device_id;
  tensor.dtype = dtype_in(t), tensor.ndim = t.ndim;
  for (int d = 0; d < t.ndim; ++d) tensor.size[d] = t.shape[d], tensor.stride[d] = t.strides[d];
  if (tensor.numel() == 0) return;
  if (!t.data) throw py::type_error("has no storage");
  tensor.data = static_cast<char*>(t.data) + t.byte_offset;
}

// A capsule for torch.from_dlpack, of floating-point memory that the caller keeps alive.
inline py::capsule lend(const Tensor& tensor) {
  struct Owner {
    DLManagedTensor managed;
    Tensor tensor;  // which holds the sizes and strides
  };
  auto* const owner = new Owner{{}, tensor};
  owner->managed.manager_ctx = owner;
  owner->managed.deleter = [](DLManagedTensor* self) {
    delete static_cast<Owner*>(self->manager_ctx);
  };
  DLTensor& t = owner->managed.dl_tensor;
  t.data = tensor.data, t.ndim = tensor.ndim;
  t.device = tensor.device == Tensor::kCpu ? DLDevice{kDLCPU, 0} : DLDevice{kDLCUDA, tensor.device};
  t.dtype = {kDLFloat, std::uint8_t(8 * item_size(tensor.dtype)), 1};
  t.shape = owner->tensor.size, t.strides = owner->tensor.stride;
  return py::capsule(&owner->managed, "dltensor");
}

}  // namespace lv
