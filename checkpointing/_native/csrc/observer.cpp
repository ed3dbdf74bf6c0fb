#include "observer.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>

#include <algorithm>

namespace checkpointing {
namespace {

// Which calls inside an open call are recorded in their own right.
enum class Nested : uint8_t {
  kAll,            // No call is open.
  kAboveAutograd,  // Those that autograd makes, such as the clone that `mul_` saves.
  kNone,           // Autograd has no part in the open call, so all are its kernel's.
};

struct ThreadState {
  // It owns a reference. A smart pointer would release that without the GIL when the thread ends.
  Recorder* recorder = nullptr;
  at::CallbackHandle handle = at::INVALID_CALLBACK_HANDLE;
  bool was_enabled = false;
  Nested nested = Nested::kAll;
  SaveSite site;
  OpenCall* opaque = nullptr;  // The innermost opaque call, whose kernel's own calls are watched.
};
thread_local ThreadState this_thread;

// One observed call or range, and what to restore when it ends.
struct Frame final : at::ObserverContext {
  const ThreadState* thread = &this_thread;
  Nested outer_nested = this_thread.nested;
  SaveSite outer_site = this_thread.site;
  OpenCall* outer_opaque = this_thread.opaque;
  size_t workspace_returns = 0;  // This is set for a watched call that returns a workspace.
  int exceptions = std::uncaught_exceptions();
  c10::intrusive_ptr<Recorder>
      recorder;  // This and `call` are set for a call that the recorder sees.
  std::optional<OpenCall> call;
};

// PyTorch would log an exception from a callback and carry on.
template <class Work>
void with_gil_and_deferred_errors(Recorder& recorder, Work&& work) {
  py::gil_scoped_acquire gil;
  py::error_scope pending_error;
  try {
    work();
  } catch (...) {
    recorder.defer(std::current_exception());
  }
}

// An opaque call is repeated as a whole, which is wrong if its kernel has an effect of its own.
std::unique_ptr<Frame> watch(const Operator& op, c10::ArrayRef<c10::IValue> arguments) {
  const auto is_generator = [](const c10::IValue& argument) { return argument.isGenerator(); };
  if (op.has_effects || (op.is_random && std::ranges::any_of(arguments, is_generator))) {
    this_thread.recorder->note_effect();
  }
  if (!op.has_workspace) {
    return nullptr;
  }
  auto frame = std::make_unique<Frame>();
  frame->workspace_returns = op.returns;
  return frame;
}

void note_workspaces(const Frame& frame, c10::ArrayRef<c10::IValue> outputs) {
  if (frame.workspace_returns == 0 || outputs.size() < frame.workspace_returns) {
    return;
  }
  for (const c10::IValue& result : outputs.slice(outputs.size() - frame.workspace_returns + 1)) {
    if (result.isTensor() && result.toTensor().has_storage()) {
      frame.outer_opaque->workspaces.push_back(result.toTensor().storage().getWeakStorageImpl());
    }
  }
}

std::unique_ptr<at::ObserverContext> on_start(const at::RecordFunction& observed) {
  ThreadState& thread = this_thread;
  if (thread.recorder == nullptr || Unobserved::is_active()) {
    return nullptr;
  }
  const auto local = c10::impl::tls_local_dispatch_key_set();
  const bool is_in_a_kernel = thread.nested == Nested::kNone ||
                              (thread.nested == Nested::kAboveAutograd &&
                               local.excluded_.has(c10::DispatchKey::AutogradFunctionality));
  if (is_in_a_kernel && thread.opaque == nullptr) {
    return nullptr;
  }
  const Operator* op = nullptr;
  try {
    op = operator_of(observed);
  } catch (...) {
    with_gil_and_deferred_errors(*thread.recorder, [] { throw; });
  }
  if (is_in_a_kernel) {
    return op ? watch(*op, observed.inputs()) : nullptr;
  }
  if (op && op->is_view && op->written.empty()) {
    return nullptr;
  }
  auto frame = std::make_unique<Frame>();
  thread.site = {at::sequence_number::peek(), /*is_function=*/op == nullptr};
  if (op == nullptr) {
    return frame;
  }
  // A boxed call, as TorchScript makes, shows the interpreter's whole stack.
  const auto arguments = observed.inputs().slice(observed.inputs().size() - op->arguments);
  const auto keys = dispatch_keys(arguments);
  if (op->dispatches_again(keys)) {
    return frame;
  }
  const bool has_autograd = keys.has_any(c10::autograd_dispatch_keyset);
  thread.nested = has_autograd ? Nested::kAboveAutograd : Nested::kNone;
  with_gil_and_deferred_errors(*thread.recorder, [&] {
    TensorArguments tensors = tensors_among(*op, arguments);
    frame->recorder = c10::intrusive_ptr<Recorder>::reclaim_copy(thread.recorder);
    frame->call.emplace().op = op;
    // A checkpointed loop is repeated as a whole too, so any custom operator is watched.
    thread.opaque = op->is_opaque || op->why_kept ? &*frame->call : nullptr;
    frame->recorder->begin(*frame->call, arguments, std::move(tensors));
  });
  return frame;
}

void on_end(const at::RecordFunction& observed, at::ObserverContext* context) {
  auto* frame = static_cast<Frame*>(context);
  if (frame == nullptr || frame->thread != &this_thread) {  // A range may end on another thread.
    return;
  }
  this_thread.site = frame->outer_site;
  if (!frame->call) {
    note_workspaces(*frame, observed.outputs());
    return;
  }
  this_thread.opaque = frame->outer_opaque;
  this_thread.nested = frame->outer_nested;
  py::gil_scoped_acquire gil;
  with_gil_and_deferred_errors(*frame->recorder, [&] {
    const c10::ArrayRef outputs(observed.outputs());
    const size_t count = frame->call->op->returns;
    if (std::uncaught_exceptions() > frame->exceptions || outputs.size() < count) {
      frame->recorder->end(*frame->call, nullptr);
    } else {
      const auto results = outputs.slice(outputs.size() - count);
      frame->recorder->end(*frame->call, &results);
    }
  });
  frame->call.reset();
  frame->recorder.reset();
}

}  // namespace

void start_observing(c10::intrusive_ptr<Recorder> recorder) {
  ThreadState& thread = this_thread;
  TORCH_CHECK(thread.recorder == nullptr, "This thread already has a recorder.");
  thread.handle = at::addThreadLocalCallback(at::RecordFunctionCallback(on_start, on_end)
                                                 .needsInputs(true)
                                                 .needsOutputs(true)
                                                 .scopes({at::RecordScope::FUNCTION}));
  thread.was_enabled = at::isRecordFunctionEnabled();
  at::enableRecordFunction(true);
  thread.site = {};
  thread.opaque = nullptr;
  thread.recorder = recorder.release();
}

void stop_observing(const Recorder& recorder) {
  ThreadState& thread = this_thread;
  if (thread.recorder == &recorder) {
    at::removeCallback(thread.handle);
    at::enableRecordFunction(thread.was_enabled);
    c10::intrusive_ptr<Recorder>::reclaim(std::exchange(thread.recorder, nullptr));
  }
}

const SaveSite* save_site(const Recorder& recorder) {
  return this_thread.recorder == &recorder && !Unobserved::is_active() ? &this_thread.site
                                                                       : nullptr;
}

bool has_callbacks() { return at::hasThreadLocalCallbacks(); }

}  // namespace checkpointing
