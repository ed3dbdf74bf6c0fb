// Walks the autograd graph of each step of a loop.
//
// `_verify/trace.py` is its twin, and describes the trace. What to read of each kind of node is
// decided in `_verify/nodes.py`.

#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/function.h>

#include <vector>

#include "constants.h"
#include "policy.h"

namespace checkpointing {

struct NodeKind;

// `extension.pyi` documents it.
py::object node_inside(py::handle node);

class StepWalker {
 public:
  using Tensors = std::vector<at::Tensor>;

  // `extension.pyi` documents these.
  StepWalker(uint64_t opened_at, bool reads_constants)
      : opened_at_(opened_at), reads_constants_(reads_constants) {}

  void begin(const Tensors& state);
  bool walk(const Tensors& state, const Tensors& ys, const Tensors& x, py::object foreign);
  py::bytes trace() const;
  py::tuple exits() const;
  py::list nodes() const;
  py::list given() const;
  uint64_t first() const { return first_; }
  py::tuple end_step();

 private:
  using Edge = torch::autograd::Edge;
  using Node = torch::autograd::Node;

  bool is_foreign(const Edge& edge) const;
  bool is_in(const Edge& edge, uint64_t first, uint64_t last) const;
  int64_t place_of(const Edge& edge) const;
  // The edge out of the segment that `edge` is, or leads to through casts. It may be null.
  const Edge* way_out(const Edge& edge) const;
  void note_given();
  void visit(const Edge* edge);
  int64_t read_node(const Edge& edge, const NodeKind& kind);

  const uint64_t opened_at_;
  const bool reads_constants_;
  uint64_t first_ = 0;  // The step's own nodes are numbered from this up to `last_`.
  uint64_t last_ = 0;
  py::object foreign_;

  std::vector<Edge> given_;  // The edges of the state that the step was given, and then of its x.
  int64_t given_views_ = 0;
  std::vector<Edge> roots_;  // The edges of the state that it returned, and then of its y.
  size_t state_size_ = 0;
  int64_t state_views_ = 0;
  ska::flat_hash_map<uint64_t, int64_t> places_;  // Where in `given_` each edge first is.

  std::vector<int64_t> trace_;
  std::vector<int64_t> previous_trace_;
  // These are the carried tensors, the exits under the state, and the exits under the y.
  std::vector<Edge> exits_;
  std::vector<Edge> previous_exits_;
  size_t carried_ = 0;
  size_t first_y_exit_ = 0;

  std::vector<const Edge*> pending_;
  std::vector<const Edge*> nodes_;  // One edge to each of the step's own nodes.
  ska::flat_hash_map<const Node*, int64_t> numbers_;
  int64_t traced_nodes_ = 0;
  Constants constants_;
};

}  // namespace checkpointing
