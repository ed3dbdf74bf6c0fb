"""Autograd's graph and its engine."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

Node = Any  # C++ nodes and the contexts of Python Functions share no base class
Edge = tuple[Node, int]

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def next_node_number() -> int:
    """The number that this thread's next autograd node gets. Threads count separately."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def function_of(node: Node) -> Any:
    """The Python Function that made `node`, if one did."""
    return getattr(node, "_forward_cls", None)


def is_node_of(node: Node, function: type) -> bool:
    return function_of(node) is function


def walk(roots: list[Node], first: int, seen: set[Node]) -> tuple[list[Node], list[Edge]]:
    """The nodes under `roots` that this thread made since number `first`, and the edges out.

    Nodes in `seen` are not entered; the others are added to it. Here, because this is the
    package's hottest loop and cannot afford a call to `node_number`.
    """
    last, nodes, exits = next_node_number(), list(roots), []
    for node in nodes:
        for edge in node.next_functions:
            child = edge[0]
            if child not in seen:
                if first <= child._sequence_nr() < last:
                    seen.add(child)
                    nodes.append(child)
                else:
                    exits.append(edge)
    return nodes, exits


def gradient_shapes(node: Node) -> list[tuple[Sequence[int], torch.dtype]]:
    """The shape and type of each gradient that `node` takes."""
    return [(slot.shape, slot.dtype) for slot in node._input_metadata]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """What `node` keeps for its backward. Runs no unpack hook and checks no version."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            slots = getattr(node, name)
        except RuntimeError:  # a backward inside the body has freed them
            continue
        for slot in slots if isinstance(slots, tuple) else (slots,):
            if slot is not None and isinstance(data := slot.data, Tensor):
                yield data
    yield from (v for v in getattr(node, "__dict__", {}).values() if isinstance(v, Tensor))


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
    except RuntimeError:  # raised for just those leaves that `autograd.grad` was asked for
        return True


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
