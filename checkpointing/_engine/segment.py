"""A run of consecutive steps with a graph of its own."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._internals import Edge, Node, backpropagate, next_node_number, node_number, version, walk
from .._state import Nest, flatten
from .._tensors import is_plain, overlap
from .cut import Cut, Past, Phase, edge_of

Run = Callable[[Any, Sequence[Tensor], int, int], tuple[Any, list[Tensor]]]
Lineage = dict[int, list[int]]  # a state tensor, and those that it was computed from; these first

_MOST_RELATIVES = 32


class Window(NamedTuple):
    """Where the gradient for some steps of one leaf of `xs` or `ys` passes."""

    index: int  # type: ignore[assignment]
    start: int
    stop: int
    edge: GradientEdge


class Roots(NamedTuple):
    """Edges, as a node to start a walk from."""

    next_functions: Sequence[Edge]


class Segment:
    def __init__(
        self, state: Nest, start: int, past: Past | None = None, lineage: Lineage | None = None
    ) -> None:
        # Autocast would hand this segment a weight's cast from the graph of another.
        torch.clear_autocast_cache()
        self.start = self.stop = start
        self.x_windows: list[Window] = []
        self.y_windows: list[Window] = []
        self.entries: dict[int, GradientEdge] = {}  # by the index of the state tensor
        self._cut = Cut(past)
        self._seen: set[Node] = {None}
        self._surveyed = 0
        tensors = self._enter_state(state.tensors, lineage or {})
        self._state: Nest | None = state._replace(tensors=tensors)
        self.carry = state.with_tensors(tensors)
        self._sharing = _sharing(tensors)
        self.first_node = next_node_number()

    def _enter_state(self, given: list[Tensor], lineage: Lineage) -> list[Tensor]:
        tensors = [tensor if tensor.requires_grad else tensor.detach() for tensor in given]
        groups = [[index] for index in lineage] or [range(len(given))]  # type: ignore[list-item]
        for group in groups:
            if indices := [index for index in group if given[index].requires_grad]:
                ancestors = [tensors[index] for index in lineage.get(indices[0], ())]
                for index, (tensor, edge) in zip(indices, self._enter(given, indices, ancestors)):
                    tensors[index], self.entries[index] = tensor, edge
        return tensors

    def _enter(
        self, given: Sequence[Tensor], indices: list[int], ancestors: Sequence[Tensor] = ()
    ) -> list[tuple[Tensor, GradientEdge]]:
        entered = self._cut.enter([given[index] for index in indices], ancestors)
        edge = get_gradient_edge(entered[0])
        self._seen.add(edge.node)
        return [(tensor, edge._replace(output_nr=nr)) for nr, tensor in enumerate(entered)]

    def run(self, run: Run, xs: list[Tensor], stop: int) -> list[Tensor]:
        """Goes on to `stop`, given the windows of `xs`. Returns the windows of `ys`."""
        if indices := [index for index, x in enumerate(xs) if x.requires_grad]:
            for index, (x, edge) in zip(indices, self._enter(xs, indices)):
                xs[index] = x
                self.x_windows.append(Window(index, self.stop, stop, edge))
        self._state, self._cut.phase = None, Phase.RUNNING
        try:
            self.carry, ys = run(self.carry, xs, self.stop, stop)
        finally:
            self._cut.phase = Phase.SHUT
        for index, y in enumerate(ys):
            if y.requires_grad:
                self.y_windows.append(Window(index, self.stop, stop, get_gradient_edge(y)))
        self.stop = stop
        return ys

    @property
    def state(self) -> Nest:
        if self._state is None:
            self._state = flatten(self.carry)
        return self._state

    def leave(self) -> Nest:
        """The state without its graph. Each tensor still says whether it requires grad."""
        tensors = [
            t.detach().requires_grad_() if t.requires_grad else t for t in self.state.tensors
        ]
        return self.state._replace(tensors=tensors)

    def written_alias(self) -> bool:
        """Whether an in-place update has gone through memory that two state tensors share."""
        for group, before in self._sharing:
            if [version(tensor) for tensor in group] != before:
                return any(overlap(*pair) for pair in itertools.combinations(group, 2))
        return False

    def survey(self, outside: Collection[Node]) -> tuple[list[Node], list[Edge], list[Edge]]:
        """The nodes that are new since the last survey, and their edges to the world outside:
        those under the state, and the others. `outside` are nodes known not to be the body's.
        """
        roots = [edge_of(tensor) for tensor in self.state.tensors if tensor.requires_grad]
        nodes, under_state = self.explore(roots, outside)
        windows, self._surveyed = self.y_windows[self._surveyed :], len(self.y_windows)
        more, others = self.explore([window.edge[:2] for window in windows], outside)
        return nodes + more, under_state, others

    def explore(
        self, roots: Sequence[Edge], outside: Collection[Node]
    ) -> tuple[list[Node], list[Edge]]:
        # Another thread's node can have a number in this segment's range.
        now = next_node_number()
        foreign = {node for node in outside if self.first_node <= node_number(node) < now}
        self._seen |= foreign
        nodes, exits = walk([Roots(roots)], self.first_node, self._seen)
        if foreign:
            exits += [edge for node in nodes for edge in node.next_functions if edge[0] in foreign]
        return nodes[1:], exits

    def lineage(self) -> Lineage | None:
        """How the state's tensors descend from each other, if they do."""
        edges = {i: edge_of(t) for i, t in enumerate(self.state.tensors) if t.requires_grad}
        if not 1 < len(edges) <= _MOST_RELATIVES:
            return None
        entries = {edge.node for edge in self.entries.values()}
        found = {}
        for index, (node, _) in edges.items():
            nodes, _ = walk([node], self.first_node, {None, *entries})
            below = {edge for node in nodes for edge in node.next_functions}
            found[index] = [other for other, edge in edges.items() if edge in below]
        if not any(found.values()):
            return None
        return dict(sorted(found.items(), key=lambda item: len(item[1])))

    def seal(self, stand_ins: Mapping[int, Tensor]) -> dict[int, GradientEdge]:
        """Ends the recording and lets go of its state. Returns where cotangents enter."""
        tensors = [stand_ins.get(id(tensor), tensor) for tensor in self.state.tensors]
        self.carry, self._state, self._sharing = None, None, []
        self._seen = {None, *(edge.node for edge in self.entries.values())}
        self._seen.update(window.edge.node for window in self.x_windows)
        torch.clear_autocast_cache()
        return {i: get_gradient_edge(t) for i, t in enumerate(tensors) if t.requires_grad}

    def reverse(
        self, roots: Sequence[tuple[GradientEdge, Tensor]], targets: Sequence[GradientEdge]
    ) -> Sequence[Tensor | None]:
        self._seen.clear()
        self._cut.phase = Phase.REVERSING
        try:
            return backpropagate([edge for edge, _ in roots], [grad for _, grad in roots], targets)
        finally:
            self._cut.phase = Phase.SHUT


def _sharing(tensors: list[Tensor]) -> list[tuple[list[Tensor], list[int]]]:
    if len(tensors) < 2:
        return []
    groups: dict[object, list[Tensor]] = {}
    for tensor in filter(is_plain, tensors):
        groups.setdefault(tensor.untyped_storage(), []).append(tensor)
    return [(group, [version(t) for t in group]) for group in groups.values() if len(group) > 1]


WRITTEN_ALIAS = (
    "the body updates in place a state tensor that shares memory with another, and a stored state "
    "cannot keep that tie. Carry only the base tensor and take the views in the body, or update "
    "out of place."
)
