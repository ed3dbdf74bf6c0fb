// Reduces the constants in one step's graph to a few numbers.
//
// `_verify/constants.py` is its twin, and describes those numbers.

#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "policy.h"

namespace checkpointing {

// A large constant is read once for each call of a block, unless its storage is written to.
void forget_sketches();
void forget_sketch(const c10::StorageImpl* storage);

class Constants {
 public:
  void add(py::handle value);
  void add_scalar(const at::Scalar& scalar);
  void add_tensor(const at::Tensor& tensor);
  void add_unknown() { add_to(readable_, -2); }
  void note_results(const std::vector<at::Tensor>& results);
  py::tuple to_python();

 private:
  static void add_to(uint64_t& hash, uint64_t word);
  void add_float(double number);
  void add_small(double projection, double magnitude);
  void add_large(const at::Tensor& tensor);

  uint64_t readable_ = 0;
  uint64_t exact_ = 0;
  uint64_t result_bits_ = 0;
  double small_ = 0;
  double large_ = 0;
  int64_t small_count_ = 0;
  int64_t large_count_ = 0;
  double large_noise_ = 0;
  std::vector<at::Tensor> on_devices_;
};

}  // namespace checkpointing
