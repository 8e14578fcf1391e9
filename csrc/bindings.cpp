// The Python module torchnn._C. Its functions write into tensors that the caller has allocated.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include "dispatch.h"
#include "jobs.h"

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

namespace {

using Tensors = std::vector<OptionalTensor>;
using Names = std::vector<std::string_view>;

template <class Job>
void run(void (*Kernels::*kernel)(const Job&), Dtype dtype, const Job& job) {
  const py::gil_scoped_release release;
  (kernels_for(dtype).*kernel)(job);
}

void connect(py::object tensor_type, py::object parameter_type, std::uintptr_t parallel_for) {
  const py::capsule capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  const auto* exchange = capsule.get_pointer<dlpack::Exchange>();
  require(exchange->major == 1 && exchange->describe, "torch speaks an unknown version of DLPack");
  // These references are kept for the life of the process.
  torch = {exchange, tensor_type.inc_ref().ptr(), parameter_type.inc_ref().ptr(),
           py::object(tensor_type.attr("is_neg")).release().ptr()};
  torch_parallel_for = reinterpret_cast<ParallelFor>(parallel_for);
}

// Called several times an op, so it goes without pybind11's argument handling.
PyObject* readable(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  return PyBool_FromLong(std::all_of(arguments, arguments + count, [](PyObject* argument) {
    return argument == Py_None || Tensor::of(argument);
  }));
}

PyMethodDef plain_methods[] = {
    {"readable", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(readable)), METH_FASTCALL,
     "Whether each argument is None or a tensor that the kernels can read."},
    {}};

}  // namespace

PYBIND11_MODULE(_C, module) {
  PyModule_AddFunctions(module.ptr(), plain_methods);
  module.def("connect", connect);

  module.def("supported_instruction_sets", [] {
    Names names;
    for (const Target* target : supported_targets()) names.push_back(target->name);
    return names;
  });
  module.def("use_instruction_set", use_target);
  module.def("instruction_set", [] { return active_target->name; });
  module.attr("is_amd") = this_processor().is_amd;
  module.attr("has_bfloat16") = this_processor().has_bfloat16;
  module.attr("compiler") = __VERSION__;

  module.def("check_labels", [](const Tensor& labels, Index classes, Index ignore_index) {
    require(labels.dtype == Dtype::int64, "labels must be int64");
    return check_labels(labels.matrix(), classes, ignore_index);
  });

  module.def("loss_forward",
             [](const Tensor& losses, const OptionalTensor& statistics, const Tensor& logits,
                const Tensor& target, const OptionalTensor& weight, const LossOptions& options,
                const Shard& shard) {
               run(&Kernels::loss_forward, logits.dtype,
                   loss_job(logits, target, weight, options, shard, losses, statistics, {}));
             });
  module.def("loss_backward",
             [](const Tensor& grad_logits, const Tensor& grad, const Tensor& statistics,
                const Tensor& logits, const Tensor& target, const OptionalTensor& weight,
                const LossOptions& options, const Shard& shard) {
               run(&Kernels::loss_backward, logits.dtype,
                   loss_job(logits, target, weight, options, shard, grad, statistics, grad_logits));
             });

  module.def("softmax_forward", [](const Tensor& output, const Tensor& input, int dim) {
    run(&Kernels::softmax_forward, input.dtype, softmax_job(output, input, {}, dim));
  });
  module.def("softmax_backward", [](const Tensor& grad_input, const Tensor& grad,
                                    const Tensor& output, int dim) {
    run(&Kernels::softmax_backward, output.dtype, softmax_job(grad_input, output, grad, dim));
  });

  module.def("map", [](std::string_view formula, const Tensor& output,
                       const std::vector<Tensor>& inputs, double scale) {
    run(&Kernels::map, output.dtype, map_job(formula, output, inputs, scale));
  });

  module.def("multiply", [](const Tensor& out, const Tensor& left, const Tensor& right,
                            const OptionalTensor& addend) {
    run(&Kernels::multiply, out.dtype, product_job(out, left, right, addend));
  });
  module.def("dense_forward", [](const Tensors& outputs, const Tensor& input,
                                 const Tensors& parameters, const Names& activations) {
    run(&Kernels::dense_forward, input.dtype, network_job(input, parameters, activations, outputs));
  });
  module.def("dense_backward", [](const Tensors& grads, const Tensor& grad, const Tensor& input,
                                  std::string_view input_activation, const Tensors& parameters,
                                  const Names& activations, const Tensors& outputs) {
    Network job = network_job(input, parameters, activations, outputs);
    job.input_activation = activation_named(input_activation);
    add_gradients(job, grad, grads);
    run(&Kernels::dense_backward, input.dtype, job);
  });
}
