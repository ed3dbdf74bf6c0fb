// Tells whether a step of a loop has built the same autograd graph as the step before it.
//
// Most steps have, and `_loop/graph_walk.py` then need not walk theirs in Python. This decides
// nothing else: an answer of "no" only costs time.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <string>
#include <vector>

namespace checkpointing {

class RepeatFinder {
 public:
  // The segment's nodes are numbered from `opened_at` on. `cast` names the node of a cast.
  RepeatFinder(uint64_t opened_at, std::string cast)
      : opened_at_(opened_at), cast_(std::move(cast)) {}

  // `results` are the step's, and its own nodes are numbered from `first` on. The caller keeps
  // alive the nodes from outside the segment that the previous step has led to.
  bool repeats(const std::vector<at::Tensor>& results, uint64_t first);

 private:
  void append(uint64_t word) { trace_.append(reinterpret_cast<const char*>(&word), sizeof(word)); }
  void visit(const torch::autograd::Edge& edge, uint64_t first, uint64_t last);

  uint64_t opened_at_;
  std::string cast_;
  std::string trace_;
  std::string previous_;
  std::vector<const torch::autograd::Node*> nodes_;  // The step's own, in the order of the walk.
  ska::flat_hash_map<const torch::autograd::Node*, size_t> places_;
};

}  // namespace checkpointing
