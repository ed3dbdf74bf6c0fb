"""Describes one step's autograd graph, so that a replay's graph can be compared with it.

Equal values do not mean an equal graph: `detach`, a straight-through estimator and an adapter that
starts at zero change only the gradient. The two passes put their segments' boundaries at different
steps, so a description leaves out all that depends on where the step's inputs came from.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import CheckpointError
from .._torch.graph import Edge, Node, Ownership, function_of, saved_scalar_names, saved_tensors
from .._torch.modes import without_modes
from .._torch.node_names import (
    is_compiled,
    may_save_a_number_as_a_tensor,
    name_of,
    only_changes_layout,
    updates_a_view,
)
from .._torch.objects import is_python_number
from .compare import REMEDIES

_NO_EDGE, _INPUT = 0, 1


class Signature(NamedTuple):
    """What a replay of some steps must reproduce of their graph. A part that is None may differ."""

    shape: int | None  # See `shape_of`.
    constants: list[float] | None = None  # See `constants_of`.

    @classmethod
    def of(
        cls,
        results: Sequence[Tensor | None],
        ownership: Ownership,
        *,
        inputs_are_views: bool = False,
        with_constants: bool = False,
    ) -> "Signature":
        """A result that needs no gradient is given as None."""
        nodes = ownership.walk([(t.grad_fn, 0) for t in results if t is not None])[0]
        # A leaf must look like any other input, as it may be a proxy for one.
        roots = [(None if t is None else t.grad_fn or "a leaf", 0) for t in results]
        shape = shape_of(roots, nodes, inputs_are_views=inputs_are_views)
        return cls(shape, constants_of(nodes) if with_constants else None)

    def check(self, replayed: "Signature", step: int, hint: str = "") -> None:
        if self.shape is None or replayed.shape is None:
            return
        if self.shape != replayed.shape:
            raise other_graph(step, "has other operations or other inputs", hint)
        then, now = self.constants, replayed.constants or []
        for one, other, verb in (
            () if then is None else ((then, now, "had"), (now, then, "did not have"))
        ):
            if (value := _missing_constant(one, other)) is not None:
                difference = f"differs in the constant {value}, which it {verb} at first"
                raise other_graph(step, difference, hint)


def other_graph(step: int, difference: str, hint: str = "") -> CheckpointError:
    return CheckpointError(
        f"replaying step {step} gave a different autograd graph than the forward pass: it "
        f"{difference}. {hint}The body depends on something that has changed since, such as a "
        f"counter outside the state. {REMEDIES}"
    )


def shape_of(roots: Sequence[Edge], nodes: Sequence[Node], *, inputs_are_views: bool) -> int | None:
    """A hash of the kinds of `nodes` and of how they are connected. None if it may rightly vary.

    It is that of the graph unfolded into a tree, so it does not depend on which nodes are shared.
    To be compared less strictly, one of our nodes can set `graph_varies` or `inputs_vary`.
    """
    names = {node: name_of(node) for node in nodes}
    if any(
        is_compiled(name) or getattr(node, "graph_varies", False) for node, name in names.items()
    ):
        return None
    # An in-place update of a view is recorded on its base, which a stored state does not have.
    if inputs_are_views and any(map(updates_a_view, names.values())):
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
        if only_changes_layout(names[pending.pop()]):
            hashes[node] = below[0]
        else:
            varies = getattr(node, "inputs_vary", False)
            hashes[node] = hash((names[node], frozenset(below) if varies else tuple(below)))
    return hash(tuple([hashes.get(node, _INPUT) for node, _ in roots]))


def constants_of(nodes: Iterable[Node]) -> list[float]:
    """The Python numbers that `nodes` keep for their backward, such as a temperature, sorted."""
    found: list[Any] = []
    for node in nodes:
        if function_of(node) is not None:
            found += [value for value in vars(node).values() if isinstance(value, (int, float))]
            continue
        kind: Any = type(node)
        if only_changes_layout(kind.__name__):
            continue
        found += [getattr(node, name) for name in saved_scalar_names(kind)]
        if may_save_a_number_as_a_tensor(kind.__name__):
            with without_modes():
                found += map(Tensor.item, filter(is_python_number, saved_tensors(node)))
    return sorted(value for value in found if isinstance(value, (int, float)) and value == value)


def _missing_constant(constants: Iterable[float], others: Sequence[float]) -> float | None:
    """One of `constants` that is not among `others`."""
    for value in set(constants).difference(others):
        # The number may be the `item()` of a float32 that was summed in another order.
        if not any(math.isclose(value, near, rel_tol=1e-5) for near in others):
            return value
    return None
