#include "walk.h"

#include <ATen/SequenceNumber.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/generated/Functions.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/csrc/autograd/variable.h>

#include <typeinfo>
#include <unordered_map>

namespace checkpointing {

// A copy of the `Kind` of `_verify/nodes.py`, for one C++ class of node.
struct NodeKind {
  int64_t word;
  bool is_layout;
  bool is_cast;
  bool is_function;
  bool updates_a_view;
  std::vector<py::object> scalars;
  std::vector<py::object> tensor_lists;
  // Where in the node its single saved tensors lie. Asking Python for one takes ten times as long.
  std::vector<ptrdiff_t> tensor_offsets;
  std::vector<ptrdiff_t> scalar_offsets;  // For the commonest kinds, these replace `scalars`.
};

namespace walking {
namespace {

using torch::autograd::Edge;
using torch::autograd::SavedVariable;

enum Tag : int64_t { kNoEdge, kNode, kSeen, kInput };
enum Views : int64_t { kNoViews, kSeparateViews, kTiedViews };

py::handle python_nodes() {
  static py::handle module;  // It is never freed.
  if (!module) {
    module = py::module_::import("checkpointing._verify.nodes").release();
  }
  return module;
}

py::object to_python(const Edge& edge) {
  PyObject* node = torch::autograd::functionToPyObject(edge.function);
  return node ? py::reinterpret_steal<py::object>(node) : throw py::error_already_set();
}

py::list edges_to_python(const std::vector<Edge>& edges, size_t start, size_t stop) {
  py::list list;
  for (size_t index = start; index < stop; ++index) {
    list.append(py::make_tuple(to_python(edges[index]), edges[index].input_nr));
  }
  return list;
}

template <class Kind, class... Members>
void locate_scalars(const torch::autograd::Node& node, NodeKind& kind, Members Kind::*... members) {
  if (typeid(node) == typeid(Kind) && kind.scalars.size() == sizeof...(members)) {
    static_assert((std::is_same_v<Members, at::Scalar> && ...));
    const Kind& typed = static_cast<const Kind&>(node);
    kind.scalars.clear();
    kind.scalar_offsets = {(reinterpret_cast<const char*>(&(typed.*members)) -
                            reinterpret_cast<const char*>(&node))...};
  }
}

NodeKind describe_kind(const Edge& edge) {
  const py::object node = to_python(edge);
  const py::object facts = call_method(python_nodes(), "kind_of", node);
  NodeKind kind;
  kind.word = facts.attr("word").cast<int64_t>();
  kind.is_layout = facts.attr("is_layout").cast<bool>();
  kind.is_cast = facts.attr("is_cast").cast<bool>();
  kind.is_function = facts.attr("is_function").cast<bool>();
  kind.updates_a_view = facts.attr("updates_a_view").cast<bool>();
  for (py::handle name : facts.attr("scalars")) {
    kind.scalars.push_back(py::reinterpret_borrow<py::object>(name));
  }
  using namespace torch::autograd::generated;
  locate_scalars(*edge.function, kind, &AddBackward0::alpha);
  locate_scalars(*edge.function, kind, &AddmmBackward0::alpha, &AddmmBackward0::beta);
  locate_scalars(*edge.function, kind, &MulBackward1::other);
  locate_scalars(*edge.function, kind, &PowBackward0::exponent);
  locate_scalars(*edge.function, kind, &RsubBackward1::alpha);
  locate_scalars(*edge.function, kind, &SubBackward0::alpha);
  for (py::handle name : facts.attr("tensors")) {
    const py::object slot = py::getattr(node, name, py::none());
    if (slot.is_none() || py::isinstance<py::tuple>(slot)) {
      kind.tensor_lists.push_back(py::reinterpret_borrow<py::object>(name));
    } else {
      kind.tensor_offsets.push_back(reinterpret_cast<const char*>(slot.cast<SavedVariable*>()) -
                                    reinterpret_cast<const char*>(edge.function.get()));
    }
  }
  return kind;
}

const NodeKind& kind_of(const Edge& edge) {
  static auto& kinds = *new ska::flat_hash_map<const std::type_info*, const NodeKind*>;
  const torch::autograd::Node& node = *edge.function;
  if (const auto found = kinds.find(&typeid(node)); found != kinds.end()) {
    return *found->second;
  }
  const NodeKind* kind = new NodeKind(describe_kind(edge));
  return *(kinds[&typeid(node)] = kind);
}

int64_t views_among(const std::vector<at::Tensor>& state) {
  if (std::ranges::none_of(state, [](const at::Tensor& tensor) { return tensor.is_view(); })) {
    return kNoViews;
  }
  std::unordered_map<const c10::TensorImpl*, const c10::TensorImpl*> on_base;
  for (const at::Tensor& tensor : state) {
    const at::TensorBase& base = tensor.is_view() ? tensor._base() : tensor;
    const auto known = on_base.emplace(base.unsafeGetTensorImpl(), tensor.unsafeGetTensorImpl());
    const bool is_strided = base.dtype() == tensor.dtype() && base.key_set() == tensor.key_set() &&
                            !tensor.unsafeGetTensorImpl()->is_python_dispatch();
    if (known.first->second != tensor.unsafeGetTensorImpl() || (tensor.is_view() && !is_strided)) {
      return kTiedViews;
    }
  }
  return kSeparateViews;
}

void append_edges(const std::vector<at::Tensor>& tensors, std::vector<Edge>& edges) {
  for (const at::Tensor& tensor : tensors) {
    edges.push_back(torch::autograd::impl::gradient_edge(tensor));
  }
}

uint64_t key_of(const Edge& edge) {
  // Two edges may share a key, so `place_of` also compares the edges themselves.
  return reinterpret_cast<uintptr_t>(edge.function.get()) + (uint64_t{edge.input_nr} << 44);
}

bool is_double(const std::vector<at::Tensor>& state, const std::vector<at::Tensor>& ys) {
  const auto is_coarser = [](const at::Tensor& tensor) {
    const c10::ScalarType dtype = c10::toRealValueType(tensor.scalar_type());
    return c10::isFloatingType(dtype) && dtype != c10::kDouble;
  };
  return std::ranges::none_of(state, is_coarser) && std::ranges::none_of(ys, is_coarser);
}

void add_saved(const SavedVariable& saved, Constants& constants) {
  if (const std::optional<at::Tensor> tensor = saved.get_raw_data()) {
    constants.add_tensor(*tensor);
  } else {
    const py::object slot = py::cast(&saved, py::return_value_policy::reference);
    for (py::handle value : call_method(python_nodes(), "in_slot", slot)) {
      constants.add(value);
    }
  }
}

// The edge to the operator's own node, inside a node that updates a view. It may be empty.
Edge inner_edge(const torch::autograd::Node& node) {
  return Edge(static_cast<const torch::autograd::CopySlices&>(node).fn, 0);
}

}  // namespace
}  // namespace walking

py::object node_inside(py::handle node) {
  const auto* object = reinterpret_cast<const torch::autograd::THPCppFunction*>(node.ptr());
  return walking::to_python(walking::inner_edge(*object->cdata));
}

void StepWalker::begin(const Tensors& state) {
  given_.clear();
  walking::append_edges(state, given_);
  given_views_ = walking::views_among(state);
  first_ = at::sequence_number::peek();
}

bool StepWalker::walk(const Tensors& state, const Tensors& ys, const Tensors& x,
                      py::object foreign) {
  foreign_ = null_if_none(std::move(foreign));
  roots_.clear();
  // Asking a view for its node may make one, so all the roots are found before `last_` is read.
  walking::append_edges(state, roots_);
  walking::append_edges(ys, roots_);
  walking::append_edges(x, given_);
  last_ = at::sequence_number::peek();
  state_size_ = state.size();
  state_views_ = walking::views_among(state);

  std::swap(trace_, previous_trace_);
  std::swap(exits_, previous_exits_);
  trace_.clear();
  exits_.clear();
  nodes_.clear();
  numbers_.clear();
  traced_nodes_ = 0;
  constants_ = Constants(walking::is_double(state, ys));
  note_given();
  first_y_exit_ = exits_.size();
  for (size_t index = 0; index < roots_.size(); ++index) {
    pending_.assign(1, &roots_[index]);
    while (!pending_.empty()) {
      const Edge* edge = pending_.back();
      pending_.pop_back();
      visit(edge);
    }
    if (index < state_size_) {
      first_y_exit_ = exits_.size();
    }
  }
  constants_.note_results(state);
  constants_.note_results(ys);
  trace_.push_back(state_size_);
  return trace_ == previous_trace_ && exits_ == previous_exits_;
}

void StepWalker::note_given() {
  places_.clear();
  trace_.insert(trace_.end(), {given_views_, std::ssize(given_)});
  for (int64_t place = 0; place < std::ssize(given_); ++place) {
    const Edge& edge = given_[place];
    const Edge* outside = way_out(edge);
    if (outside != nullptr) {
      exits_.push_back(*outside);
    }
    const int64_t first = places_.emplace(walking::key_of(edge), place).first->second;
    trace_.push_back(edge.function ? 2 * first + (outside != nullptr) : -1);
  }
  carried_ = exits_.size();
}

void StepWalker::visit(const Edge* edge) {
  for (; edge->function && is_in(*edge, first_, last_); edge = &edge->function->next_edge(0)) {
    const Node& node = *edge->function;
    const NodeKind& kind = walking::kind_of(*edge);
    const auto [known, is_new] = numbers_.emplace(&node, traced_nodes_);
    if (is_new) {
      nodes_.push_back(edge);
    }
    if (kind.is_layout) {
      continue;
    }
    if (!is_new) {
      trace_.insert(trace_.end(), {walking::kSeen, edge->input_nr, known->second, 0});
      return;
    }
    ++traced_nodes_;
    const int64_t word = read_node(*edge, kind);
    trace_.insert(trace_.end(), {walking::kNode, edge->input_nr, word, node.num_outputs()});
    for (size_t index = node.num_outputs(); index-- > 0;) {
      pending_.push_back(&node.next_edge(index));
    }
    return;
  }
  if (!edge->function) {
    trace_.insert(trace_.end(), {walking::kNoEdge, 0, 0, 0});
    return;
  }
  const Edge* outside = way_out(*edge);
  int64_t place = place_of(*edge);
  if (outside != nullptr) {
    exits_.push_back(*outside);
    place = place < 0 ? place_of(*outside) : place;
  }
  trace_.insert(trace_.end(), {walking::kInput, 0, place, outside != nullptr});
}

int64_t StepWalker::read_node(const Edge& edge, const NodeKind& kind) {
  if (kind.is_function) {
    const py::tuple read = call_method(walking::python_nodes(), "read_function",
                                       walking::to_python(edge), reads_constants_);
    for (py::handle value : read[1]) {
      constants_.add(value);
    }
    return read[0].cast<int64_t>();
  }
  if (!reads_constants_) {
    return kind.word;
  }
  if (kind.updates_a_view) {
    if (const Edge inner = walking::inner_edge(*edge.function); inner.function) {
      read_node(inner, walking::kind_of(inner));
    }
  }
  const char* address = reinterpret_cast<const char*>(edge.function.get());
  for (const ptrdiff_t offset : kind.tensor_offsets) {
    walking::add_saved(*reinterpret_cast<const walking::SavedVariable*>(address + offset),
                       constants_);
  }
  for (const ptrdiff_t offset : kind.scalar_offsets) {
    constants_.add_scalar(*reinterpret_cast<const at::Scalar*>(address + offset));
  }
  if (!kind.scalars.empty() || !kind.tensor_lists.empty()) {
    const py::object node = walking::to_python(edge);
    for (const py::object& name : kind.scalars) {
      constants_.add(py::getattr(node, name, py::none()));
    }
    for (const py::object& name : kind.tensor_lists) {
      // A backward inside the body may have freed them, and then the attribute raises.
      for (py::handle slot : py::getattr(node, name, py::tuple())) {
        walking::add_saved(*slot.cast<walking::SavedVariable*>(), constants_);
      }
    }
  }
  return kind.word;
}

bool StepWalker::is_foreign(const Edge& edge) const {
  return foreign_ && foreign_.contains(walking::to_python(edge));
}

bool StepWalker::is_in(const Edge& edge, uint64_t first, uint64_t last) const {
  const uint64_t number = edge.function->sequence_nr();
  return first <= number && number < last && !is_foreign(edge);
}

int64_t StepWalker::place_of(const Edge& edge) const {
  const auto found = places_.find(walking::key_of(edge));
  return found != places_.end() && given_[found->second] == edge ? found->second : -1;
}

const StepWalker::Edge* StepWalker::way_out(const Edge& edge) const {
  if (!edge.function) {
    return nullptr;
  }
  if (!is_in(edge, opened_at_, last_)) {
    return &edge;
  }
  // Autocast casts a weight in the segment's first step, and later steps share that cast.
  return walking::kind_of(edge).is_cast ? way_out(edge.function->next_edge(0)) : nullptr;
}

py::bytes StepWalker::trace() const {
  return py::bytes(reinterpret_cast<const char*>(trace_.data()), trace_.size() * sizeof(int64_t));
}

py::tuple StepWalker::exits() const {
  return py::make_tuple(walking::edges_to_python(exits_, 0, carried_),
                        walking::edges_to_python(exits_, carried_, first_y_exit_),
                        walking::edges_to_python(exits_, first_y_exit_, exits_.size()));
}

py::list StepWalker::nodes() const {
  py::list nodes;
  for (const Edge* edge : nodes_) {
    nodes.append(walking::to_python(*edge));
  }
  return nodes;
}

py::list StepWalker::given() const { return walking::edges_to_python(given_, 0, given_.size()); }

py::tuple StepWalker::end_step() {
  nodes_.clear();
  previous_exits_.clear();
  roots_.resize(state_size_);
  given_.clear();
  std::swap(given_, roots_);
  given_views_ = state_views_;
  first_ = at::sequence_number::peek();
  return constants_.to_python();
}

}  // namespace checkpointing
