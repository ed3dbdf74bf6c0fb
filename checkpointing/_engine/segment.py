"""A run of consecutive steps with a graph of its own."""

import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._internals.graph import (
    Edge,
    Node,
    backpropagate,
    is_wanted,
    next_node_number,
    node_number,
    walk,
)
from .._internals.objects import tensor_hooks, version
from .._state import Nest, flatten
from .._tensors import overlap, sharing_storage
from .cut import Cut, Past, Phase, edge_of, gradient_edge
from .hooks import Hook
from .lineage import Lineage, lineage_of

Run = Callable[[Any, Sequence[Tensor], int, int], tuple[Any, list[Tensor]]]

WRITTEN_ALIAS = (
    "the body updates in place a state tensor that shares memory with another, and a stored state "
    "cannot keep that tie. Carry only the base tensor and take the views in the body, or update "
    "out of place."
)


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
        self.given = state.structure
        self._cut, self._past = Cut(), past
        self._seen: set[Node] = {None}
        self._surveyed = 0
        self._hooks: dict[int, dict[int, Hook]] = {}  # the live tables of the entries that have any
        self._probes: list[Node] = []  # the earliest under the state, which most later ones lead to
        self._opened_at = next_node_number()
        tensors = self._enter_state(state.tensors, lineage)
        self._state: Nest | None = state._replace(tensors=tensors)
        self.carry = state.with_tensors(tensors)
        self._sharing = [(ts, list(map(version, ts))) for ts in sharing_storage(tensors)]
        self.first_node = next_node_number()

    def _enter_state(self, given: list[Tensor], lineage: Lineage | None) -> list[Tensor]:
        # The caller's own tensors must not take on the history of a graph that will be dropped.
        tensors = [t if t.requires_grad or self.start else t.detach() for t in given]
        for indices, above in lineage or [(_requiring_grad(given), [])]:
            ancestors = [tensors[index] for index in above]
            for index, tensor, edge in self._enter(given, indices, self._past, ancestors):
                tensors[index], self.entries[index] = tensor, edge
        return tensors

    def _enter(
        self,
        given: Sequence[Tensor],
        indices: list[int],
        past: Past | None,
        ancestors: Sequence[Tensor] = (),
    ) -> list[tuple[int, Tensor, GradientEdge]]:
        if not indices:
            return []
        entered = self._cut.enter([given[index] for index in indices], past, ancestors)
        edge = gradient_edge(entered[0])
        self._seen.add(edge.node)
        return [(i, entered[nr], edge._replace(output_nr=nr)) for nr, i in enumerate(indices)]

    def run(self, run: Run, xs: list[Tensor], stop: int) -> list[Tensor]:
        """Goes on to `stop`, given the windows of `xs`. Returns the windows of `ys`."""
        past = self._past and self._past.of_xs
        for index, x, edge in self._enter(xs, _requiring_grad(xs), past):
            xs[index] = x
            self.x_windows.append(Window(index, self.stop, stop, edge))
        before, self._state, self._cut.phase = self._state, None, Phase.RUNNING
        try:
            self.carry, ys = run(self.carry, xs, self.stop, stop)
        finally:
            self._cut.phase = Phase.SHUT
        for index, y in enumerate(ys):
            if y.requires_grad:
                self.y_windows.append(Window(index, self.stop, stop, gradient_edge(y)))
        if before is not None:
            self._note_hooks(before.tensors)
        self.stop = stop
        return ys

    def _note_hooks(self, tensors: Sequence[Tensor]) -> None:
        for tensor in tensors:
            if table := tensor_hooks(tensor):
                for index, edge in self.entries.items():
                    if edge[:2] == edge_of(tensor):
                        self._hooks[index] = table

    def take_hooks(self) -> dict[int, list[Hook]]:
        """Removes the hooks that the body has put on the state that it was given.

        They belong to the segment before, which may add to those tensors' gradients (as `y`s).
        """
        taken = {index: list(table.values()) for index, table in self._hooks.items()}
        for table in self._hooks.values():
            table.clear()
        return taken

    def give_hooks(self, hooks: Mapping[int, Sequence[Hook]]) -> None:
        """Puts the next segment's hooks on the state, unless it is a captured tensor by now."""
        for index, tensor in enumerate(self.state.tensors):
            if tensor.grad_fn is not None and node_number(tensor.grad_fn) >= self._opened_at:
                for hook in hooks.get(index, ()):
                    tensor.register_hook(hook)

    def is_reached(self) -> bool:
        """Whether the running backward comes here by itself, from a tensor that has escaped."""
        edges = [*self.entries.values(), *(window.edge for window in self.x_windows[:1])]
        return any(map(is_wanted, [*self._probes, *(edge.node for edge in edges)]))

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

    def written_aliases(self) -> list[Tensor]:
        """The state tensors that share memory through which an in-place update has gone."""
        return [
            tensor
            for group, before in self._sharing
            if [version(tensor) for tensor in group] != before
            and any(overlap(*pair) for pair in itertools.combinations(group, 2))
            for tensor in group
        ]

    def survey(self, outside: Collection[Node]) -> tuple[list[Node], list[Edge], list[Edge]]:
        """The nodes that are new since the last survey, and their edges to the world outside:
        those under the state, and the others. `outside` are nodes known not to be the body's.
        """
        roots = [edge_of(tensor) for tensor in self.state.tensors if tensor.requires_grad]
        nodes, under_state = self.explore(roots, outside)
        self._probes = self._probes or nodes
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
        return lineage_of(self.state.tensors, self._opened_at)

    def seal(self, stand_ins: Mapping[int, Tensor]) -> dict[int, GradientEdge]:
        """Ends the recording and lets go of its state. Returns where cotangents enter."""
        tensors = [stand_ins.get(id(tensor), tensor) for tensor in self.state.tensors]
        self._note_hooks(tensors)
        self.carry, self._state, self._sharing = None, None, []
        self._seen = {None, *(edge.node for edge in self.entries.values())}
        self._seen.update(window.edge.node for window in self.x_windows)
        torch.clear_autocast_cache()
        return {i: gradient_edge(t) for i, t in enumerate(tensors) if t.requires_grad}

    def reverse(
        self, roots: Sequence[tuple[GradientEdge, Tensor]], targets: Sequence[GradientEdge]
    ) -> Sequence[Tensor | None]:
        self._seen.clear()
        self._cut.phase = Phase.REVERSING
        try:
            return backpropagate([edge for edge, _ in roots], [grad for _, grad in roots], targets)
        finally:
            self._cut.phase = Phase.SHUT


def _requiring_grad(tensors: Sequence[Tensor]) -> list[int]:
    return [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
