// Computes dropped storages again, by running the recorded operations that lead to them.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <array>
#include <set>
#include <vector>

#include "saved.h"

namespace checkpointing {

class Replay {
 public:
  // Those among `wanted` that are not dropped are ignored.
  Replay(py::object policy, std::shared_ptr<Counts> counts,
         const std::vector<c10::intrusive_ptr<Saved>>& wanted);

  // For each operation, the bytes that autograd had saved before it.
  std::vector<int64_t> running_totals() const;

  std::vector<int64_t> positions() const;

  // For each operation, the size of the state that a cut just before it would store.
  std::vector<int64_t> crossing_bytes() const;

  // The most bytes that it adds at any time, those that it restores, the most that it adds beside
  // those, and the largest storage that it restores.
  std::array<int64_t, 4> sizes() const;

  // Restores the wanted storages. Before each operation whose index is in `cuts`, the policy is
  // given the values in use.
  void run(const std::set<int>& cuts);

  // Those of the restored storages that are on an accelerator.
  const std::vector<at::Tensor>& restored_on_devices() const { return restored_on_devices_; }

 private:
  // One value that is wanted, or that an operation of this replay reads.
  struct Needed {
    c10::intrusive_ptr<Value> value;
    c10::intrusive_ptr<Saved> wanted;
    py::object stored;  // It is loaded from this, or is in memory already, or else is computed.
    c10::Storage storage;
    int last_use = -1;  // The index of the last step that reads it.
    bool is_computed = false;
    bool is_borrowed = false;  // Something else holds its storage, which must stay as it is.
  };

  struct Step {
    c10::intrusive_ptr<Operation> operation;
    c10::SmallVector<int, 2> results;  // These are indices of `needed_`.
  };

  int need(const c10::intrusive_ptr<Value>& value);
  Needed& needed(const Value* value) { return needed_[indices_.at(value)]; }
  void load(Needed& source);
  void restore(Needed& made, const c10::intrusive_ptr<Saved>& saved, const Operator* op);
  void store_state(int index);
  void run_step(int index);
  c10::SmallVector<at::Tensor, 4> inputs_of(int index);
  c10::SmallVector<c10::Storage, 4> call(const Operation& operation, torch::jit::Stack stack);

  py::object policy_;
  std::shared_ptr<Counts> counts_;
  std::vector<Needed> needed_;
  ska::flat_hash_map<const Value*, int> indices_;
  std::vector<Step> steps_;  // These are in their original order.
  py::handle flags_;         // The flags that are in force.
  std::vector<at::Tensor> restored_on_devices_;
};

}  // namespace checkpointing
