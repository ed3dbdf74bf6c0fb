#include "accesses.h"

#include <vector>

#include "blanks.h"
#include "calls.h"

namespace checkpointing {
namespace accesses {
namespace {

struct ThreadState {
  std::vector<AccessObserver*> observers;
  at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  bool was_enabled = false;
  // The call of one of ATen's operators that is running. Its schema covers the calls that it makes
  // in turn. Those are most of all calls, so from the first one on, the callback is switched off
  // until it ends. Switching takes longer than a callback, and many operators make no call.
  const at::RecordFunction* open_call = nullptr;
  bool makes_storages = false;
  bool is_blank = false;
  bool copies_a_blank = false;
  bool is_switched_off = false;
};

thread_local ThreadState this_thread;

const c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  return tensor.defined() ? tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl()
                          : nullptr;
}

void switch_off(ThreadState& thread) {
  thread.is_switched_off = true;
  at::disableCallback(thread.handle);
}

void note_reads(AccessObserver& observer, c10::ArrayRef<c10::IValue> arguments) {
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor()) {
      const at::Tensor& tensor = argument.toTensor();
      if (tensor.defined() && !tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
        observer.note(tensor, /*reads=*/true, /*writes=*/false);
      }
    } else if (argument.isList() && !argument.isIntList()) {
      note_reads(observer, argument.toListRef());
    }
  }
}

void note_arguments(ThreadState& thread, const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  if (op.written.empty() && op.statistics.empty()) {
    for (AccessObserver* observer : thread.observers) {
      note_reads(*observer, arguments);
    }
    return;
  }
  const TensorArguments tensors = tensors_among(op, arguments);
  for (AccessObserver* observer : thread.observers) {
    // Reads come first, since one call may read the storage that it overwrites.
    for (const TensorArgument& argument : tensors) {
      if (argument.access == Access::kRead) {
        observer->note(argument.tensor, /*reads=*/true, /*writes=*/false);
      }
    }
    for (const TensorArgument& argument : tensors) {
      if (argument.access != Access::kRead) {
        observer->note(argument.tensor, /*reads=*/!op.overwrites, /*writes=*/true);
        if (op.overwrites) {
          observer->note_filled(argument.tensor);
        }
      }
    }
  }
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& observed) {
  ThreadState& thread = this_thread;
  if (thread.open_call != nullptr) {
    switch_off(thread);
    return nullptr;
  }
  if (thread.observers.empty() || Unobserved::is_active()) {
    return nullptr;
  }
  const Operator* op = operator_of(observed);
  if (op == nullptr) {
    return nullptr;
  }
  const auto arguments = observed.inputs().slice(observed.inputs().size() - op->arguments);
  const bool is_only_a_view = op->is_view && op->written.empty() && !op->reads_a_number;
  // A composite view, such as `reshape`, may make a copy.
  if (is_only_a_view ? op->is_composite : op->unwraps(dispatch_keys(arguments))) {
    return nullptr;
  }
  if (!is_only_a_view) {
    note_arguments(thread, *op, arguments);
  } else if (std::string_view(observed.name()) == "aten::lift_fresh") {
    mark_filled(arguments[0].toTensor());  // `torch.tensor` has filled it with no operator.
  }
  // A custom operator's kernel may write to a tensor that it was not given, so it is looked into.
  if (op->is_builtin) {
    thread.open_call = &observed;
    thread.makes_storages = !is_only_a_view;
    thread.is_blank = op->is_blank;
    thread.copies_a_blank = copies_a_blank(observed.name(), arguments);
    if (op->is_composite) {
      switch_off(thread);
    }
  }
  return nullptr;
}

void on_end(const at::RecordFunction& observed, at::ObserverContext* /*context*/) {
  ThreadState& thread = this_thread;
  if (thread.open_call != &observed) {
    return;
  }
  thread.open_call = nullptr;
  if (std::exchange(thread.is_switched_off, false)) {
    at::reenableCallback(thread.handle);
  }
  if (thread.makes_storages) {
    for_each_result(observed.outputs(), [&](const c10::IValue& result) {
      if ((thread.is_blank || thread.copies_a_blank) && result.isTensor()) {
        mark_blank(result.toTensor());
      }
      for (AccessObserver* observer : thread.observers) {
        if (result.isTensor()) {
          observer->note_result(result.toTensor());
          if (thread.is_blank) {
            observer->note_blank(result.toTensor());
          }
        }
      }
    });
  }
}

}  // namespace
}  // namespace accesses

void AccessObserver::start(py::object listener) {
  accesses::ThreadState& thread = accesses::this_thread;
  if (thread.observers.empty()) {
    thread.handle =
        at::addThreadLocalCallback(at::RecordFunctionCallback(accesses::on_start, accesses::on_end)
                                       .needsInputs(true)
                                       .needsOutputs(true)
                                       .scopes({at::RecordScope::FUNCTION}));
    thread.was_enabled = at::isRecordFunctionEnabled();
    at::enableRecordFunction(true);
  }
  listener_ = std::move(listener);
  thread.observers.push_back(this);
}

void AccessObserver::stop() {
  accesses::ThreadState& thread = accesses::this_thread;
  if (std::erase(thread.observers, this) && thread.observers.empty()) {
    at::removeCallback(thread.handle);
    at::enableRecordFunction(thread.was_enabled);
  }
  listener_ = py::object();
  if (error_) {
    std::rethrow_exception(std::exchange(error_, nullptr));
  }
}

void AccessObserver::ignore(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = accesses::storage_of(tensor);
  if (storage != nullptr && tensor.nbytes() >= storage->nbytes()) {
    seen_[storage] = kRead | kWritten;
  }
}

void AccessObserver::note_blank(const at::Tensor& tensor) {
  const c10::StorageImpl* storage = accesses::storage_of(tensor);
  if (storage != nullptr && storage->sym_nbytes() > kLiteralBytes) {
    latest_blank_ = storage;
    ++blanks;
  }
}

void AccessObserver::note_filled(const at::Tensor& tensor) {
  mark_filled(tensor);
  const c10::StorageImpl* storage = accesses::storage_of(tensor);
  if (storage != nullptr && storage == latest_blank_ && tensor.nbytes() >= storage->nbytes()) {
    latest_blank_ = nullptr;
    --blanks;
  }
}

void AccessObserver::note_result(const at::Tensor& tensor) {
  // A result may lie on an argument's storage, and then that has its entry already.
  seen_.emplace(accesses::storage_of(tensor), kRead | kWritten);
}

void AccessObserver::note(const at::Tensor& tensor, bool reads, bool writes) {
  const uint8_t access = (reads ? kRead : 0) | (writes ? kWritten : 0);
  const c10::StorageImpl* storage = accesses::storage_of(tensor);
  if ((seen_[storage] & access) == access || Unobserved::is_active()) {
    return;
  }
  py::gil_scoped_acquire gil;
  py::error_scope pending_error;
  try {
    Unobserved unobserved;
    if (!listener_(tensor, reads, writes).cast<bool>()) {
      seen_[storage] |= access;
    }
  } catch (...) {
    error_ = error_ ? error_ : std::current_exception();
  }
}

}  // namespace checkpointing
