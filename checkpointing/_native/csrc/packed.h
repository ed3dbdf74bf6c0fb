// The Python object that a node of autograd holds in place of one saved tensor.
#pragma once

#include "saved.h"

namespace checkpointing {

struct Packed {
  c10::intrusive_ptr<SavedTensor> entry;
  int64_t version;        // Autograd leaves the check of versions to the hooks.
  int64_t position;       // The latest operation when it was saved.
  int64_t running_total;  // The bytes that had been saved by then.
};

// There is one for every save, so it has a bare type: pybind11's would take three times the memory.
void create_packed_type();

py::object wrap(Packed packed);

// Returns null if the object is of another type.
const Packed* as_packed(py::handle object);

}  // namespace checkpointing
