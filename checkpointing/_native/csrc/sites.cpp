#include "sites.h"

#include <frameobject.h>

namespace checkpointing {
namespace {

constexpr size_t kSmallest = 1 << 12;  // For a smaller result, the search would show in the time.

template <class T>
py::object stolen(T* object) {
  return py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(object));
}

}  // namespace

int Sites::of(py::handle policy, const Operator* op, size_t nbytes) {
  if (nbytes < kSmallest) {
    return kSmall;
  }
  py::object code = py::none();
  int line = 0;
  py::object owner;
  for (PyFrameObject* frame = PyEval_GetFrame(); frame;
       owner = stolen(frame = PyFrame_GetBack(frame))) {
    if (py::object own = stolen(PyFrame_GetCode(frame)); !is_library(policy, own)) {
      code = std::move(own);
      line = PyFrame_GetLineNumber(frame);
      break;
    }
  }
  const Place place(code.ptr(), line, op);
  if (const auto found = sites_.find(place); found != sites_.end()) {
    return found->second;
  }
  const int site = call_method(policy, "site", code, line, op ? op->facts : py::none()).cast<int>();
  return sites_[place] = site;
}

bool Sites::is_library(py::handle policy, const py::object& code) {
  auto found = codes_.find(code.ptr());
  if (found == codes_.end()) {
    const bool answer = call_method(policy, "is_library", code).cast<bool>();
    found = codes_.emplace(code.ptr(), Code{code, answer}).first;
  }
  return found->second.is_library;
}

}  // namespace checkpointing
