// Whether Python objects still are as torchnn/core/snapshot.py found them. Values are compared by
// identity, which for a small network takes a microsecond here and over ten in Python.
#pragma once

#include "binding.h"
#include "torch.h"

namespace torchnn {

// `entry` is a list and its items, or a dict and its keys and values in turn.
inline bool has_same_contents(PyObject* entry) {
  const Index count = PyTuple_GET_SIZE(entry) - 1;
  PyObject* const* expected = PySequence_Fast_ITEMS(entry);
  PyObject* const container = *expected++;
  if (!PyDict_Check(container)) {
    return binding::length(container) == count &&
           std::equal(expected, expected + count, PySequence_Fast_ITEMS(container));
  }
  if (2 * PyDict_GET_SIZE(container) != count) return false;
  PyObject *key, *value;
  for (Py_ssize_t position = 0; count && PyDict_Next(container, &position, &key, &value);) {
    if (key != *expected++ || value != *expected++) return false;
  }
  return true;
}

// `entry` is an object, the name of an attribute or for a dict a key, and its value.
inline bool has_same_member(PyObject* entry) {
  PyObject *const object = PyTuple_GET_ITEM(entry, 0), *const name = PyTuple_GET_ITEM(entry, 1);
  PyObject* const value =
      PyDict_Check(object) ? PyObject_GetItem(object, name) : PyObject_GetAttr(object, name);
  return own(value).ptr() == PyTuple_GET_ITEM(entry, 2);
}

inline bool is_unchanged(PyObject* const* arguments, Index count) {
  binding::check_argument_count(count, 2, 2);
  const auto all = [](PyObject* entries, Index least, auto holds) {
    require(PyList_Check(entries), "a snapshot's entries must be a list");
    for (Index i = 0; i < PyList_GET_SIZE(entries); ++i) {
      PyObject* const entry = PyList_GET_ITEM(entries, i);
      require(PyTuple_Check(entry) && PyTuple_GET_SIZE(entry) >= least, "a bad snapshot entry");
      if (!holds(entry)) return false;
    }
    return true;
  };
  return all(arguments[0], 1, has_same_contents) && all(arguments[1], 3, has_same_member);
}

}  // namespace torchnn
