"""Autograd's graph and its engine."""

import functools
import sys
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

Node = Any  # C++ nodes and the contexts of Python Functions share no base class.
Edge = tuple[Node, int]


def is_leaf_node(node: Node) -> bool:
    """Whether `node` accumulates the gradient of a leaf tensor, which is `node.variable`."""
    return type(node) is torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def cast_node_type() -> type:
    return torch._C._functions.ToCopyBackward0  # type: ignore[attr-defined]


def gradient_edge(tensor: Tensor) -> GradientEdge:
    """An edge that keeps its node alive. Unlike PyTorch's, it also works for a sparse tensor."""
    if type(tensor) is Tensor and tensor.layout == torch.strided:
        return get_gradient_edge(tensor)
    if tensor.layout == torch.strided:
        with torch._C.DisableTorchFunctionSubclass():  # A subclass would add a node of its own.
            return get_gradient_edge(tensor)
    with torch.enable_grad():
        owner: Node = tensor.clone().grad_fn
    return GradientEdge(owner.next_functions[0][0], tensor.output_nr, owner)


def edge_of(tensor: Tensor) -> Edge:
    """The edge that a node has to `tensor`, as `next_functions` lists it."""
    node = tensor.grad_fn
    return (gradient_edge(tensor).node, 0) if node is None else (node, tensor.output_nr)


def next_node_number() -> int:
    """The number that this thread's next autograd node gets. Threads count separately."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def is_saving_its_tensors(node: Node) -> bool:
    """Whether it is a Python Function's node, and autograd has not finished saving for it."""
    return getattr(node, "to_save", None) is not None


def function_of(node: Node) -> Any:
    """The Python Function that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def is_node_of(node: Node, function: type) -> bool:
    return function_of(node) is function


class Ownership(NamedTuple):
    """Tells the nodes that this thread has made since some moment from all others.

    Threads number their nodes separately, so a node from another thread can have a number in that
    range. Such nodes must be listed in `foreign`.
    """

    first: int = 0
    foreign: Container[Node] = ()

    @classmethod
    def from_now(cls, foreign: Container[Node] = ()) -> "Ownership":
        return cls(next_node_number(), foreign)

    def owns(self, node: Node) -> bool:
        if node is None or (number := node._sequence_nr()) < self.first:
            return False
        return number < next_node_number() and node not in self.foreign

    def walk(
        self, roots: Iterable[Edge], seen: set[Node] | None = None
    ) -> tuple[list[Node], list[Edge]]:
        """The owned nodes under `roots`, and the edges that lead from them to other nodes.

        Nodes in `seen` are not entered, and the others are added to it. It walks whole segments,
        which is why it is separate from `search` and does not call `owns`.
        """
        (first, foreign), last, seen = self, next_node_number(), seen or {None}
        nodes, exits, pending = [], [], [roots]
        for edges in pending:
            for edge in edges:
                child = edge[0]
                if child not in seen:
                    if first <= child._sequence_nr() < last and child not in foreign:
                        seen.add(child)
                        nodes.append(child)
                        pending.append(child.next_functions)
                    else:
                        exits.append(edge)
        return nodes, exits


def edges_of(tensors: Iterable[Tensor]) -> list[Edge]:
    """The edges to those of `tensors` that require grad."""
    return [edge_of(tensor) for tensor in tensors if tensor.requires_grad]


class Search(NamedTuple):
    edges: list[Edge]  # The roots come first, and then the others, nearest first.
    truncated: bool  # Whether the search stopped at its limit, so that there may be more.


def search(
    roots: Iterable[Edge],
    *,
    follow: Callable[[Edge], Iterable[Edge]] = lambda edge: edge[0].next_functions,
    limit: int = sys.maxsize,
) -> Search:
    """Lists the edges that `roots` lead to. `follow` gives the edges to go on to from an edge."""
    edges = [edge for edge in dict.fromkeys(roots) if edge[0] is not None]
    seen = set(edges)
    for count, edge in enumerate(edges):
        if count == limit:
            return Search(edges, truncated=True)
        for child in follow(edge):
            if child[0] is not None and child not in seen:
                seen.add(child)
                edges.append(child)
    return Search(edges, truncated=False)


def gradient_shapes(node: Node) -> list[tuple[Sequence[int], torch.dtype]]:
    """The shape and type of each gradient that `node` takes."""
    return [(slot.shape, slot.dtype) for slot in node._input_metadata]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


# The names under which operators save their arguments. What else they save is a result or a
# workspace, which the arguments determine and which may have uninitialised parts.
_ARGUMENTS = frozenset(
    (
        *("self", "other", "input", "weight", "src", "source", "end", "exponent", "min", "max"),
        *("mat", "mat1", "mat2", "batch1", "batch2", "vec", "vec1", "vec2", "tensor1", "tensor2"),
        *("condition", "mask", "index", "target", "pos_weight", "per_sample_weights", "grid"),
        *("query", "key", "value", "attn_mask", "attn_bias", "scale", "zero_point", "x1", "x2"),
        *("A", "grad_output"),
    )
)


def saved_argument_names(kind: type) -> list[str]:
    """The attributes in which that kind of node keeps its operator's tensor arguments."""
    names = set(_ARGUMENTS)
    if kind.__name__.startswith(("Index", "Embedding")):  # For others, these are results.
        names.add("indices")
    if "Reduce" in kind.__name__:  # With `include_self=False` it may be uninitialised.
        names.remove("self")
    return [name for name in _saved_names(kind) if name.removeprefix("_raw_saved_") in names]


def saved_scalar_names(kind: type) -> list[str]:
    """The attributes of that kind of node that hold its operator's other arguments."""
    tensors = {name.removeprefix("_raw") for name in _saved_names(kind)}
    about_layout = ("_sym_", "self_dim", "stride", "storage_offset", "layout", "options")
    return [
        name
        for name in dir(kind)
        if name.startswith("_saved_")
        and name not in tensors
        and not any(word in name for word in about_layout)
    ]


def saved_slots(node: Node, name: str) -> Sequence[Any]:
    """The saved tensors in one attribute of `node`, as autograd holds them."""
    try:
        slots = getattr(node, name)
    except RuntimeError:  # A backward inside the body has freed them.
        return ()
    return [slot for slot in (slots if isinstance(slots, tuple) else (slots,)) if slot is not None]


def unpacked(slot: Any, if_packed: Any) -> Any:
    """The tensor in that slot, or None. It runs no unpack hook and checks no version."""
    return slot.data if slot.unpack_hook is None else if_packed


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """What `node` keeps for its backward. Runs no unpack hook and checks no version."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        for slot in saved_slots(node, name):
            if isinstance(data := slot.data, Tensor):
                yield data
    if type(node).__dictoffset__:  # It is a Python Function's, which may keep tensors on `ctx`.
        yield from (value for value in vars(node).values() if isinstance(value, Tensor))


def backpropagate(
    roots: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    targets: Sequence[Tensor | GradientEdge],
    *,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """`autograd.grad(allow_unused=True)` without its argument checks, which import SymPy."""
    if not roots or not targets:
        return [None] * len(targets)
    return torch.autograd.graph._engine_run_backward(
        tuple(roots),
        tuple(cotangents),
        create_graph,
        create_graph,
        tuple(targets),
        True,
        accumulate_grad=False,
    )


def is_wanted(node: Node | None) -> bool:
    """Whether the running backward has a use for a gradient sent to `node`."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # PyTorch raises this for the leaves that `autograd.grad` was asked for.
        return True


def backward_id() -> int:
    """Tells the running backward from every other."""
    return torch._C._current_graph_task_id()


def retains_graph() -> bool:
    """Whether the running backward was given `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def take_saved(ctx: Any) -> list[Tensor]:
    """A Function's saved tensors, which it lets go of at once unless the graph is retained."""
    saved = list(ctx.saved_tensors)
    ctx.maybe_clear_saved_tensors()
    return saved


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)
