// Records one region of one thread, and provides its saved-tensor hooks.
#pragma once

#include <c10/core/Stream.h>

#include <exception>
#include <memory>

#include "estimates.h"
#include "gradients.h"
#include "packed.h"
#include "pool.h"
#include "replay.h"
#include "storages.h"

namespace checkpointing {

// A call that has started and not ended. The observer sees it above autograd, so autograd's own
// calls and saves happen inside it.
struct OpenCall {
  struct Target {
    at::Tensor tensor;
    c10::Storage storage;
    int64_t version;
    size_t nbytes;
    int slot = -1;  // This stays negative if a replay will not give the new contents.
    bool is_done = false;
  };

  const Operator* op = nullptr;
  OpenCall* outer = nullptr;
  c10::intrusive_ptr<Operation> operation;  // This is null if the call is not recorded.
  py::object why_kept;                      // This then says why.
  c10::intrusive_ptr<Estimate> estimate;    // This is null if a tensor is not plain.
  int64_t position = 0;
  int64_t result_bytes = 0;
  int64_t workspace_bytes = 0;            // The part of those that gets no gradient.
  std::optional<int64_t> gradient_bytes;  // What its node will make, if it has one.
  c10::SmallVector<Target, 1> targets;
  c10::SmallVector<c10::intrusive_ptr<Value>, 2> saved_results;
  int64_t effects_before = 0;
  // The storages that its kernel has got from other operators as workspaces.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> workspaces;
  int64_t first_serial = std::numeric_limits<int64_t>::max();  // Later storages are its own.
};

// Where the observer finds the program when autograd saves a tensor.
struct SaveSite {
  uint64_t first_node = 0;   // Nodes from this number on belong to the innermost open call.
  bool is_function = false;  // That call is a custom Function's.
};

class Recorder final : public c10::intrusive_ptr_target {
 public:
  Recorder(py::object policy, std::shared_ptr<Counts> counts, bool verify);

  // The observer calls these around each operator. `results` is null if the operator has failed.
  void begin(OpenCall& call, c10::ArrayRef<c10::IValue> arguments, TensorArguments tensors);
  void end(OpenCall& call, const c10::ArrayRef<c10::IValue>* results);
  // An opaque operator's kernel has made a call that must never be repeated.
  void note_effect() { ++counts_->effects; }
  // An observer cannot fail, so its error waits for the next hook or for the end of the region.
  void defer(std::exception_ptr error);

  // `_native/protocol.py` documents the rest. Only the thread that is recorded gives a `site`.
  void introduce(const at::Tensor& tensor);
  py::object pack(py::handle object, const SaveSite* site);
  py::object unpack(py::handle object, bool checks_version, bool is_recording);
  py::object identity(py::handle object) const;
  at::Tensor revive(py::handle object, const at::Tensor& tensor);
  void close();
  void cut();
  void sever(int64_t position) { storages_.sweep(position); }
  void drop(int64_t allowance, Span spared) { saved_->drop(policy_, allowance, spared); }
  void offload(int64_t nbytes, int least_price, Span spared) {
    saved_->offload(policy_, nbytes, least_price, spared);
  }
  void keep_within(Span span, const py::object& why) { saved_->keep_within(policy_, span, why); }
  const SavedStorages& saved() const { return *saved_; }
  const Gradients& gradients() const { return gradients_; }
  bool has_made(const at::Tensor& tensor);
  std::pair<std::vector<int64_t>, std::vector<int64_t>> history(size_t length);
  bool is_in_a_call() const { return open_ != nullptr; }
  c10::intrusive_ptr<Value> value_of(const at::Tensor& tensor);
  py::object contents_of(const at::Tensor& tensor);
  void set_contents(const at::Tensor& tensor, py::object contents);
  void set_unknown(const at::Tensor& tensor, py::object why);
  void disown(const at::Tensor& tensor);
  std::unique_ptr<Replay> plan_replay(py::handle object, Span span, int64_t first_total);

  py::object why_paused;
  std::vector<py::object> kept_operators;

 private:
  void raise_deferred();
  static int raise_interrupt(void* recorder);
  int64_t context_of(const Operator& op) const;
  int64_t bytes_in_use(const TensorArguments& tensors);  // See `Policy.on_due`.
  void note_streams(c10::ArrayRef<c10::IValue> arguments, const TensorArguments& tensors);
  void find_targets(OpenCall& call, const TensorArguments& tensors);
  py::object why_not_recorded(const Operator& op, c10::ArrayRef<c10::IValue> arguments,
                              TensorArguments& tensors);
  void record(OpenCall& call, c10::ArrayRef<c10::IValue> arguments, TensorArguments& tensors);
  c10::intrusive_ptr<Value> read(TensorArgument& argument, const Operation& operation);
  void store_if_needed(const at::Tensor& tensor, Memory& memory,
                       const c10::intrusive_ptr<Value>& value);
  bool is_newly_kept(const at::Tensor& tensor);
  bool uses_a_buffer(const at::Tensor& tensor, Memory& memory, bool writes);
  Memory& checked(const at::Tensor& tensor);
  void before_write(Memory& memory);
  void finish_write(OpenCall& call, OpenCall::Target& target);
  void note_result(OpenCall& call, const at::Tensor& tensor, int index);
  void account_for(OpenCall& call, const TensorArguments& tensors);
  void make_room_for(const OpenCall& call);
  void settle_costs(OpenCall& call);
  void count_result(Memory& memory, const c10::Storage& storage, const Operator* op);
  py::object pack_unusual(py::handle object, const SaveSite* site, bool is_output);
  c10::intrusive_ptr<Saved> saved_for(const at::Tensor& tensor);
  int64_t latest_position() const { return std::max(cut_position_, counts_->operators - 1); }

  PoolLease pool_;
  py::object policy_;
  py::object foreign_;  // The reason for keeping what something other than an operator has written.
  std::shared_ptr<Counts> counts_;
  c10::intrusive_ptr<SavedStorages> saved_;
  Storages storages_;
  Interned<Call> calls_;
  Estimates estimates_;
  Gradients gradients_;
  Sites sites_;
  bool is_closed_ = false;
  OpenCall* open_ = nullptr;  // The innermost one.
  std::exception_ptr deferred_;
  std::vector<c10::Stream> streams_;
  int64_t cut_position_ = 0;
  int64_t previous_cut_position_ = 0;
  // For each of the latest operations, its context and how the bytes in use change just before it.
  std::vector<int64_t> contexts_;
  std::vector<int64_t> changes_{0};
  const Operator* previous_op_ = nullptr;
  int64_t previous_bytes_ = 0;
};

}  // namespace checkpointing
