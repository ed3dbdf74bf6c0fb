// A few numbers that tell whether a replay has given the same tensor, up to rounding.
//
// The policy has a sketch for any device, made of operators, and it alone judges a difference. This
// one serves the CPU, in one pass over the memory and with no call into Python.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>

#include <array>

namespace checkpointing {

// For floats: four random projections, the norm, and a last number that is NaN if any element is.
// For any other type: a checksum.
using HostSketch = std::array<double, 6>;

HostSketch sketch_on_host(const c10::Storage& storage, c10::ScalarType dtype);

// Whether `sketch_elements` can read it: it is an ordinary tensor of numbers in the host's memory.
bool can_sketch(const at::Tensor& tensor);

// A sketch of the elements that those sizes and strides reach from the tensor's first, in their
// order. It takes integers as numbers too, and it does not compress large elements.
HostSketch sketch_elements(const at::Tensor& tensor, c10::IntArrayRef sizes,
                           c10::IntArrayRef strides);

// A hash of the bits of that many consecutive elements, from the tensor's first on.
uint64_t checksum_elements(const at::Tensor& tensor, int64_t count);

inline uint64_t scramble(uint64_t number) {
  number = (number ^ (number >> 31)) * 0x9E3779B97F4A7C15;
  number = (number ^ (number >> 29)) * 0xD6E8FEB86659FD93;
  return number ^ (number >> 32);
}

// A fixed random number of either sign, with a magnitude between 0.5 and 1.5.
inline double random_weight(uint64_t index) {
  const uint64_t bits = scramble(index + 1);
  return (0.5 + static_cast<double>(bits >> 40) / (1 << 24)) * (bits & 1 ? 1 : -1);
}

// Unlike `==`, this takes a NaN to equal itself.
bool is_identical(const HostSketch& one, const HostSketch& other);

}  // namespace checkpointing
