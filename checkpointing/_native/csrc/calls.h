// All that a replay needs of a call, apart from the memory of its tensors.
#pragma once

#include <ATen/core/ivalue.h>
#include <ATen/core/stack.h>

#include <vector>

#include "operators.h"
#include "views.h"

namespace checkpointing {

enum class Access : uint8_t {
  kRead,
  kUpdate,      // The operator reads it and writes to it, or writes to a part of its storage.
  kOverwrite,   // The operator replaces all of its storage, and does not read that.
  kStatistics,  // The operator writes to it, but no result depends on it.
};

// One tensor among a call's arguments.
struct TensorArgument {
  at::Tensor tensor;
  int position;
  int index;  // Its place in a list, or -1.
  Access access;
};
using TensorArguments = c10::SmallVector<TensorArgument, 4>;

// Python's numbers are left out, although they arrive as tensors.
TensorArguments tensors_among(const Operator& op, c10::ArrayRef<c10::IValue> arguments);

// Calls `visit` with each result, and with each item of a result that is a list.
template <class Visit>
void for_each_result(c10::ArrayRef<c10::IValue> results, Visit&& visit) {
  for (const c10::IValue& result : results) {
    if (result.isList()) {
      for_each_result(result.toListRef(), visit);
    } else {
      visit(result);
    }
  }
}

// `_operators/costs.py` documents these.
struct Estimate final : c10::intrusive_ptr_target {
  float cost = 0;
  int64_t results = 0;  // This is corrected once such a call has ended.
  int64_t scratch = 0;
  int64_t backward_scratch = 0;
};

struct Call final : c10::intrusive_ptr_target {
  struct Slot {
    int position;
    int index;
    Access access;
    View view;
  };

  // The arguments, with `tensors[i]` in the place of `slots[i]`.
  torch::jit::Stack stack_with(c10::ArrayRef<at::Tensor> tensors) const;

  const Operator* op = nullptr;
  std::vector<c10::IValue> arguments;  // The slots are empty here.
  std::vector<Slot> slots;
  c10::intrusive_ptr<Estimate> estimate;
  py::object flags;  // The global settings that choose kernels, as the policy gave them.
  // A kernel that has no autocast rule of its own may call others that have one.
  std::optional<std::pair<c10::DeviceType, c10::ScalarType>> autocast;
  bool is_tiny = false;    // It has tensors, and all are small and on the CPU.
  bool grad_mode = false;  // Some kernels make a workspace only with grad enabled.
};

// Puts this thread below autograd and every mode, in the state that a call was recorded in.
class CallGuard {
 public:
  explicit CallGuard(const Call& call);
  ~CallGuard();
  CallGuard(const CallGuard&) = delete;
  CallGuard& operator=(const CallGuard&) = delete;

 private:
  c10::impl::ForceDispatchKeyGuard keys_;
  c10::AutoGradMode grad_mode_;
  std::optional<std::pair<c10::DeviceType, c10::ScalarType>> outer_autocast_;
};

// The `Call` for these arguments under the present settings. Equal calls share one.
c10::intrusive_ptr<Call> intern_call(Interned<Call>& calls, py::handle policy, const Operator& op,
                                     c10::ArrayRef<c10::IValue> arguments,
                                     const TensorArguments& tensors);

}  // namespace checkpointing
