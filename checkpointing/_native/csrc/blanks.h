// Remembers which storages may have uninitialised bytes, of those that observed operators have
// made.
//
// `twin/blanks.py` is its twin.

#pragma once

#include <ATen/core/Tensor.h>

namespace checkpointing {

bool is_blank(const at::Tensor& tensor);
void mark_blank(const at::Tensor& tensor);
// All the elements of that tensor have been given values.
void mark_filled(const at::Tensor& tensor);
// Whether the operator of that name gives a copy of its first argument, which is a blank one.
bool copies_a_blank(const char* name, c10::ArrayRef<c10::IValue> arguments);

}  // namespace checkpointing
