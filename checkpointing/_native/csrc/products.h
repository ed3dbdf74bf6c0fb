// The matrix products of compiled steps.
//
// MKL does not use AVX-512 on AMD's processors, and oneDNN takes as long to set up a small product
// as to compute it. So these have a kernel of their own for float32 there, and otherwise call
// PyTorch's operators, which are their twins. They are not differentiable.

#pragma once

#include <ATen/core/Tensor.h>

#include <variant>

namespace checkpointing {

using Scale = std::variant<int64_t, double, c10::complex<double>>;

void mm(const at::Tensor& left, const at::Tensor& right, at::Tensor& out);

void addmm(const at::Tensor& bias, const at::Tensor& left, const at::Tensor& right, Scale alpha,
           Scale beta, at::Tensor& out);

}  // namespace checkpointing
