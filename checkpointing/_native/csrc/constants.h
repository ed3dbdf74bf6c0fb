// Reduces the constants in one step's graph to a few numbers.
//
// `_verify/constants.py` is its twin, and describes those numbers.

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "policy.h"

namespace checkpointing {

class Constants {
 public:
  // `is_double` says whether all of the step's floating-point results have double precision.
  explicit Constants(bool is_double = false);

  void add(py::handle value);
  void add_scalar(const at::Scalar& scalar);
  void add_tensor(const at::Tensor& tensor);
  void add_unknown() { add_to(readable_, -2); }
  void note_results(const std::vector<at::Tensor>& results);
  py::tuple to_python();

 private:
  static void add_to(uint64_t& hash, uint64_t word);
  void add_float(double number);
  void add_large(const at::Tensor& tensor, double rounding);

  double rounding_;
  uint64_t readable_ = 0;
  uint64_t layouts_ = 0;
  uint64_t exact_ = 0;
  uint64_t result_bits_ = 0;
  double small_ = 0;
  double large_ = 0;
  int64_t small_count_ = 0;
  int64_t large_count_ = 0;
  double large_noise_ = 0;
  std::vector<py::object> listed_;
};

}  // namespace checkpointing
