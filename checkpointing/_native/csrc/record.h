// The record: values, and the operations that make them.
//
// A value is one version of one storage, so views need no record and `.data` hides no write.
// Ownership runs from autograd's nodes to saved values, to the operations that make them, and to
// the values that those read. So all that backward has passed is freed by reference counts.
#pragma once

#include <c10/util/SmallVector.h>
#include <c10/util/intrusive_ptr.h>

#include <limits>
#include <unordered_set>

#include "calls.h"
#include "ledger.h"

namespace checkpointing {

struct Saved;
struct Value;

struct Operation final : c10::intrusive_ptr_target, SmallObject {
  struct Input {
    c10::intrusive_ptr<Value> value;  // This is null if the operator does not read the tensor.
    int64_t offset;
  };

  ~Operation() override;

  // Its own cost, with a share of that of the unsaved results that it reads. Results may be saved
  // after they are read, as a custom Function's are, so this looks again to that depth.
  float cost_now(int depth) const;

  c10::intrusive_ptr<Call> call;
  c10::SmallVector<Input, 2> inputs;  // There is one for each of the call's slots.
  py::object repeat;                  // If set, it makes the call again as it was made.
  int64_t position = 0;               // Operations are numbered as they start.
  int64_t running_total = 0;          // The bytes that autograd had saved before it.
  float own_cost = 0;
  float cost = 0;  // This is `cost_now(0)` as it was when the call ended.
};

struct Value final : c10::intrusive_ptr_target, SmallObject {
  // Autograd saves a result before the call has shown which of its results that is.
  static constexpr int kUnknownResult = std::numeric_limits<int>::max();

  Value(int64_t nbytes, c10::intrusive_ptr<Operation> operation, int result)
      : operation(std::move(operation)), nbytes(nbytes), last_read(position()), result(result) {}
  Value(int64_t nbytes, py::object why_kept) : why_kept(std::move(why_kept)), nbytes(nbytes) {}

  void release_resources() override;

  int64_t position() const { return operation ? operation->position : -1; }

  // Whether a replay can load it.
  bool is_stored() const { return stored && stored.attr("is_held").cast<bool>(); }

  c10::intrusive_ptr<Operation> operation;  // Without one, it cannot be computed again.
  py::object stored;                        // The policy's `StoredValue`, if it has made one.
  py::object why_kept;                      // Why no operation has made it, if none has.
  Saved* saved = nullptr;                   // A `Saved` clears this when it lets go of the value.
  int64_t nbytes;
  int64_t last_read = -1;  // The position of the latest operation that made it or read it.
  int result = 0;  // Its index among the results, or the complement of the slot that was written.
  bool is_incomplete = false;  // Some of its bytes were written by no operator.
  bool is_workspace = false;   // Its bytes may differ in a replay, without harm.
};

// What was in memory at one time.
struct Contents {
  int64_t position = 0;
  int64_t resident = 0;
  int64_t held = 0;
  int64_t working = 0;
  std::vector<int64_t> by_site;

  int64_t total() const { return resident + held + working; }
};

// The running totals of one region. They hold no tensor, so a report can keep them.
struct Counts {
  int64_t in_memory() const { return resident + ledger.bytes(); }

  // That many more bytes are in use for a moment, at that position.
  void note_peak(int64_t working, int64_t position);

  Ledger ledger;  // It has every storage that the region has made, except those in `resident`.
  int64_t peak = 0;
  Contents near_peak;  // This is renewed whenever the peak has grown by a hundredth.
  double cost = 0;     // The estimated time of the recorded operators, in nanoseconds.
  double recomputed_cost = 0;
  int64_t operators = 0;      // Those recorded, which is also the position of the next one.
  int64_t recomputed = 0;     // Those run again.
  int64_t effects = 0;        // The calls so far that must never be repeated, such as collectives.
  int64_t running_total = 0;  // The bytes of all the storages that autograd has ever saved.
  int64_t saved = 0;          // The part of those that it would hold now.
  int64_t most_saved = 0;
  int64_t resident = 0;      // The part of `saved` that is in memory and waits to be dropped.
  int64_t largest = 0;       // The largest storage that it has saved since the policy cleared this.
  int64_t storages = 0;      // The number of those that it would hold now.
  bool has_emptied = false;  // That number has fallen to zero since the policy cleared this.
  // The policy is called before the first operator at which either of these has been reached.
  int64_t due_total = 0;
  int64_t due_position = 0;
  std::unordered_set<int64_t> due_contexts;  // It is also called in any of these.
  int64_t due_bytes = 0;  // It is asked for room before an operator that would take more in all.
  // It is called before backward is given a tensor that was saved outside these positions.
  std::pair<int64_t, int64_t> prepared{0, -1};
};

}  // namespace checkpointing
