"""Describes one step's autograd graph, so that a replay's graph can be compared with it.

Equal values do not mean an equal graph: `detach`, a straight-through estimator and an adapter that
starts at zero change only the gradient. The two passes put their segments' boundaries at different
steps, so a description leaves out all that depends on where the step's inputs came from.
"""

import functools
import math
from collections.abc import Container, Iterable, Sequence
from typing import Any

from torch import Tensor

from .._torch.graph import Edge, Node, function_of, new_nodes, saved_scalar_names, saved_tensors
from .._torch.modes import without_modes
from .._torch.objects import is_python_number

# Whether PyTorch makes one of these depends on an input's memory layout, or on autocast's cache.
_LAYOUT_NODES = frozenset(
    f"{name}Backward0"
    for name in (
        *("Alias", "AsStrided", "Clone", "Conj", "NegView", "ReshapeAlias"),
        *("ToCopy", "UnsafeView", "View"),
    )
)
# TorchScript and `torch.compile` may run a call eagerly at one time, and as such a node at another.
_COMPILED_NODES = ("CompiledFunctionBackward", "DifferentiableGraphBackward")
_NO_EDGE, _INPUT = 0, 1


def shape_of(roots: Sequence[Edge], nodes: Sequence[Node], *, inputs_are_views: bool) -> int | None:
    """A hash of the kinds of `nodes` and of how they are connected. None if it may rightly vary.

    It is that of the graph unfolded into a tree, so it does not depend on which nodes are shared.
    To be compared less strictly, one of our Functions can set `graph_varies` on itself, or
    `inputs_vary` on its node.
    """
    names = {node: node.name().rpartition("::")[2] for node in nodes}
    if any(
        name.endswith(_COMPILED_NODES) or getattr(function_of(node), "graph_varies", False)
        for node, name in names.items()
    ):
        return None
    # An in-place update of a view is recorded on its base, which a stored state does not have.
    if "CopySlices" in names.values() and inputs_are_views:
        return None
    hashes: dict[Node, int] = {None: _NO_EDGE}
    pending = [node for node, _ in roots if node in names]
    while pending:
        node = pending[-1]
        children = [child for child, _ in node.next_functions]
        if waiting := [child for child in children if child in names and child not in hashes]:
            pending += waiting
            continue
        below = [hashes.get(child, _INPUT) for child in children]
        if names[pending.pop()] in _LAYOUT_NODES:
            hashes[node] = below[0]
        else:
            varies = getattr(node, "inputs_vary", False)
            hashes[node] = hash((names[node], frozenset(below) if varies else tuple(below)))
    return hash(tuple([hashes.get(node, _INPUT) for node, _ in roots]))


def graph_under(
    results: Sequence[Tensor | None], first_node: int, foreign: Container[Node] = ()
) -> tuple[list[Edge], list[Node]]:
    """The arguments of `shape_of`. A result that needs no gradient is given as None."""
    made = [(t.grad_fn, 0) for t in results if t is not None]
    # A leaf must look like any other input, as it may be a proxy for one.
    roots = [(None if t is None else t.grad_fn or "a leaf", 0) for t in results]
    return roots, new_nodes(made, first_node, {None}, foreign)[0]


def constants_of(nodes: Iterable[Node]) -> list[float]:
    """The Python numbers that `nodes` keep for their backward, such as a temperature, sorted."""
    found: list[Any] = []
    for node in nodes:
        if function_of(node) is not None:
            found += [value for value in vars(node).values() if isinstance(value, (int, float))]
            continue
        kind: Any = type(node)
        if kind.__name__ in _LAYOUT_NODES:
            continue
        found += [getattr(node, name) for name in saved_scalar_names(kind)]
        if _may_save_a_number_as_a_tensor(kind):
            with without_modes():
                found += map(Tensor.item, filter(is_python_number, saved_tensors(node)))
    return sorted(value for value in found if isinstance(value, (int, float)) and value == value)


def missing_constant(constants: Iterable[float], others: Sequence[float]) -> float | None:
    """One of `constants` that is not among `others`."""
    for value in set(constants).difference(others):
        # The number may be the `item()` of a float32 that was summed in another order.
        if not any(math.isclose(value, near, rel_tol=1e-5) for near in others):
            return value
    return None


@functools.cache
def _may_save_a_number_as_a_tensor(kind: type) -> bool:
    return kind.__name__.startswith(("Mul", "Div"))
