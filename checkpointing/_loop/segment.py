"""Consecutive steps that share one autograd graph."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._torch.exchange import become
from .._torch.graph import (
    Edge,
    Node,
    Ownership,
    backpropagate,
    edges_of,
    gradient_edge,
    is_wanted,
)
from .._tree import Nest, flatten
from .block import BlockCall
from .boundary.crossing import Crossing
from .boundary.entry import Boundary, History, Phase
from .graph_walk import Graph, GraphWalker, Walks

# Groups of state tensors that share an entry node, each with the tensors that it was computed from.
Lineage = list[tuple[list[int], list[int]]]


class Window(NamedTuple):
    """The edge through which the gradient passes for some steps of one leaf of `xs` or `ys`."""

    leaf: int
    start: int
    stop: int
    edge: GradientEdge


class Steps(NamedTuple):
    """What one call of the block has added to a segment. They end at `segment.stop`."""

    start: int
    surrogate_losses: list[Tensor]
    ys: Sequence[Tensor] = ()  # Only a replay reports them.
    graph: Graph = Graph()  # It is empty for steps that were not walked.


class Segment:
    """Holds the working state, and the graph that leads to it from the step `start`.

    A block does the computing. The segment knows where gradients enter and leave that graph.
    `recorded` is the range of steps that the schedule wants to keep the graph of. It is empty for a
    segment that only advances, and whose graph is dropped.
    """

    def __init__(
        self,
        state: Crossing,
        start: int,
        recorded: range,
        walks: Walks,
        history: History | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        # Otherwise autocast would give this segment a weight's cast from another segment's graph.
        torch.clear_autocast_cache()
        self.start, self.stop, self.recorded = start, start, recorded
        self.entry_structure = state.nest.structure
        self.entries: dict[int, GradientEdge] = {}  # Keyed by the index of the state tensor.
        self.x_windows: list[Window] = []
        self.y_windows: list[Window] = []
        self.ownership = Ownership.from_now(walks.foreign)  # It owns the entries too.
        self.boundary, self._history = Boundary(), history
        self.walker: GraphWalker | None = GraphWalker(walks, self.ownership)
        self.is_walked = True  # Whether the walker has been shown every step.
        self._seen: set[Node] = {None}
        self._walked_to = start, 0  # The step, and the index into `y_windows`, that come next.
        self._earliest_nodes: Sequence[Node] = []
        # The tensors that require grad and have crossed directly, by their indices.
        self.direct = {index: state.nest.tensors[index] for index in state.direct}
        self.direct_edges = edges_of(self.direct.values())
        tensors = self._enter_state(state.nest.tensors, lineage)
        become(tensors, state.objects)
        self._state: Nest | None = state.nest._replace(tensors=tensors)
        self._containers: list[Any] = []
        self.carry = state.nest.structure.build(
            tensors, state.nest.originals, state.containers, self._containers
        )
        self._of_steps = Ownership.from_now(walks.foreign)  # This owns only the steps' nodes.

    @property
    def state(self) -> Nest:
        """The carry, flattened."""
        if self._state is None:
            self._containers = []
            self._state = flatten(self.carry, containers=self._containers)
        return self._state

    @property
    def containers(self) -> dict[int, Any]:
        """The mutable containers of the carry, by their numbers."""
        return dict(enumerate(self._containers)) if self.state and self._containers else {}

    def extend(self, call: BlockCall, xs: list[Tensor], stop: int, first_leaf: int) -> list[Tensor]:
        """Runs the steps up to `stop` on those windows of `xs`.

        Returns the windows of `ys`, whose leaves are numbered from `first_leaf`.
        """
        history = self._history and self._history.of_xs
        for index, x, edge in self._enter(xs, _requiring_grad(xs), history):
            xs[index] = x
            self.x_windows.append(Window(index, self.stop, stop, edge))
        self._state, self.boundary.phase = None, Phase.RUNNING
        try:
            self.carry, ys = call(self.carry, xs, self.stop, stop)
        finally:
            self.boundary.phase = Phase.CLOSED
        for index, y in enumerate(ys, first_leaf):
            if y.requires_grad:
                self.y_windows.append(Window(index, self.stop, stop, gradient_edge(y)))
        self.stop = stop
        return ys

    def crossing_directly(self, *, has_kernels: bool = False) -> list[int]:
        """The indices of the state tensors that require grad, and that no step has computed.

        Kernels that build no graph return leaves in place of the tensors that they compute.
        """
        tensors, owns = self.state.tensors, self.ownership.owns
        indices = [i for i, t in enumerate(tensors) if t.requires_grad and not owns(t.grad_fn)]
        if has_kernels and indices:
            given = set(map(id, self.direct.values()))
            return [i for i in indices if id(tensors[i]) in given or not tensors[i].is_leaf]
        return indices

    def leave(
        self,
        direct: Collection[int],
        containers: Mapping[int, Any] | None = None,
        *,
        keeps_objects: bool = False,
    ) -> Crossing:
        """Takes the graph out of the state, and out of its containers or those that are given.

        With `keeps_objects`, the tensors go on as the same objects, and `state` gets new ones.
        """
        state, made = self.state, list[Any]()
        tensors = [
            t.detach().requires_grad_() if t.requires_grad and i not in direct else t
            for i, t in enumerate(state.tensors)
        ]
        if graphs := become(tensors, dict(enumerate(state.tensors)) if keeps_objects else {}):
            former = [graphs.get(index, tensor) for index, tensor in enumerate(state.tensors)]
            self._state = state._replace(tensors=former)
        if self._containers:
            refilled = self.containers if containers is None else containers
            state.structure.build(tensors, state.originals, refilled, made)
        objects = {index: tensors[index] for index in graphs}
        return Crossing(state._replace(tensors=tensors), direct, dict(enumerate(made)), objects)

    def new_graph(self, *, walk: bool = True) -> Graph:
        """The part of the graph that is new since the last call.

        Compiled steps are not shown to the walker. With `walk`, their graph is walked as a whole.
        """
        (step, count), self._walked_to = self._walked_to, (self.stop, len(self.y_windows))
        assert self.walker is not None
        is_complete, graph = self.walker.count == self.stop - step, self.walker.take()
        self.is_walked &= is_complete
        if walk and not is_complete:
            roots = edges_of(self.state.tensors)
            nodes, state_exits = self.walk(roots)
            y_nodes, y_exits = self.walk([window.edge[:2] for window in self.y_windows[count:]])
            graph = Graph(nodes + y_nodes, state_exits, y_exits)
        self._earliest_nodes = self._earliest_nodes or graph.nodes
        return graph

    def walk(self, roots: Sequence[Edge]) -> tuple[list[Node], list[Edge]]:
        """This segment's unseen nodes under `roots`, and the edges that leave the segment."""
        return self._of_steps.walk(roots, self._seen)

    def is_reached(self) -> bool:
        """Whether the running backward comes here by itself, from a tensor that has escaped."""
        edges = [*self.entries.values(), *(window.edge for window in self.x_windows[:1])]
        return any(map(is_wanted, [*self._earliest_nodes, *(edge.node for edge in edges)]))

    def seal(self, proxies: Mapping[int, Tensor]) -> "Recording":
        """Releases the state, and keeps only the graph."""
        tensors, structure, _ = self.state
        tensors = [proxies.get(id(tensor), tensor) for tensor in tensors]
        self.carry, self._state, self.walker = None, None, None
        self._containers, self.direct, self.direct_edges = [], {}, []
        self._seen = {None, *(edge.node for edge in self.entries.values())}
        self._seen.update(window.edge.node for window in self.x_windows)
        torch.clear_autocast_cache()
        ends = {i: gradient_edge(t) for i, t in enumerate(tensors) if t.requires_grad}
        return Recording(self, ends, structure.places())

    def reverse(
        self, roots: Sequence[tuple[GradientEdge, Tensor]], targets: Sequence[GradientEdge]
    ) -> Sequence[Tensor | None]:
        """Backpropagates from `roots`, each with its cotangent, and frees the graph."""
        self._seen.clear()
        self.boundary.phase = Phase.REVERSING
        try:
            return backpropagate([edge for edge, _ in roots], [grad for _, grad in roots], targets)
        finally:
            self.boundary.phase = Phase.CLOSED

    def _enter_state(self, state: list[Tensor], lineage: Lineage | None) -> list[Tensor]:
        tensors = list(state)
        for indices, parent_indices in lineage or [(_requiring_grad(state), [])]:
            indices = [i for i in indices if i not in self.direct] if self.direct else indices
            parents = [tensors[index] for index in parent_indices]
            for index, tensor, edge in self._enter(state, indices, self._history, parents):
                tensors[index], self.entries[index] = tensor, edge
        return tensors

    def _enter(
        self,
        tensors: Sequence[Tensor],
        indices: list[int],
        history: History | None,
        parents: Sequence[Tensor] = (),
    ) -> list[tuple[int, Tensor, GradientEdge]]:
        """Takes the tensors at `indices` across the boundary, through one entry node."""
        if not indices:
            return []
        entered = self.boundary.enter([tensors[index] for index in indices], history, parents)
        edge = gradient_edge(entered[0])
        self._seen.add(edge.node)
        return [(i, entered[nr], edge._replace(output_nr=nr)) for nr, i in enumerate(indices)]


class Recording(NamedTuple):
    """A sealed segment that waits for its backward."""

    segment: Segment
    ends: dict[int, GradientEdge]  # Where cotangents enter, by the index of the state tensor.
    places: list[int]  # `Structure.places` of the state that it ends with.


def _requiring_grad(tensors: Sequence[Tensor]) -> list[int]:
    return [index for index, tensor in enumerate(tensors) if tensor.requires_grad]
