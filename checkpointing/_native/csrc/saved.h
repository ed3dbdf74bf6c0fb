// What autograd has saved, and how its memory is dropped.
//
// The invariant that makes this exact: the tape holds the very tensor that autograd would hold, and
// drops a storage only when nothing else refers to it. Until then every write and every assignment
// to `.data` reaches backward as it does plainly, and afterwards there can be none.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <variant>
#include <vector>

#include "record.h"
#include "sites.h"
#include "sketch.h"

namespace checkpointing {

class SavedStorages;

using Span = std::pair<int64_t, int64_t>;  // The first and the last of some positions.

// One tensor that autograd has saved, perhaps several times.
struct SavedTensor final : c10::intrusive_ptr_target, SmallObject {
  void release_resources() override;

  int64_t version() const {
    return tensor.defined() ? version_of(tensor) : counter.current_version();
  }

  // The tensor itself, or its equal on the storage of `saved`, which must be in memory.
  at::Tensor get() const;

  c10::intrusive_ptr<Saved> saved;  // This is null for a tensor from outside the region.
  at::Tensor tensor;                // This is undefined once the program has let go of it.
  c10::intrusive_ptr<View> view;    // This and the next two then take its place.
  int64_t offset = 0;
  c10::VariableVersion counter;
  py::object identity;  // The class and the attributes of a tensor that a custom Function saved.
};

// One storage that autograd has saved, perhaps several times. As in plain autograd it stands for
// the storage and not for one version of it, so `value` follows later writes.
struct Saved final : c10::intrusive_ptr_target, SmallObject {
  enum class State : uint8_t {
    kResident,  // It waits for its turn to be dropped.
    kShared,    // Its turn has come, but the program or a stored value still holds the memory.
    kDropped,
    kKept,  // It cannot be computed again.
  };

  ~Saved() override { release_resources(); }
  void release_resources() override;

  void follow(c10::intrusive_ptr<Value> next);

  // The cost of computing it again for each of its bytes, as twice its binary logarithm.
  int price() const;

  bool is_in(Span span) const { return span.first <= position && position <= span.second; }

  // Whether a replay may read it in place of computing its value.
  bool is_source() const;

  c10::intrusive_ptr<SavedStorages> owner;
  c10::intrusive_ptr<Value> value;
  c10::Storage storage;  // This is null exactly while it is dropped.
  c10::SmallVector<c10::weak_intrusive_ptr<SavedTensor>, 2>
      tensors;  // Those that still hold a tensor.
  // The contents when they were last looked at. The policy sketches an accelerator's.
  std::variant<std::monostate, HostSketch, py::object> sketch;
  Saved* earlier = nullptr;  // The owner's list, in the order of the first saves.
  Saved* later = nullptr;
  int64_t nbytes = 0;
  int64_t position = 0;       // The latest operation at the first save.
  int64_t running_total = 0;  // The bytes that had been saved by then, with its own.
  c10::ScalarType dtype = c10::kByte;
  State state = State::kDropped;
  bool is_exposed = false;  // Something other than an operator has had the chance to write to it.
  int site = Sites::kCopy;
};

// All the storages that autograd has saved in one region.
class SavedStorages final : public c10::intrusive_ptr_target {
 public:
  SavedStorages(std::shared_ptr<Counts> counts, bool verify)
      : counts_(std::move(counts)), verify_(verify) {}

  c10::intrusive_ptr<Saved> add(const at::Tensor& tensor, c10::intrusive_ptr<Value> value,
                                int64_t position);

  // `extension.pyi` documents these as methods of the recorder.
  void drop(py::handle policy, int64_t allowance, Span spared);
  void offload(py::handle policy, int64_t nbytes, int least_price, Span spared);
  void keep_within(py::handle policy, Span span, const py::object& why);
  std::vector<int64_t> bytes_since_each(const std::vector<int64_t>& positions) const;
  std::pair<std::map<int, int64_t>, int64_t> bytes_by_price() const;

  // Those that were first saved within that span, and after that running total. The search begins
  // at `near`.
  std::vector<c10::intrusive_ptr<Saved>> within(Span span, int64_t first_total,
                                                Saved* near = nullptr) const;

  // Lets go of the tensors that the program has let go of, and reports what has to be kept.
  void settle(py::handle policy);

  // It has turned out to be a weight, so it stays as it is and is no longer counted.
  void exempt(py::handle policy, Saved& saved);

  // Sketches a CPU storage before someone else can write to it, so that it is kept if it changes.
  // An accelerator would have to be waited for, so there verification refuses the replay instead.
  void expect_unseen_writes(Saved& saved) const;

  // Verifies what a replay has made, and puts it in place. `op` is null if it was only loaded.
  void restore(py::handle policy, const c10::intrusive_ptr<Saved>& saved, c10::Storage storage,
               const Operator* op);

 private:
  friend struct Saved;
  using Queue = std::deque<c10::weak_intrusive_ptr<Saved>>;

  void set_state(Saved& saved, Saved::State state);
  void make_resident(const c10::intrusive_ptr<Saved>& saved);
  void sort_by_price();
  static void take_from(Queue& queue, Span spared, const std::function<bool()>& is_enough,
                        const std::function<bool(const c10::intrusive_ptr<Saved>&)>& take);
  void try_to_drop(py::handle policy, const c10::intrusive_ptr<Saved>& saved,
                   bool offloads = false);
  void drop_siblings(py::handle policy, Saved& dropped);
  void retry_shared(py::handle policy);
  bool keep_if_not_recomputable(py::handle policy, Saved& saved);
  void keep(py::handle policy, Saved& saved, py::object why);
  void release_tensors(py::handle policy, Saved& saved);
  bool take_sketch(py::handle policy, Saved& saved);

  std::shared_ptr<Counts> counts_;
  bool verify_;
  Saved* latest_ = nullptr;
  // A resident storage waits in one of these. It is saved before its price is known.
  Queue unpriced_;
  std::map<int, Queue> by_price_;
  int64_t queued_since_purge_ = 0;
  Queue shared_;
  size_t retry_credit_ = 0;
  Interned<View> views_;
};

}  // namespace checkpointing
