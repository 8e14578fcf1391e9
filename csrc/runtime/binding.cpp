// The conversions between Python objects and the kernels' arguments and results.
#include "binding.h"

#include <string>

#include "torch.h"

namespace py = pybind11;

namespace torchnn::binding {

bool is_none(PyObject* object) { return !object || object == Py_None; }

bool is_tuple_of(PyObject* object, Index only_item) {
  if (!PyTuple_Check(object) || PyTuple_GET_SIZE(object) != 1) return false;
  PyObject* item = PyTuple_GET_ITEM(object, 0);
  int overflow;
  return PyLong_CheckExact(item) && PyLong_AsLongLongAndOverflow(item, &overflow) == only_item;
}

Index length(PyObject* sequence) {
  if (!PyTuple_Check(sequence) && !PyList_Check(sequence)) {
    throw py::type_error(std::string("expected a tuple or list, got ") +
                         Py_TYPE(sequence)->tp_name);
  }
  return PySequence_Fast_GET_SIZE(sequence);
}

PyObject* item(PyObject* sequence, Index i) {
  require(i < length(sequence), "a list changed during the call");
  return PySequence_Fast_GET_ITEM(sequence, i);
}

bool load(PyObject* object, Tensor& value) {
  value = Tensor::of(object);
  return value && !value.is_negated();
}

bool load(PyObject* object, OptionalTensor& value) {
  return is_none(object) || load(object, static_cast<Tensor&>(value));
}

bool load(PyObject* object, StateTensor& value) {
  return is_none(object) || (static_cast<Tensor&>(value) = Tensor::of(object));
}

// Python's conversions signal an error with -1.
template <class T>
static T converted(T value) {
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

bool load(PyObject* object, Index& value) {
  value = converted(PyLong_AsLongLong(object));
  return true;
}

bool load(PyObject* object, double& value) {
  value = converted(PyFloat_AsDouble(object));
  return true;
}

bool load(PyObject* object, bool& value) {
  value = converted(PyObject_IsTrue(object));
  return true;
}

bool load(PyObject* object, std::string_view& value) {
  Py_ssize_t size;
  const char* text = PyUnicode_AsUTF8AndSize(object, &size);
  if (!text) throw py::error_already_set();
  value = {text, std::size_t(size)};
  return true;
}

bool load(PyObject* object, TensorSource& value) {
  value = {object};
  return true;
}

bool load(PyObject* object, StepMemory*& value) {
  value = static_cast<StepMemory*>(PyCapsule_GetPointer(object, kStepMemoryName));
  if (!value) throw py::error_already_set();
  return true;
}

PyObject* not_implemented() { return Py_NewRef(Py_NotImplemented); }

PyObject* to_python(Tensor&& tensor) {
  PyObject* object = tensor.release();
  return object ? object : Py_NewRef(Py_None);
}

PyObject* to_sequence(Tensor* tensors, Index count, bool as_list) {
  PyObject* sequence = as_list ? PyList_New(count) : PyTuple_New(count);
  for (Index i = 0; sequence && i < count; ++i) {
    PySequence_Fast_ITEMS(sequence)[i] = to_python(std::move(tensors[i]));
  }
  return sequence;
}

void check_argument_count(Index given, Index least, Index most) {
  if (least <= given && given <= most) return;
  throw py::type_error("expected " + std::to_string(most) + " arguments, got " +
                       std::to_string(given));
}

}  // namespace torchnn::binding
