// The link to torch, made at import. Nothing here needs libtorch at build time.
#pragma once

#include <pybind11/pybind11.h>

namespace torchnn {

// `make_template(dtype, *shape)` gives a tensor for `torch.empty_like` to copy the shape of.
// `find(name)` gives the address of one of torch's symbols, or 0.
void connect(pybind11::module_ torch, pybind11::object make_template, pybind11::object find);

// Takes over the result of a call to Python's C API, and throws if the call failed.
inline pybind11::object own(PyObject* result) {
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

}  // namespace torchnn
