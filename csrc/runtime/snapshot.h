// Whether Python objects still are as torchnn/core/snapshot.py found them. Values are compared by
// identity, which for a small network takes a microsecond here and over ten in Python.
#pragma once

#include "binding.h"
#include "torch.h"

namespace torchnn {

// `entry` is a list and its items, or a dict and its keys and values in turn.
inline bool has_same_contents(PyObject* entry) {
  const Index count = binding::length(entry) - 1;
  PyObject* const container = binding::item(entry, 0);
  PyObject* const* expected = PySequence_Fast_ITEMS(entry) + 1;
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
  PyObject *const object = binding::item(entry, 0), *const name = binding::item(entry, 1);
  PyObject* const value =
      PyDict_Check(object) ? PyObject_GetItem(object, name) : PyObject_GetAttr(object, name);
  return own(value).ptr() == binding::item(entry, 2);
}

inline bool is_unchanged(PyObject* const* arguments, Index count) {
  binding::check_argument_count(count, 2, 2);
  const auto all = [](PyObject* entries, bool (*holds)(PyObject*)) {
    for (Index i = 0; i < binding::length(entries); ++i) {
      if (!holds(binding::item(entries, i))) return false;
    }
    return true;
  };
  return all(arguments[0], has_same_contents) && all(arguments[1], has_same_member);
}

}  // namespace torchnn
