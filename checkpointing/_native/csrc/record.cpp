#include "record.h"

#include <vector>

namespace checkpointing {

Operation::~Operation() {
  // A chain of operations may be too long for the stack, so the outermost destructor frees it all.
  thread_local std::vector<c10::intrusive_ptr<Value>>* outer_pending = nullptr;
  std::vector<c10::intrusive_ptr<Value>> pending;
  const bool is_outermost = outer_pending == nullptr;
  if (is_outermost) {
    outer_pending = &pending;
  }
  for (Input& input : inputs) {
    if (input.value.use_count() == 1) {
      outer_pending->push_back(std::move(input.value));
    }
    input.value.reset();
  }
  while (!pending.empty()) {
    const c10::intrusive_ptr<Value> value = std::move(pending.back());
    pending.pop_back();
  }
  if (is_outermost) {
    outer_pending = nullptr;
  }
}

void Value::release_resources() {
  operation.reset();
  stored = py::object();
  why_kept = py::object();
}

}  // namespace checkpointing
