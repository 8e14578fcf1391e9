// Whether a converted module may have a shallow copy. torchnn/adopt/forward.py asks on every call.
#pragma once

#include "binding.h"
#include "torch.h"

namespace torchnn {

// Takes an object, the name of a method in its dict, and what that method must be bound to. A copy
// would refer to the dict or to the method, so each must have no reference but its holder's.
inline bool is_uncopied(PyObject* const* arguments, Index count) {
  binding::check_argument_count(count, 3, 3);
  const auto state = own(PyObject_GenericGetDict(arguments[0], nullptr));
  PyObject* const method = PyDict_GetItem(state.ptr(), arguments[1]);
  return Py_REFCNT(state.ptr()) == 2 &&  // the second is `state`
         method && Py_REFCNT(method) == 1 && PyMethod_Check(method) &&
         PyMethod_GET_SELF(method) == arguments[2];
}

}  // namespace torchnn
