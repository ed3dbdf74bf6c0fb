#include "record.h"

namespace checkpointing {

Operation::~Operation() {
  // A chain of operations may be too long for the stack, so the outermost destructor frees it all.
  using Pending = c10::SmallVector<c10::intrusive_ptr<Value>, 16>;
  thread_local Pending* outermost = nullptr;
  Pending own;
  Pending*& shared = outermost;
  Pending& pending = shared ? *shared : own;
  for (Input& input : inputs) {
    if (input.value.use_count() == 1) {
      pending.push_back(std::move(input.value));
    }
    input.value.reset();
  }
  if (!own.empty()) {
    shared = &own;
    while (!own.empty()) {
      const auto value = own.pop_back_val();
    }
    shared = nullptr;
  }
}

float Operation::cost_now(int depth) const {
  // Several operations may share the work behind a result, as the steps of a recurrence do.
  constexpr float kInheritedShare = 0.85f;
  float inherited = 0;
  for (const auto& [value, offset] : inputs) {
    if (value && value->operation && !value->saved) {
      const Operation& maker = *value->operation;
      inherited = std::max(inherited, depth > 0 ? maker.cost_now(depth - 1) : maker.cost);
    }
  }
  return own_cost + kInheritedShare * inherited;
}

void Counts::note_peak(int64_t working, int64_t position) {
  peak = std::max(peak, in_memory() + working);
  if (peak > near_peak.total() + near_peak.total() / 100) {
    near_peak = {position, resident, ledger.bytes(), working, ledger.by_site()};
  }
}

void Value::release_resources() {
  operation.reset();
  stored = py::object();
  why_kept = py::object();
}

}  // namespace checkpointing
