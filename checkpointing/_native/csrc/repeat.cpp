#include "repeat.h"

namespace checkpointing {

void repeat(const std::vector<Launch>& launches, const std::vector<Move>& moves, int64_t count) {
  for (int64_t step = 0; step < count; ++step) {
    for (const auto& [view, first, distance, period] : moves) {
      view.unsafeGetTensorImpl()->set_storage_offset(first + step % period * distance);
    }
    for (const auto& [function, args, kwargs] : launches) {
      PyObject* result = PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr());
      if (result == nullptr) {
        throw py::error_already_set();
      }
      Py_DECREF(result);
    }
    if (PyErr_CheckSignals() != 0) {
      throw py::error_already_set();
    }
  }
}

}  // namespace checkpointing
