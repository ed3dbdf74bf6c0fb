// The way back into Python, where every decision is made. `_native/protocol.py` describes it.
//
// The GIL is the only lock on the record. Everything in this extension holds it, except the
// allocator, large kernels in a replay, and the observer while it sorts out the calls to ignore.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <new>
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

// The base of the record's many small objects. Python's allocator packs them without headers, and
// keeps them out of the heap that autograd's nodes are in. It needs the GIL.
struct SmallObject {
  static void* operator new(size_t size) {
    void* memory = PyObject_Malloc(size);
    return memory ? memory : throw std::bad_alloc();
  }
  static void operator delete(void* memory) { PyObject_Free(memory); }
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
