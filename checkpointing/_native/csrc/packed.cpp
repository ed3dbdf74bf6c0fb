#include "packed.h"

#include <memory>

namespace checkpointing {
namespace {

struct PackedObject {
  PyObject header;
  Packed packed;
};

PyTypeObject* packed_type = nullptr;

void deallocate_packed(PyObject* object) {
  std::destroy_at(&reinterpret_cast<PackedObject*>(object)->packed);
  PyObject_Free(object);
  Py_DECREF(packed_type);
}

}  // namespace

void create_packed_type() {
  static PyType_Slot slots[] = {{Py_tp_dealloc, reinterpret_cast<void*>(&deallocate_packed)}, {}};
  static PyType_Spec spec = {"checkpointing._native.extension.Packed", sizeof(PackedObject), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
  packed_type = reinterpret_cast<PyTypeObject*>(PyType_FromSpec(&spec));
  if (packed_type == nullptr) {
    throw py::error_already_set();
  }
}

py::object wrap(Packed packed) {
  PackedObject* object = PyObject_New(PackedObject, packed_type);
  if (object == nullptr) {
    throw py::error_already_set();
  }
  std::construct_at(&object->packed, std::move(packed));
  return py::reinterpret_steal<py::object>(&object->header);
}

const Packed* as_packed(py::handle object) {
  return Py_TYPE(object.ptr()) == packed_type
             ? &reinterpret_cast<PackedObject*>(object.ptr())->packed
             : nullptr;
}

}  // namespace checkpointing
