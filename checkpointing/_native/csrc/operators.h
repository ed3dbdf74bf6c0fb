// The facts about an operator, copied once from the `Operator` of `checkpointing._operators`.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/record_function.h>

#include <vector>

#include "policy.h"

namespace checkpointing {

struct Operator {
  Operator(c10::OperatorHandle handle, py::object facts);

  // Whether a call with these dispatch keys goes to a mode, a subclass or a transform first.
  static bool unwraps(c10::DispatchKeySet keys);
  // Whether a call with these dispatch keys only leads to other calls, which are observed in turn.
  bool dispatches_again(c10::DispatchKeySet keys) const;

  c10::OperatorHandle handle;
  size_t arguments;
  size_t returns;
  bool is_composite;
  py::object facts;
  // The Python class documents the rest.
  py::object why_kept;
  py::object contents;
  py::object contents_in_function;
  std::vector<int> written;
  std::vector<int> statistics;
  int training;
  int non_blocking;
  bool is_builtin;
  bool is_view;
  bool reads_a_number;
  bool overwrites;
  bool gathers;
  bool scatters;
  bool is_random;
  bool is_opaque;
  bool has_effects;
  bool has_repeater;
  bool is_blank;
  bool leaves_gaps;
  bool is_flagged;
  bool has_workspace;
};

// The keys by which a call with those arguments is dispatched on this thread.
c10::DispatchKeySet dispatch_keys(c10::ArrayRef<c10::IValue> arguments);

// The operator that is being called, or null if this is a range or a custom Function. The result is
// never freed. The caller need not hold the GIL.
const Operator* operator_of(const at::RecordFunction& call);

}  // namespace checkpointing
