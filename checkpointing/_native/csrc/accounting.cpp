// The part of the recorder that counts what each call costs in time and in memory.
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

#include "recorder.h"

namespace checkpointing {
namespace {

// The gradient with respect to a view is first made for all of its base.
int64_t gradient_bytes(const at::Tensor& tensor) {
  const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
  return std::max(tensor.numel(), base.numel()) * static_cast<int64_t>(tensor.itemsize());
}

}  // namespace

// Notes the gradients that the call's node will make.
void Recorder::account_for(OpenCall& call, const TensorArguments& tensors) {
  const int64_t position = counts_->operators;
  int64_t made = 0, earliest = position;
  for (const TensorArgument& argument : tensors) {
    const at::Tensor& tensor = argument.tensor;
    if (!tensor.requires_grad()) {
      continue;
    }
    Memory& memory = storages_.of(tensor.storage());
    if (memory.is_from_function && c10::GradMode::is_enabled()) {
      memory.is_from_function = false;
      call_method(policy_, "note_function", tensor);
    }
    const int64_t nbytes = gradient_bytes(tensor);
    made += call.op->gathers ? static_cast<int64_t>(tensor.nbytes()) : nbytes;
    if (const int64_t since = std::exchange(memory.gradient_since, position); since >= 0) {
      earliest = std::min(earliest, since);
      // The views that several gathers give it are summed in memory of its own.
      const bool is_a_view = call.op->gathers && (memory.gathers < 2 || tensor.is_view());
      gradients_.add_wait(since, position, is_a_view ? 0 : nbytes);
      if (memory.is_input && tensor.is_view()) {  // Autograd does not add to a view in place.
        gradients_.add_sum(since, nbytes);
      }
    }
  }
  if (call.op->gathers) {  // Each input gets a view of one gradient, which waits for the last.
    gradients_.add_wait(earliest, position, made);
  }
  if (made > 0) {
    call.gradient_bytes = call.op->gathers ? 0 : made;
  }
  call.position = position;
}

void Recorder::make_room_for(const OpenCall& call) {
  if (call.outer != nullptr || call.op->is_view) {
    return;
  }
  counts_->ledger.sweep_young();
  const int64_t incoming = call.estimate ? call.estimate->results + call.estimate->scratch : 0;
  if (counts_->in_memory() + incoming > counts_->due_bytes) {
    call_method(policy_, "make_room", incoming);
  }
}

void Recorder::count_result(Memory& memory, const c10::Storage& storage, const Operator* op) {
  memory.gradient_since = memory.last_whole_use = latest_position();
  counts_->ledger.add(storage, sites_.of(policy_, op, storage.nbytes()));
}

// The call has ended, so its results are known, and so is which of its inputs autograd has saved.
void Recorder::settle_costs(OpenCall& call) {
  Estimate* estimate = call.estimate.get();
  counts_->note_peak(estimate ? estimate->scratch : 0, latest_position());
  if (estimate == nullptr) {
    return;
  }
  estimate->results = call.result_bytes;
  if (call.gradient_bytes) {
    gradients_.add_node(call.position, call.result_bytes - call.workspace_bytes,
                        *call.gradient_bytes + estimate->backward_scratch);
  }
  if (Operation* operation = call.operation.get()) {
    const py::object& repeat = operation->repeat;
    const float drawing = repeat ? repeat.attr("share_of_cost").cast<float>() : 1;
    operation->own_cost = drawing * estimate->cost;
    operation->cost = operation->cost_now(0);
    counts_->cost += estimate->cost;
  }
}

bool Recorder::has_made(const at::Tensor& tensor) {
  const Memory* memory = is_plain(tensor) ? storages_.find(tensor.storage()) : nullptr;
  return memory && !memory->is_input;
}

}  // namespace checkpointing
