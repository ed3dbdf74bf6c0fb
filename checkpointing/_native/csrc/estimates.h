// What a call is expected to cost. The formulas are the policy's, and are asked once for each
// shape.
#pragma once

#include "calls.h"

namespace checkpointing {

class Estimates {
 public:
  c10::intrusive_ptr<Estimate> of(py::handle policy, const Operator& op,
                                  c10::ArrayRef<c10::IValue> arguments,
                                  const TensorArguments& tensors);

 private:
  Interned<Estimate> known_;
};

}  // namespace checkpointing
