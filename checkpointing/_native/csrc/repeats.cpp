#include "repeats.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/variable.h>

namespace checkpointing {

bool RepeatFinder::repeats(const std::vector<at::Tensor>& results, uint64_t first) {
  std::swap(trace_, previous_);
  trace_.clear();
  nodes_.clear();
  places_.clear();
  // Asking a view for its node may make one, so all the roots are found before `last` is read.
  std::vector<torch::autograd::Edge> roots;
  for (const at::Tensor& result : results) {
    roots.push_back(torch::autograd::impl::gradient_edge(result));
  }
  const uint64_t last = at::sequence_number::peek();
  append(results.size());
  for (size_t index = 0; index < roots.size(); ++index) {
    append(results[index].is_view());
    visit(roots[index], first, last);
  }
  for (size_t place = 0; place < nodes_.size(); ++place) {  // The visits add to this list.
    const torch::autograd::Node& node = *nodes_[place];
    trace_ += node.name() + " ";
    append(node.num_outputs());
    for (const torch::autograd::Edge& edge : node.next_edges()) {
      visit(edge, first, last);
    }
  }
  return trace_ == previous_;
}

void RepeatFinder::visit(const torch::autograd::Edge& edge, uint64_t first, uint64_t last) {
  enum Tag : char { kNone, kOwn, kEarlierStep, kByAddress };
  const torch::autograd::Node* node = edge.function.get();
  const uint64_t number = node ? node->sequence_nr() : 0;
  if (node == nullptr) {
    trace_ += kNone;
  } else if (first <= number && number < last) {
    const auto [place, is_new] = places_.emplace(node, nodes_.size());
    if (is_new) {
      nodes_.push_back(node);
    }
    trace_ += kOwn;
    append(place->second);
  } else if (opened_at_ <= number && number < first && node->name() != cast_) {
    trace_ += kEarlierStep;
  } else {  // It is from outside the segment, or a cast that may stand for a weight from outside.
    trace_ += kByAddress;
    append(reinterpret_cast<uintptr_t>(node));
    append(edge.input_nr);
  }
}

}  // namespace checkpointing
