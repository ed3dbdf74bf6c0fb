"""Finds a gradient in the body that, in the plain loop, would reach back into earlier steps.

A traced step takes its inputs for independent. They are not if an earlier step has computed one
state tensor from another, or from a captured tensor.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .._torch.graph import Edge, edge_of, is_leaf_node, search
from .._torch.objects import is_under_torch_func
from .graph_break import GraphBreak


class TracedGradients:
    """Is shown the gradients that one traced step takes from `state`, and then the next state."""

    def __init__(self, state: Sequence[Tensor]) -> None:
        self._inputs = {index: edge_of(t) for index, t in enumerate(state) if t.requires_grad}
        self._taken: list[tuple[list[Any], list[Any]]] = []

    def note(self, roots: Sequence[Any], cotangents: Any, targets: Sequence[Any], _: bool) -> None:
        if not is_under_torch_func():  # Its own levels begin within the step.
            self._taken.append((list(map(_as_it_is_now, roots)), list(map(_as_it_is_now, targets))))

    def check(self, after: Sequence[Tensor]) -> None:
        if not self._taken:
            return
        inputs = self._inputs
        outputs = {index: edge_of(t) for index, t in enumerate(after) if t.requires_grad}
        under = {index: set(search([edge]).edges) for index, edge in outputs.items()}
        for roots, targets in self._taken:
            reached = set(search(map(_edge, roots)).edges)
            for target in map(_edge, targets):
                later = _descendants(target, inputs, outputs, under)
                if any(inputs.get(i) in reached and inputs[i] != target for i in later):
                    raise GraphBreak("takes a gradient that reaches back into earlier steps")


def _as_it_is_now(item: Any) -> Any:
    """An update in place gives a tensor another node. Finding a leaf's node would be traced."""
    is_computed = isinstance(item, Tensor) and item.grad_fn is not None
    return (item.grad_fn, item.output_nr) if is_computed else item


def _edge(item: Any) -> Edge:
    return edge_of(item) if isinstance(item, Tensor) else item[:2]


def _descendants(
    target: Edge, inputs: dict[int, Edge], outputs: dict[int, Edge], under: dict[int, set[Edge]]
) -> set[int]:
    """The places in the state whose tensors may have been computed from `target`."""
    places = {edge: index for index, edge in inputs.items()}
    if target not in places and not is_leaf_node(target[0]):  # The step has made it.
        return set()
    made_as = outputs.get(places.get(target, -1))
    if made_as is not None and made_as not in places:  # The previous step made it.
        return {index for index, edges in under.items() if made_as in edges}
    # It is captured, or has been in the state for longer, perhaps at other places.
    sources, size = {target}, 0
    while len(sources) > size:
        size = len(sources)
        moved = (outputs.get(places.get(edge, -1)) for edge in list(sources))
        sources.update(edge for edge in moved if edge is not None)
        sources.update(inputs[i] for i in inputs if not sources.isdisjoint(under.get(i, ())))
    return {places[edge] for edge in sources if edge in places}
