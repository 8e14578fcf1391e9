// The Python module torchnn._C; torchnn/_C.pyi describes it.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "calls.h"
#include "fits.h"

namespace py = pybind11;
using namespace torchnn;

template <>
struct py::detail::type_caster<Tensor> {
  PYBIND11_TYPE_CASTER(Tensor, const_name("torch.Tensor"));

  bool load(handle source, bool) {
    const OptionalTensor tensor = Tensor::of(source.ptr());
    if (tensor) value = *tensor;
    return tensor.has_value();
  }
};

template <>
struct py::detail::type_caster<Output> {
  PYBIND11_TYPE_CASTER(Output, const_name("torch.Tensor | None"));

  static handle cast(const Output& output, return_value_policy, handle) {
    return output.object().inc_ref();
  }
};

namespace {

void connect(py::module_ torch_module, py::object model_tensor, std::uintptr_t parallel_for) {
  const py::object tensor_type = torch_module.attr("Tensor");
  const py::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* exchange = capsule.get_pointer<dlpack::Exchange>();
  require(exchange->major == 1 && exchange->describe, "torch speaks an unknown version of DLPack");
  const auto keep = [](py::object object) { return object.release().ptr(); };
  torch = {exchange,
           keep(tensor_type),
           keep(torch_module.attr("nn").attr("Parameter")),
           keep(tensor_type.attr("is_neg")),
           keep(torch_module.attr("empty_like")),
           keep(model_tensor)};
  torch_parallel_for = reinterpret_cast<ParallelFor>(parallel_for);
}

// These are asked several times an op, so they go without pybind11's handling of arguments.
template <bool (*kQuestion)(PyObject* const*, Py_ssize_t)>
PyMethodDef question(const char* name) {
  const auto answer = +[](PyObject*, PyObject* const* arguments, Py_ssize_t count) {
    return PyBool_FromLong(kQuestion(arguments, count));
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(answer)), METH_FASTCALL, ""};
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  static PyMethodDef questions[] = {question<are_readable>("are_readable"),
                                    question<are_alike>("are_alike"),
                                    question<are_rows_and_labels>("are_rows_and_labels"),
                                    question<are_layers>("are_layers"),
                                    {}};
  PyModule_AddFunctions(module.ptr(), questions);
  module.def("connect", connect);

  module.def("supported_instruction_sets", supported_target_names);
  module.def("use_instruction_set", use_target);
  module.def("instruction_set", [] { return active_target->name; });
  module.attr("is_amd") = this_processor().is_amd;
  module.attr("has_bfloat16") = this_processor().has_bfloat16;
  module.attr("compiler") = __VERSION__;

  module.def("check_labels", calls::check_labels);
  module.def("loss", calls::loss);
  module.def("loss_backward", calls::loss_backward);
  module.def("categorical", calls::categorical);
  module.def("categorical_backward", calls::categorical_backward);
  module.def("softmax", calls::softmax);
  module.def("map", calls::map);
  module.def("multiply", calls::multiply);
  module.def("chain", calls::chain);
  module.def("chain_backward", calls::chain_backward);
}
