// The half of the recorder that turns observed calls into operations.
#include "recorder.h"

#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/hash.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <algorithm>

namespace checkpointing {
namespace {

// Whether writing all of `target` replaces all of its storage, which the call does not also read.
bool covers_its_storage(const at::Tensor& target, const TensorArguments& tensors) {
  const auto uses = std::ranges::count_if(
      tensors, [&](auto& other) { return other.tensor.storage().is_alias_of(target.storage()); });
  return uses == 1 && target.nbytes() == target.storage().nbytes() &&
         target.is_non_overlapping_and_dense();
}

py::list to_python(c10::ArrayRef<c10::IValue> arguments) {
  py::list converted;
  for (const c10::IValue& argument : arguments) {
    converted.append(torch::jit::toPyObject(argument));
  }
  return converted;
}

// Whether the kernel of an opaque call may have left some bytes of that result unwritten.
bool may_have_gaps(const OpenCall& call, const at::Tensor& result, int index) {
  // A small result after the first is often a seed or a workspace, which is not always filled.
  constexpr size_t kSmall = 256;
  const c10::StorageImpl* storage = result.storage().unsafeGetStorageImpl();
  return result.nbytes() < storage->nbytes() || (index > 0 && result.nbytes() <= kSmall) ||
         std::ranges::any_of(
             call.workspaces, [&](auto& weak) { return weak._unsafe_get_target() == storage; });
}

// Whether a signal's handler has raised it, as it does `KeyboardInterrupt` or `SystemExit`.
bool is_interrupt(const std::exception_ptr& error) {
  try {
    if (error) {
      std::rethrow_exception(error);
    }
  } catch (const py::error_already_set& raised) {
    return !raised.matches(PyExc_Exception);
  } catch (...) {
  }
  return false;
}

}  // namespace

Recorder::Recorder(py::object policy, std::shared_ptr<Counts> counts, bool verify)
    : policy_(std::move(policy)),
      foreign_(policy_.attr("FOREIGN")),
      counts_(std::move(counts)),
      saved_(c10::make_intrusive<SavedStorages>(counts_, verify)),
      storages_(policy_.attr("INPUT")) {}

void Recorder::begin(OpenCall& call, c10::ArrayRef<c10::IValue> arguments,
                     TensorArguments tensors) {
  const Operator& op = *call.op;
  call.outer = std::exchange(open_, &call);
  call.why_kept = foreign_;  // This holds if anything below fails.
  call.effects_before = counts_->effects += op.has_effects;
  find_targets(call, tensors);
  if (!op.is_view) {
    note_streams(arguments, tensors);
    if (call.outer == nullptr && !why_paused) {
      storages_.sweep_if_grown();
      if (counts_->running_total >= counts_->due_total ||
          counts_->operators >= counts_->due_position || counts_->has_emptied ||
          (!counts_->due_contexts.empty() && counts_->due_contexts.contains(context_of(op)))) {
        call_method(policy_, "on_due", context_of(op), bytes_in_use(tensors));
      }
    }
    if (py::object why = why_not_recorded(op, arguments, tensors)) {
      call.why_kept = std::move(why);
      for (const OpenCall::Target& target : call.targets) {
        // Compiled code allocates its buffers unseen, and they must not pass for inputs.
        if (!storages_.find(target.storage) && call.why_kept.equal(policy_.attr("COMPILED"))) {
          count_result(storages_.meet(target.storage), target.storage, &op);
        }
      }
      if (std::ranges::all_of(tensors, [](auto& argument) { return is_plain(argument.tensor); })) {
        call.estimate = estimates_.of(policy_, op, arguments, tensors);
        account_for(call, tensors);
      }
    } else {
      record(call, arguments, tensors);
    }
  }
  for (const OpenCall::Target& target : call.targets) {
    before_write(storages_.of(target.storage));
  }
  call.first_serial = storages_.next_serial();
  make_room_for(call);
}

void Recorder::find_targets(OpenCall& call, const TensorArguments& tensors) {
  const auto add = [&](const at::Tensor& tensor) {
    call.targets.push_back(
        {tensor, tensor.storage(), version_of(tensor), tensor.storage().nbytes()});
  };
  for (const TensorArgument& argument : tensors) {
    if (argument.access == Access::kRead) {
      continue;
    }
    if (is_plain(argument.tensor)) {
      add(argument.tensor);
      continue;
    }
    for (py::handle part : call_method(policy_, "parts", argument.tensor)) {
      add(part.cast<at::Tensor>());
    }
  }
}

void Recorder::note_streams(c10::ArrayRef<c10::IValue> arguments, const TensorArguments& tensors) {
  const auto note = [&](c10::Device device) {
    if (device.is_cpu() || device.is_meta()) {
      return;
    }
    const c10::Stream stream = c10::impl::getDeviceGuardImpl(device.type())->getStream(device);
    if (!std::ranges::count(streams_, stream)) {
      call_method(policy_, "note_stream", stream.device());
      streams_.push_back(stream);
    }
  };
  for (const TensorArgument& argument : tensors) {
    if (is_plain(argument.tensor)) {
      note(argument.tensor.device());
    }
  }
  for (const c10::IValue& argument : arguments) {
    if (argument.isDevice()) {
      note(argument.toDevice());
    }
  }
}

// Also finds out which of the targets the operator overwrites whole.
py::object Recorder::why_not_recorded(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
                                      TensorArguments& tensors) {
  if (op.why_kept || why_paused) {
    return op.why_kept ? op.why_kept : why_paused;
  }
  if (std::ranges::any_of(kept_operators, [&](auto& kept) { return kept.is(op.facts); })) {
    return policy_.attr("ASKED");
  }
  if (!c10::GradMode::is_enabled()) {
    if (py::object why = null_if_none(call_method(policy_, "why_not_recorded_without_grad"))) {
      return why;
    }
  }
  if (!std::ranges::all_of(tensors, [](auto& argument) { return is_plain(argument.tensor); })) {
    return policy_.attr("UNUSUAL");
  }
  for (const TensorArgument& argument : tensors) {
    if (!c10::GradMode::is_enabled() && op.written.empty() && is_newly_kept(argument.tensor)) {
      const int64_t results = estimates_.of(policy_, op, arguments, tensors)->results;
      if (auto why = null_if_none(call_method(policy_, "why_not_read", argument.tensor, results))) {
        return why;
      }
    }
  }
  if (op.gathers && tensors.size() > 1) {
    std::vector<Memory*> made;
    int64_t old = 0, again = 0;
    for (const TensorArgument& argument : tensors) {
      if (Memory* memory = storages_.find(argument.tensor.storage()); memory && !memory->is_input) {
        const auto value = memory->value.lock();
        again += memory->gathers > 0;
        old += memory->gathers == 0 && (!value || value->last_read < cut_position_);
        made.push_back(memory);
      }
    }
    for (Memory* memory : made) {
      ++memory->gathers;
    }
    if (old > 1) {
      if (py::object why = null_if_none(call_method(policy_, "why_not_gathered", old, again))) {
        return why;
      }
    }
  }
  for (auto& [tensor, position, index, access] : tensors) {
    if (access != Access::kUpdate) {
      continue;
    }
    Memory& memory = checked(tensor);
    if (!tensor.storage().resizable()) {
      return foreign_;
    }
    const bool may_fill = op.overwrites || (op.scatters && memory.contents);
    if (may_fill && covers_its_storage(tensor, tensors) &&
        (op.overwrites || call_method(policy_, "fills", to_python(arguments)).cast<bool>())) {
      access = Access::kOverwrite;
      uses_a_buffer(tensor, memory, /*writes=*/true);
      continue;
    }
    if (memory.contents &&
        !call_method(memory.contents, "allows_write", tensor, op.overwrites).cast<bool>()) {
      return foreign_;
    }
    if (uses_a_buffer(tensor, memory, /*writes=*/true)) {
      return policy_.attr("BUFFER");
    }
  }
  return py::object();
}

// Whether the region has made the tensor, cannot compute it, and reads it for the first time.
bool Recorder::is_newly_kept(const at::Tensor& tensor) {
  Memory* memory = storages_.find(tensor.storage());
  if (!memory || memory->is_input || std::exchange(memory->is_read, true)) {
    return false;
  }
  return memory->why_kept ||
         (memory->contents && !call_method(memory->contents, "allows_read", tensor).cast<bool>());
}

// Whether the tensor is a small part of a storage that the program is filling part by part. Storing
// or copying all of that for each block would cost more than the plain code holds.
bool Recorder::uses_a_buffer(const at::Tensor& tensor, Memory& memory, bool writes) {
  if (4 * tensor.nbytes() > tensor.storage().nbytes()) {
    memory.last_whole_use = counts_->operators;
    memory.partial_writes = 0;
    return memory.is_buffer = false;
  }
  if (writes) {
    memory.last_partial_write = counts_->operators;
    ++memory.partial_writes;
  }
  if (!memory.is_buffer && memory.partial_writes > 0 &&
      memory.current(tensor.storage())->position() < cut_position_) {
    const bool is_long_unused = memory.last_whole_use < previous_cut_position_;
    memory.is_buffer =
        call_method(policy_, "is_buffer", memory.partial_writes, is_long_unused).cast<bool>();
  }
  return memory.is_buffer && memory.last_partial_write >= previous_cut_position_;
}

void Recorder::record(OpenCall& call, c10::ArrayRef<c10::IValue> arguments,
                      TensorArguments& tensors) {
  const Operator& op = *call.op;
  auto operation = c10::make_intrusive<Operation>();
  operation->call = intern_call(calls_, policy_, op, arguments, tensors);
  if (!operation->call->estimate) {
    operation->call->estimate = estimates_.of(policy_, op, arguments, tensors);
  }
  call.estimate = operation->call->estimate;
  account_for(call, tensors);
  operation->position = counts_->operators++;
  operation->running_total = counts_->running_total;
  contexts_.push_back(context_of(op));
  changes_.push_back(0);
  operation->inputs.reserve(tensors.size());
  bool has_copies = false;
  for (TensorArgument& argument : tensors) {
    const c10::TensorImpl* original = argument.tensor.unsafeGetTensorImpl();
    const bool is_read = argument.access == Access::kRead || argument.access == Access::kUpdate;
    auto value = is_read ? read(argument, *operation) : c10::intrusive_ptr<Value>();
    operation->inputs.push_back({std::move(value), argument.tensor.storage_offset()});
    has_copies |= argument.tensor.unsafeGetTensorImpl() != original;
  }
  if (has_copies) {
    operation->call = intern_call(calls_, policy_, op, arguments, tensors);
    operation->call->estimate = call.estimate;
  }
  if (op.has_repeater) {
    operation->repeat =
        null_if_none(call_method(policy_, "before_call", op.facts, to_python(arguments)));
  }
  auto target = call.targets.begin();
  for (int slot = 0; slot < std::ssize(tensors); ++slot) {
    if (tensors[slot].access != Access::kRead) {
      (target++)->slot = tensors[slot].access == Access::kStatistics ? -1 : slot;
    }
  }
  call.operation = std::move(operation);
}

// It may put a copy in the place of the argument's tensor.
c10::intrusive_ptr<Value> Recorder::read(TensorArgument& argument, const Operation& operation) {
  at::Tensor& tensor = argument.tensor;
  Memory* memory = &checked(tensor);
  if (argument.access == Access::kRead) {
    if (memory->contents && !call_method(memory->contents, "allows_read", tensor).cast<bool>()) {
      memory->set_unknown(tensor.storage(), foreign_);
    }
    // PyTorch marks memory that NumPy shares as not resizable.
    if (!tensor.storage().resizable() && !memory->is_trusted) {
      const py::object snapshot = call_method(policy_, "snapshot", tensor);
      memory->is_trusted = snapshot.is_none();
      tensor = memory->is_trusted ? tensor : snapshot.cast<at::Tensor>();
      memory = &storages_.of(tensor.storage());
    } else if (uses_a_buffer(tensor, *memory, /*writes=*/false)) {
      tensor = call_method(policy_, "copy_part", tensor).cast<at::Tensor>();
      memory = &storages_.meet(tensor.storage());
      memory->set_unknown(tensor.storage(), policy_.attr("BUFFER"));
    }
  }
  auto value = memory->current(tensor.storage());
  store_if_needed(tensor, *memory, value);
  if (!value->why_kept && value->last_read >= 0) {
    const int64_t first = operation.position + 1 - std::ssize(contexts_);
    if (value->last_read + 1 >= first) {
      changes_[value->last_read + 1 - first] += value->nbytes;
    }
    changes_.back() -= value->nbytes;
  }
  value->last_read = operation.position;
  return value;
}

void Recorder::store_if_needed(const at::Tensor& tensor, Memory& memory,
                               const c10::intrusive_ptr<Value>& value) {
  const bool crosses_a_cut = !value->why_kept && value->last_read < cut_position_;
  if (!crosses_a_cut && (value->operation || value->stored)) {
    return;
  }
  call_method(policy_, "store", value, tensor, versioned_base(tensor));
  if (value->stored) {
    memory.owned.reset();
  }
  // Autograd may be reading the target of an outer call, whose kernel is yet to run.
  for (const OpenCall* call = open_ ? open_->outer : nullptr; call; call = call->outer) {
    for (const OpenCall::Target& target : call->targets) {
      if (!target.is_done && target.storage.is_alias_of(tensor.storage())) {
        before_write(memory);
      }
    }
  }
}

// The tensor's memory, with a new value if something other than an operator may have written to it.
Memory& Recorder::checked(const at::Tensor& tensor) {
  const c10::Storage& storage = tensor.storage();
  for (OpenCall* call = open_; call; call = call->outer) {
    for (OpenCall::Target& target : call->targets) {
      if (target.storage.is_alias_of(storage) && version_of(target.tensor) != target.version) {
        finish_write(*call, target);  // Its kernel has run.
      }
    }
  }
  Memory& memory = storages_.of(storage);
  const int64_t version = version_of(tensor);
  bool has_changed = memory.version >= 0 && version > memory.version;
  memory.version = std::max(memory.version, version);
  if (const auto value = memory.value.lock()) {
    has_changed |= value->nbytes != static_cast<int64_t>(storage.nbytes());
    has_changed |= !value->why_kept && !storage.resizable();
  }
  if (has_changed) {
    memory.set_unknown(storage, foreign_);
  }
  return memory;
}

void Recorder::before_write(Memory& memory) {
  if (const auto value = memory.value.lock(); value && value->stored) {
    call_method(value->stored, "copy");
  }
}

void Recorder::end(OpenCall& call, const c10::ArrayRef<c10::IValue>* results) {
  open_ = call.outer;
  if (results == nullptr) {
    call.operation.reset();
  } else if (call.operation && counts_->effects != call.effects_before) {
    call.operation.reset();
    call.why_kept = policy_.attr("EFFECTS");
  }
  for (OpenCall::Target& target : call.targets) {
    finish_write(call, target);
  }
  if (results != nullptr && !call.op->is_view) {
    previous_op_ = call.op;
    previous_bytes_ = 0;
    int index = 0;
    for_each_result(*results, [&](const c10::IValue& result) {
      if (result.isTensor() && result.toTensor().defined() && is_plain(result.toTensor())) {
        note_result(call, result.toTensor(), index);
      }
      ++index;
    });
  }
  for (const auto& value : call.saved_results) {
    if (value->result == Value::kUnknownResult) {
      value->operation.reset();
      value->why_kept = foreign_;
    }
  }
  if (call.operation && call.operation->repeat) {
    py::object& repeat = call.operation->repeat;
    const bool has_result = !results->empty() && (*results)[0].isTensor();
    const py::object first = has_result ? py::cast((*results)[0].toTensor()) : py::none();
    repeat = null_if_none(call_method(policy_, "after_call", repeat, first));
  }
  if (results != nullptr) {
    settle_costs(call);
  }
}

void Recorder::finish_write(OpenCall& call, OpenCall::Target& target) {
  if (std::exchange(target.is_done, true)) {
    return;
  }
  Memory& memory = storages_.of(target.storage);
  // Below a dispatch mode, the version rises only after this call has ended.
  memory.version = std::max({memory.version + 1, target.version + 1, version_of(target.tensor)});
  if (target.storage.nbytes() != target.nbytes && !memory.is_input && !memory.saved.lock()) {
    counts_->ledger.add(target.storage, counts_->ledger.remove(target.storage, Sites::kSmall));
  }
  if (call.op->is_view) {
    // This is how a tensor that has been loaded or received gets its memory.
    if (is_plain(target.tensor) && !storages_.find(target.tensor.storage())) {
      const c10::Storage& loaded = target.tensor.storage();
      count_result(storages_.of(loaded), loaded, call.op);
    }
    return;
  }
  if (!call.operation || target.slot < 0) {
    memory.set_unknown(target.storage, call.why_kept);
    return;
  }
  const py::object contents = std::exchange(memory.contents, {});
  memory.set_unknown(target.storage, foreign_);  // This holds if the policy fails.
  if (contents && call.operation->call->slots[target.slot].access == Access::kUpdate) {
    memory.contents = null_if_none(call_method(contents, "after_write", target.tensor));
  }
  memory.set_value(
      c10::make_intrusive<Value>(target.storage.nbytes(), call.operation, ~target.slot));
}

void Recorder::note_result(OpenCall& call, const at::Tensor& tensor, int index) {
  const c10::Storage& storage = tensor.storage();
  Memory* memory = storages_.find(storage);
  auto value = memory ? memory->owned : c10::intrusive_ptr<Value>();
  if (value && value->result == Value::kUnknownResult && value->operation == call.operation) {
    value->result = index;
    call.result_bytes += value->nbytes;
  } else if (memory &&
             (memory->serial < call.first_serial || (call.operation && !memory->is_input))) {
    return;  // It is an alias of an input, or one of autograd's own calls has made it.
  } else {
    if (!memory || memory->is_input) {
      memory = &storages_.of(storage);
      memory->is_input = false;
      count_result(*memory, storage, call.op);
    }
    const bool is_in_function = !c10::AutogradState::get_tls_state().get_fw_grad_mode();
    memory->is_from_function = is_in_function;
    call.result_bytes += static_cast<int64_t>(storage.nbytes());
    if (!call.operation) {
      memory->gradient_since = counts_->operators;  // It shares the next operation's position.
      memory->set_unknown(storage, call.why_kept);
      return;
    }
    memory->contents = is_in_function ? call.op->contents_in_function : call.op->contents;
    value = c10::make_intrusive<Value>(storage.nbytes(), call.operation, index);
    memory->set_value(value);
  }
  const bool has_gaps = call.op->leaves_gaps && may_have_gaps(call, tensor, index);
  value->is_incomplete |= index == 0 && has_gaps;
  value->is_workspace = index > 0 && (call.op->has_workspace || has_gaps);
  call.workspace_bytes += value->is_workspace ? value->nbytes : 0;
  memory->version = version_of(tensor);
  previous_bytes_ += value->nbytes;
}

// A place in the program is recognised by the operators around it and the size of a result.
int64_t Recorder::bytes_in_use(const TensorArguments& tensors) {
  int64_t most = previous_bytes_;
  for (const TensorArgument& argument : tensors) {
    const Memory* memory =
        is_plain(argument.tensor) ? storages_.find(argument.tensor.storage()) : nullptr;
    const auto value = memory ? memory->value.lock() : c10::intrusive_ptr<Value>();
    if (value && value->position() >= cut_position_) {
      most = std::max(most, value->nbytes);
    }
  }
  return most;
}

int64_t Recorder::context_of(const Operator& op) const {
  return static_cast<int64_t>(c10::get_hash(&op, previous_op_, previous_bytes_));
}

std::pair<std::vector<int64_t>, std::vector<int64_t>> Recorder::history(size_t length) {
  if (contexts_.size() > length) {
    const auto excess = static_cast<ptrdiff_t>(contexts_.size() - length);
    contexts_.erase(contexts_.begin(), contexts_.begin() + excess);
    changes_.erase(changes_.begin(), changes_.begin() + excess);
  }
  return {contexts_, changes_};
}

void Recorder::cut() {
  previous_cut_position_ = std::exchange(cut_position_, counts_->operators);
  pool_.claim(counts_->most_saved);
}

c10::intrusive_ptr<Value> Recorder::value_of(const at::Tensor& tensor) {
  return is_plain(tensor) ? checked(tensor).current(tensor.storage()) : c10::intrusive_ptr<Value>();
}

py::object Recorder::contents_of(const at::Tensor& tensor) {
  return none_if_null(checked(tensor).contents);
}

void Recorder::set_contents(const at::Tensor& tensor, py::object contents) {
  Memory& memory = checked(tensor);
  memory.contents = null_if_none(std::move(contents));
  if (const auto saved = memory.saved.lock(); saved && memory.contents) {
    saved_->expect_unseen_writes(*saved);
  }
}

void Recorder::set_unknown(const at::Tensor& tensor, py::object why) {
  checked(tensor).set_unknown(tensor.storage(), std::move(why));
}

void Recorder::disown(const at::Tensor& tensor) {
  if (const std::unique_ptr<Memory> memory = storages_.take(tensor.storage())) {
    if (const auto saved = memory->saved.lock()) {
      saved_->exempt(policy_, *saved);
    }
    counts_->ledger.remove(tensor.storage(), 0);
  }
}

void Recorder::defer(std::exception_ptr error) {
  if (deferred_) {
    return;
  }
  deferred_ = std::move(error);
  // Without grad, no hook may be called for a long time, and an interrupt must not wait for one.
  if (is_interrupt(deferred_) && Py_AddPendingCall(&raise_interrupt, this) == 0) {
    c10::raw::intrusive_ptr::incref(this);
  }
}

int Recorder::raise_interrupt(void* recorder) {
  const auto self = c10::intrusive_ptr<Recorder>::reclaim(static_cast<Recorder*>(recorder));
  try {
    if (is_interrupt(self->deferred_)) {
      self->raise_deferred();
    }
    return 0;
  } catch (py::error_already_set& interrupt) {
    interrupt.restore();
    return -1;
  }
}

void Recorder::raise_deferred() {
  if (deferred_) {
    std::rethrow_exception(std::exchange(deferred_, nullptr));
  }
}

void Recorder::close() {
  storages_.clear();
  calls_.clear();
  gradients_.finish();
  is_closed_ = true;
  pool_.claim(counts_->most_saved);
  raise_deferred();
  saved_->settle(policy_);
}

}  // namespace checkpointing
