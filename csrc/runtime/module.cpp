// The Python module torchnn._C; torchnn/_C.pyi describes it. The op files supply its kernels.
#include <map>
#include <string>

#include "binding.h"
#include "copies.h"
#include "labels.h"
#include "predicates.h"
#include "processor.h"
#include "snapshot.h"
#include "torch.h"

namespace py = pybind11;

namespace torchnn {
namespace {

struct Kernel {
  std::vector<binding::Export> exports;  // one for each instruction set and arithmetic type
  binding::Variants active;
  binding::Caller caller;
  PyMethodDef definition;
};

// The op files fill this from static initialisers, so it is made on first use.
struct Registry {
  std::map<std::string, Kernel> kernels;
  std::map<std::string, Index> constants;
  const char* instruction_set;
};
Registry& registry() {
  static Registry& registry = *new Registry{};
  return registry;
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet& set : supported_instruction_sets()) {
    if (name != set.name) continue;
    for (auto& [_, kernel] : registry().kernels) {
      for (const binding::Export& variant : kernel.exports) {
        if (variant.vector_bytes != set.vector_bytes) continue;
        (variant.is_double ? kernel.active.in_double : kernel.active.in_float) = variant.kernel;
      }
    }
    registry().instruction_set = set.name;
    return;
  }
  throw std::invalid_argument("this processor cannot run " + name);
}

// Kernels and predicates bypass pybind11's dispatch, which would take longer than a small call
// itself. This gives their exceptions the types that pybind11 would.
template <PyObject* (*kFunction)(PyObject* self, PyObject* const* arguments, Index count)>
PyMethodDef fast_method(const char* name) {
  const auto call = +[](PyObject* self, PyObject* const* arguments, Py_ssize_t count) -> PyObject* {
    try {
      return kFunction(self, arguments, count);
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const py::builtin_exception& error) {
      error.set_error();
    } catch (const std::invalid_argument& error) {
      PyErr_SetString(PyExc_ValueError, error.what());
    } catch (const std::out_of_range& error) {
      PyErr_SetString(PyExc_IndexError, error.what());
    } catch (const std::bad_alloc&) {
      PyErr_NoMemory();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(call)), METH_FASTCALL, ""};
}

PyObject* call_kernel(PyObject* capsule, PyObject* const* arguments, Index count) {
  const Kernel& kernel = *static_cast<Kernel*>(PyCapsule_GetPointer(capsule, nullptr));
  return kernel.caller(kernel.active, arguments, count);
}

template <bool (*kPredicate)(PyObject* const*, Index)>
PyObject* call_predicate(PyObject*, PyObject* const* arguments, Index count) {
  return PyBool_FromLong(kPredicate(arguments, count));
}

PyObject* call_check_labels(PyObject*, PyObject* const* arguments, Index count) {
  binding::check_argument_count(count, 3, 3);
  Tensor labels;
  Index classes, ignore_index;
  if (!binding::load(arguments[0], labels)) return binding::not_implemented();
  binding::load(arguments[1], classes), binding::load(arguments[2], ignore_index);
  require(labels.dtype == Dtype::int64, "labels must be int64");
  return PyLong_FromLongLong(check_labels(labels.input_matrix(), classes, ignore_index));
}

}  // namespace

bool binding::add_export(const Export& variant) {
  Kernel& kernel = registry().kernels[variant.name];
  kernel.exports.push_back(variant);
  if (variant.caller) kernel.caller = variant.caller;
  return true;
}

bool binding::add_constant(const char* name, Index value) {
  registry().constants[name] = value;
  return true;
}

}  // namespace torchnn

PYBIND11_MODULE(_C, module) {
  using namespace torchnn;
  static PyMethodDef methods[] = {
      fast_method<call_predicate<are_readable>>("are_readable"),
      fast_method<call_predicate<are_alike>>("are_alike"),
      fast_method<call_predicate<are_rows_and_labels>>("are_rows_and_labels"),
      fast_method<call_predicate<are_layers>>("are_layers"),
      fast_method<call_predicate<are_features>>("are_features"),
      fast_method<call_predicate<is_unchanged>>("is_unchanged"),
      fast_method<call_predicate<is_uncopied>>("is_uncopied"),
      fast_method<call_check_labels>("check_labels"),
      {}};
  if (PyModule_AddFunctions(module.ptr(), methods) != 0) throw py::error_already_set();
  const py::object module_name = module.attr("__name__");
  for (auto& [name, kernel] : registry().kernels) {
    kernel.definition = fast_method<call_kernel>(name.c_str());
    const py::capsule self(&kernel);
    module.attr(name.c_str()) =
        own(PyCFunction_NewEx(&kernel.definition, self.ptr(), module_name.ptr()));
  }
  for (const auto& [name, value] : registry().constants) module.attr(name.c_str()) = value;

  module.def("connect", torchnn::connect);
  module.def("new_step_memory", [] {
    return py::capsule(
        new StepMemory, binding::kStepMemoryName,
        +[](void* memory) { delete static_cast<StepMemory*>(memory); });
  });
  module.def("set_product_limits", [](Index float32, Index float64, Index bfloat16, Index float16) {
    product_limit(Dtype::float32) = float32, product_limit(Dtype::float64) = float64;
    product_limit(Dtype::bfloat16) = bfloat16, product_limit(Dtype::float16) = float16;
  });
  module.def("supported_instruction_sets", [] {
    py::list names;
    for (const InstructionSet& set : supported_instruction_sets()) names.append(set.name);
    return names;
  });
  module.def("use_instruction_set", use_instruction_set);
  module.def("instruction_set", [] { return registry().instruction_set; });
  use_instruction_set("default");
  module.attr("is_amd") = this_processor().is_amd;
  module.attr("has_bfloat16") = this_processor().has_bfloat16;
  module.attr("has_float16") = this_processor().has_float16;
  module.attr("compiler") = __VERSION__;
}
