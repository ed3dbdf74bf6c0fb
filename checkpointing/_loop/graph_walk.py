"""Walks the graph of each step as soon as the step has run.

A walk gives the step's *exits*, which are its edges to tensors from outside the segment, and its
*trace*, which lists its nodes and their connections. A step whose trace or exits differ from the
previous step's is *described* by a `StepGraph`, with a `Signature` to verify it by. Reading the
signature's constants is slow, so that is done only for a few steps, which are *probed*.
"""

import functools
from collections.abc import Collection, Container, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _native
from .._torch.graph import (
    Edge,
    Node,
    Ownership,
    cast_node_type,
    edge_of,
    next_node_number,
    node_number,
)
from .._torch.node_names import is_convolution
from .._torch.objects import is_view
from .._tree import tensors_in
from .._verify.signature import Signature, constants_of, shape_of
from .scope import StepLog

_MOST_SHAPES = 256  # A loop whose steps all differ forgets their shapes after this many.
_NO_EDGE: Edge = (None, 0)
_NONE, _OLDER = -1, -2  # These stand in a trace for no node, and for a node from before the step.


class StepGraph(NamedTuple):
    """Describes the graph of the step `start`, and of those up to the next description."""

    start: int
    signature: Signature  # It has the constants for a few steps only.
    exits: list[Edge]  # The edges to tensors from outside the segment.
    carried: list[Edge]  # Those tensors from outside that the step was given in its state.


class Graph(NamedTuple):
    """The nodes that some steps have made, and their edges to tensors from outside the segment."""

    nodes: Sequence[Node] = ()  # Those of the described steps, or of all with `keeps_nodes`.
    state_exits: Sequence[Edge] = ()  # The state depends on these.
    y_exits: Sequence[Edge] = ()  # A `y` depends on these.
    steps: Sequence[StepGraph] = ()


class Walks:
    """What the walkers of one pass share.

    `foreign` is as in `Ownership`. The forward pass takes the constants of each step that has a new
    shape or whose number is a power of two. A replay is given those steps as `probed`.
    """

    def __init__(
        self, foreign: Collection[Node], log: StepLog, probed: Container[int] | None = None
    ) -> None:
        self.foreign, self.log, self.probed = foreign, log, probed
        self.has_convolution = False
        self.keeps_nodes = False  # Whether a `Graph` has the nodes of every step.
        self.shapes: dict[Any, int | None] = {}  # By the trace of the walk, which is cheap to take.
        self._newest_foreign = 0, -1  # How many `foreign` there were, and their highest number.

    def has_only_older(self, number: int) -> bool:
        """Whether all `foreign` nodes are numbered below that, so a number shows a node's maker."""
        if self._newest_foreign[1] < number and self._newest_foreign[0] != len(self.foreign):
            self._newest_foreign = len(self.foreign), max(map(node_number, self.foreign))
        return self._newest_foreign[1] < number


class GraphWalker:
    """Gathers the `Graph` of one segment's steps. A `Block` calls `begin` and `after_step`.

    Most steps are like the one before them. The extension sees that, and those are not walked.
    """

    def __init__(self, walks: Walks, ownership: Ownership) -> None:
        self.count = 0  # The number of steps since the last `take`.
        self._walks, self._ownership, self._first = walks, ownership, ownership.first
        self._cast: Any = cast_node_type()
        self._next_step = -1
        self._may_skip = False  # Whether a step like the latest would add nothing to the `Graph`.
        self._previous: Any = None
        self._carried: list[Edge] = []
        self._had_views = False
        self._nodes: list[Node] = []
        self._state_exits: list[Edge] = []
        self._y_exits: list[Edge] = []
        self._steps: list[StepGraph] = []

    @functools.cached_property
    def _finder(self) -> Any:
        return _native.implementation().RepeatFinder(self._ownership.first, self._cast.__name__)

    def begin(self, start: int, carry: Any) -> None:
        """The steps of one call are about to run."""
        if start != self._next_step:  # Otherwise it goes on from the step that it saw last.
            self._had_views = any(map(is_view, tensors_in(carry)))
            self._previous, self._may_skip = None, False
        self._may_skip = self._may_skip and self._walks.has_only_older(self._ownership.first)
        self._first = next_node_number()

    def after_step(self, step: int, carry: Any, ys: list[Tensor]) -> None:
        state, walks = tensors_in(carry), self._walks
        is_probed = step & (step - 1) == 0 if walks.probed is None else step in walks.probed
        is_repeat = self._may_skip and self._finder.repeats(state + ys, self._first)
        if not is_repeat or is_probed or walks.log.inner_shapes:
            could_skip = self._may_skip
            self._walk(step, state, ys, is_probed)
            if self._may_skip and not could_skip:  # The next step is compared with this one.
                self._finder.repeats(state + ys, self._first)
        self._first, self._next_step, self.count = next_node_number(), step + 1, self.count + 1

    def _walk(self, step: int, state: list[Tensor], ys: list[Tensor], is_probed: bool) -> None:
        """Without the extension this is the hottest loop, so it calls no helper for most nodes."""
        roots = [
            (node, tensor.output_nr) if (node := tensor.grad_fn) is not None else _leaf_edge(tensor)
            for tensor in (*state, *ys)
        ]
        first, last, (opened_at, foreign) = self._first, next_node_number(), self._ownership
        walks, cast = self._walks, self._cast
        numbers: dict[Node, int] = {None: _NONE}  # The nodes of the step, in the order of the walk.
        trace: list[Any] = []
        state_exits: list[Edge] = []
        y_exits: list[Edge] = []
        note = trace.append
        for edges, exits in ((roots[: len(state)], state_exits), (roots[len(state) :], y_exits)):
            for edge in edges:  # This list grows.
                child = edge[0]
                if child in numbers:
                    note(numbers[child])
                elif first <= (number := child._sequence_nr()) < last and child not in foreign:
                    numbers[child] = len(trace)
                    note(type(child))
                    edges += child.next_functions
                else:
                    note(_OLDER)
                    if not opened_at <= number < first or child in foreign:
                        exits.append(edge)
                    elif type(child) is cast and (outside := self._outside(edge)):
                        exits.append(outside)
        inner = walks.log.take_inner_shapes() if walks.log.inner_shapes else ()
        seen = trace, inner, self._had_views, state_exits, y_exits, self._carried
        is_described = seen != self._previous or is_probed
        if is_described or walks.keeps_nodes:
            nodes = list(numbers)[1:]
            self._nodes += nodes
        if is_described:
            self._previous = seen
            self._state_exits += state_exits
            self._y_exits += y_exits
            key = tuple(trace), tuple(inner), self._had_views
            self._describe(step, key, roots, nodes, state_exits + y_exits, is_probed)
        given, self._carried, self._had_views = (self._carried, self._had_views), [], False
        for tensor, root in zip(state, roots):
            self._had_views |= is_view(tensor)
            may_be_outside = root[0] not in numbers or type(root[0]) is cast
            if may_be_outside and (outside := self._outside(root)):
                self._carried.append(outside)
        is_alike = not (inner or walks.keeps_nodes) and given == (self._carried, self._had_views)
        self._may_skip = is_alike and not is_described and walks.has_only_older(opened_at)

    def take(self) -> Graph:
        """What is new since the last call."""
        graph = Graph(self._nodes, self._state_exits, self._y_exits, self._steps)
        self._nodes, self._state_exits, self._y_exits, self._steps = [], [], [], []
        self._next_step, self.count = -1, 0
        return graph

    def _outside(self, edge: Edge) -> Edge | None:
        """The tensor from outside the segment that `edge` leads to, at once or through a cast."""
        node = edge[0]
        if node is None:
            return None
        if not self._ownership.owns(node):
            return edge
        # Autocast casts a weight in the segment's first step, and later steps share that cast.
        return self._outside(node.next_functions[0]) if isinstance(node, self._cast) else None

    def _describe(
        self,
        step: int,
        key: Any,
        roots: list[Edge],
        nodes: list[Node],
        exits: list[Edge],
        is_probed: bool,
    ) -> None:
        shapes, (_, inner, had_views) = self._walks.shapes, key
        is_new = key not in shapes
        if is_new:
            if len(shapes) >= _MOST_SHAPES:
                shapes.clear()
            self._walks.has_convolution |= any(is_convolution(node.name()) for node in nodes)
            own = shape_of(roots, nodes, inputs_are_views=had_views)
            shapes[key] = None if own is None or None in inner else hash((own, inner))
        probes = is_probed or (is_new and self._walks.probed is None)
        constants = constants_of(nodes) if probes else None
        self._steps.append(StepGraph(step, Signature(shapes[key], constants), exits, self._carried))


def _leaf_edge(tensor: Tensor) -> Edge:
    return edge_of(tensor) if tensor.requires_grad else _NO_EDGE
