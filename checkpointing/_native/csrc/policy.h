// The way back into Python, where every decision is made. `_native/protocol.py` describes it.
//
// The GIL is the only lock on the record. Everything in this extension holds it, except the kernels
// of a replay, sketches, the allocator, and the observer while it sorts out calls to ignore.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <utility>

namespace checkpointing {

namespace py = pybind11;

// While one of these lives, this thread's operators are not recorded.
class Unobserved {
 public:
  Unobserved() { ++depth_; }
  ~Unobserved() { --depth_; }
  Unobserved(const Unobserved&) = delete;
  Unobserved& operator=(const Unobserved&) = delete;

  static bool is_active() { return depth_ > 0; }

 private:
  static inline thread_local int depth_ = 0;
};

// Calls a method of a Python object, which may run operators of its own.
template <class... Arguments>
py::object call_method(py::handle object, const char* name, Arguments&&... arguments) {
  Unobserved unobserved;
  return object.attr(name)(std::forward<Arguments>(arguments)...);
}

// This extension stands for Python's None with a null object.
inline py::object null_if_none(py::object object) {
  return object.is_none() ? py::object() : std::move(object);
}

inline py::object none_if_null(const py::object& object) { return object ? object : py::none(); }

// Raises the `CheckpointError` that the policy words for that cause.
template <class... Details>
[[noreturn]] void refuse(py::handle policy, const char* cause, Details&&... details) {
  py::object error = call_method(policy, "refusal", cause, std::forward<Details>(details)...);
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

}  // namespace checkpointing
