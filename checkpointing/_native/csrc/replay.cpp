#include "replay.h"

#include <ATen/ops/clone.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>
#include <numeric>

namespace checkpointing {

Replay::Replay(py::object policy, std::shared_ptr<Counts> counts,
               const std::vector<c10::intrusive_ptr<Saved>>& wanted)
    : policy_(std::move(policy)), counts_(std::move(counts)) {
  for (const auto& saved : wanted) {
    if (saved->state == Saved::State::kDropped) {
      const int index = need(saved->value);
      needed_[index].wanted = saved;
    }
  }
  ska::flat_hash_map<const Operation*, size_t> step_of;
  for (int index = 0; index < std::ssize(needed_); ++index) {  // `need` makes the vector grow.
    const auto value = needed_[index].value;
    if (value->saved && value->saved->is_source()) {
      needed_[index].storage = value->saved->storage;
      needed_[index].is_borrowed = true;
      continue;
    }
    if (value->is_stored()) {
      needed_[index].stored = value->stored;
      continue;
    }
    if (!value->operation) {
      refuse(policy_, "lost");
    }
    const auto [found, is_new] = step_of.emplace(value->operation.get(), steps_.size());
    if (is_new) {
      steps_.push_back({value->operation, {}});
      for (const Operation::Input& input : value->operation->inputs) {
        if (input.value) {
          need(input.value);
        }
      }
    }
    steps_[found->second].results.push_back(index);
    needed_[index].is_computed = true;
  }
  std::ranges::sort(steps_, {}, [](const Step& step) { return step.operation->position; });
  for (int index = 0; index < std::ssize(steps_); ++index) {
    for (const Operation::Input& input : steps_[index].operation->inputs) {
      if (input.value) {
        needed(input.value.get()).last_use = index;
      }
    }
  }
}

int Replay::need(const c10::intrusive_ptr<Value>& value) {
  const auto [found, is_new] = indices_.emplace(value.get(), static_cast<int>(needed_.size()));
  if (is_new) {
    needed_.emplace_back().value = value;
  }
  return found->second;
}

std::vector<int64_t> Replay::running_totals() const {
  std::vector<int64_t> running_totals;
  for (const Step& step : steps_) {
    running_totals.push_back(step.operation->running_total);
  }
  return running_totals;
}

std::vector<int64_t> Replay::positions() const {
  std::vector<int64_t> positions;
  for (const Step& step : steps_) {
    positions.push_back(step.operation->position);
  }
  return positions;
}

std::vector<int64_t> Replay::crossing_bytes() const {
  std::vector<int64_t> changes(steps_.size() + 1);
  for (size_t index = 0; index < steps_.size(); ++index) {
    for (int result : steps_[index].results) {
      if (const Needed& made = needed_[result]; made.last_use >= 0) {
        changes[index + 1] += made.value->nbytes;
        changes[made.last_use + 1] -= made.value->nbytes;
      }
    }
  }
  changes.pop_back();
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

std::array<int64_t, 4> Replay::sizes() const {
  int64_t most = 0, restored = 0, most_beside = 0, largest = 0;
  for (const Needed& one : needed_) {
    const int64_t nbytes = one.wanted ? one.value->nbytes : 0;
    largest = std::max(largest, nbytes);
    restored += one.is_computed ? 0 : nbytes;
  }
  std::vector<int64_t> freed(steps_.size());
  int64_t temporaries = 0;
  for (int index = 0; index < std::ssize(steps_); ++index) {
    const Estimate& estimate = *steps_[index].operation->call->estimate;
    int64_t unneeded = estimate.results;
    for (int result : steps_[index].results) {
      const Needed& made = needed_[result];
      (made.wanted ? restored : temporaries) += made.value->nbytes;
      freed[std::max(index, made.last_use)] += made.wanted ? 0 : made.value->nbytes;
      unneeded -= made.value->nbytes;
    }
    const int64_t beside = temporaries + std::max<int64_t>(0, unneeded) + estimate.scratch;
    most_beside = std::max(most_beside, beside);
    most = std::max(most, restored + beside);
    temporaries -= freed[index];
  }
  return {std::max(most, restored), restored, most_beside, largest};
}

void Replay::run(const std::set<int>& cuts) {
  Unobserved unobserved;
  for (int index = 0; index < std::ssize(steps_); ++index) {
    if (cuts.contains(index)) {
      store_state(index);
    }
    run_step(index);
    ++counts_->recomputed;
    counts_->recomputed_cost += steps_[index].operation->call->estimate->cost;
  }
  for (Needed& source : needed_) {
    if (source.stored && source.wanted && source.wanted->state == Saved::State::kDropped) {
      load(source);
    }
  }
}

void Replay::load(Needed& source) {
  source.storage = call_method(source.stored, "get").cast<at::Tensor>().storage();
  source.is_borrowed = true;
  // Backward will ask for it later if not now, and it should cross the bus only once.
  if (Saved* saved = source.value->saved) {
    restore(source, c10::intrusive_ptr<Saved>::reclaim_copy(saved), nullptr);
  }
}

void Replay::restore(Needed& made, const c10::intrusive_ptr<Saved>& saved, const Operator* op) {
  if (saved->state != Saved::State::kDropped) {
    return;
  }
  saved->owner->restore(policy_, saved, made.storage, op);
  made.is_borrowed = true;
  if (made.storage.device_type() != c10::kCPU) {
    restored_on_devices_.push_back(flat_tensor(made.storage));
  }
}

void Replay::store_state(int index) {
  py::list state;
  for (Needed& other : needed_) {
    if (other.storage && other.last_use >= index && other.value->operation) {
      if (other.is_computed && !other.is_borrowed) {
        counts_->ledger.add(other.storage, Sites::kCopy);
      }
      state.append(py::make_tuple(other.value, flat_tensor(other.storage)));
      other.is_borrowed = true;
    }
  }
  const Operation& next = *steps_[index].operation;
  call_method(policy_, "store_state", next.position, next.running_total, state);
}

c10::SmallVector<at::Tensor, 4> Replay::inputs_of(int index) {
  const Operation& operation = *steps_[index].operation;
  const auto& slots = operation.call->slots;
  // An operator must write to a copy of a value that is still needed. All its slots share that
  // copy.
  c10::SmallVector<std::pair<const Value*, c10::Storage>, 1> copies;
  const auto copy_of = [&](const Value* value) {
    return std::ranges::find_if(copies, [&](const auto& copy) { return copy.first == value; });
  };
  for (size_t number = 0; number < slots.size(); ++number) {
    const Value* value = operation.inputs[number].value.get();
    if (value == nullptr) {
      continue;
    }
    Needed& source = needed(value);
    if (!source.storage) {
      load(source);
    }
    const bool is_spare = !source.is_borrowed && source.last_use == index;
    if (slots[number].access == Access::kUpdate && !is_spare && copy_of(value) == copies.end()) {
      copies.emplace_back(value, at::clone(flat_tensor(source.storage)).storage());
    }
  }
  c10::SmallVector<at::Tensor, 4> tensors;
  for (size_t number = 0; number < slots.size(); ++number) {
    const auto& [value, offset] = operation.inputs[number];
    const View& view = slots[number].view;
    if (!value) {
      tensors.push_back(view.on(view.allocate(offset), offset));
    } else if (const auto copy = copy_of(value.get()); copy != copies.end()) {
      tensors.push_back(view.on(copy->second, offset));
    } else {
      tensors.push_back(view.on(needed(value.get()).storage, offset));
    }
  }
  return tensors;
}

c10::SmallVector<c10::Storage, 4> Replay::call(const Operation& operation,
                                               torch::jit::Stack stack) {
  if (!operation.call->flags.is(flags_)) {
    flags_ = operation.call->flags;
    call_method(policy_, "set_flags", flags_);
  }
  CallGuard guard(*operation.call);
  if (operation.repeat) {
    py::list arguments;
    for (c10::IValue& argument : stack) {
      arguments.append(torch::jit::toPyObject(std::move(argument)));
    }
    stack.clear();
    for (py::handle result : operation.repeat(arguments)) {
      stack.push_back(THPVariable_Check(result.ptr())
                          ? c10::IValue(THPVariable_Unpack(result.ptr()))
                          : c10::IValue());
    }
  } else {
    // Giving up the GIL would cost a tiny operator a tenth of its time.
    std::optional<py::gil_scoped_release> no_gil;
    if (!operation.call->is_tiny) {
      no_gil.emplace();
    }
    operation.call->op->handle.callBoxed(stack);
  }
  c10::SmallVector<c10::Storage, 4> results;
  for_each_result(stack, [&](const c10::IValue& result) {
    const bool has_storage = result.isTensor() && result.toTensor().has_storage();
    results.push_back(has_storage ? result.toTensor().storage() : c10::Storage());
  });
  return results;
}

void Replay::run_step(int index) {
  const Operation& operation = *steps_[index].operation;
  const Operator* op = operation.call->op;
  const auto tensors = inputs_of(index);
  const auto results = call(operation, operation.call->stack_with(tensors));
  for (int result : steps_[index].results) {
    Needed& made = needed_[result];
    const Value& value = *made.value;
    if (value.result < 0) {
      made.storage = tensors[~value.result].storage();
    } else if (value.result < std::ssize(results)) {
      made.storage = results[value.result];
    }
    // Later views would reach beyond the end of a smaller storage.
    if (!made.storage || static_cast<int64_t>(made.storage.nbytes()) != value.nbytes) {
      refuse(policy_, "size", op->facts);
    }
    if (made.wanted) {
      restore(made, made.wanted, op);
    }
  }
  for (const Operation::Input& input : operation.inputs) {
    if (!input.value) {
      continue;
    }
    if (Needed& source = needed(input.value.get()); source.last_use == index && source.storage) {
      source.storage = c10::Storage();
    }
  }
}

}  // namespace checkpointing
