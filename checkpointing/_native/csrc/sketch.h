// A few numbers that tell whether a replay has given the same tensor, up to rounding.
//
// The policy has a sketch for any device, made of operators, and it alone judges a difference. This
// one serves the CPU, in one pass over the memory and with no call into Python.
#pragma once

#include <c10/core/ScalarType.h>
#include <c10/core/Storage.h>

#include <array>

namespace checkpointing {

// For floats: four random projections, the norm, and a last number that is NaN if any element is.
// For any other type: a checksum.
using HostSketch = std::array<double, 6>;

HostSketch sketch_on_host(const c10::Storage& storage, c10::ScalarType dtype);

// Unlike `==`, this takes a NaN to equal itself.
bool is_identical(const HostSketch& one, const HostSketch& other);

}  // namespace checkpointing
