"""Lists the nodes of a step's graph and their connections. `csrc/walk.cpp` is the native twin.

The two passes put their segments' boundaries at different steps, and may find their tensors in
different layouts. So a trace leaves out where the step's inputs came from, and passes through the
nodes that only change a layout. It is a sequence of 64-bit words:

- The `Views` of the state that the step was given, and the number of given tensors.
- For each given tensor, -1 if it does not require grad. Otherwise twice the first place that holds
  the same tensor, plus one if that tensor is from outside the segment.
- Four words for each edge, depth first from the results. `Tag` says what they are.
- The number of results that are state.
"""

import array
import enum
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor

from .._torch.graph import Edge, Node, Ownership, edge_of, next_node_number, node_number
from .._torch.modes import without_function_modes
from .._torch.objects import base_of, dispatches_in_python, is_view
from .constants import reduce_constants
from .events import CompiledCall
from .nodes import kind_of, read_function, read_operator, word_for

_NO_EDGE: Edge = (None, 0)


class Tag(enum.IntEnum):
    NO_EDGE = 0
    NODE = 1  # Then come the edge's output number, the word for the node's kind, and its edges.
    SEEN = 2  # Then come the edge's output number and the node's number in the trace.
    INPUT = 3  # Then come zero, its place among the given tensors or -1, and 1 if it is an exit.


_NO_EDGE_WORDS, _NODE, _SEEN, _INPUT = (0, 0, 0, 0), *map(int, list(Tag)[1:])


class Views(enum.IntEnum):
    """An update of a view is recorded on its base, and a state at a boundary has no views."""

    NONE = 0
    SEPARATE = 1  # The update then has a node of another kind in the same place.
    TIED = 2  # The update may change other parts of the graph too.


class Tracer:
    """Takes one trace. An *exit* is an edge to a tensor that `segment` does not own.

    `step` owns the nodes to list. `call_of` gives the call to list in place of a node, if any.
    """

    def __init__(
        self,
        step: Ownership,
        segment: Ownership,
        given: Sequence[Edge] = (),
        views: Views = Views.NONE,
        *,
        reads_constants: bool = True,
        call_of: Callable[[Node], CompiledCall | None] | None = None,
    ) -> None:
        self._step, self._segment = step, segment
        self._reads_constants, self._call_of = reads_constants, call_of
        self._places: dict[Edge, int] = {}
        self._numbers: dict[Any, int] = {}
        self.words = [views, len(given)]
        self.nodes: dict[Node, None] = {}  # These include the ones that only change a layout.
        self.constants: list[Any] = []
        self.carried: list[Edge] = []  # The exits among the given tensors.
        for place, edge in enumerate(given):
            first, outside = self._places.setdefault(edge, place), self._way_out(edge)
            self.carried += [outside] if outside else []
            self.words.append(-1 if edge[0] is None else 2 * first + bool(outside))

    def follow(self, roots: Sequence[Edge]) -> list[Edge]:
        """Adds what is new under `roots`. Returns an exit for each edge that leads to one."""
        exits: list[Edge] = []
        pending, words, places = list(reversed(roots)), self.words, self._places
        (first, foreign), last = self._step, next_node_number()
        while pending:
            edge = node, output = pending.pop()
            if node is None:
                words += _NO_EDGE_WORDS
            elif first <= node_number(node) < last and node not in foreign:
                pending += self._enter(node, output)[::-1]
            else:
                outside = self._way_out(edge)
                exits += [outside] if outside else []
                words += _INPUT, 0, places.get(edge, places.get(outside or edge, -1)), bool(outside)
        return exits

    def trace(self, state_size: int) -> bytes:
        return array.array("q", [*self.words, state_size]).tobytes()

    def _enter(self, node: Node, output: int) -> Sequence[Edge]:
        """Lists one of the step's own nodes. Returns the edges that are still to be followed."""
        self.nodes[node], kind = None, kind_of(node)
        if kind.is_layout:
            return node.next_functions
        if call := self._call_of and self._call_of(node):
            node, output = call, 0
        count = len(self._numbers)
        if (number := self._numbers.setdefault(node, count)) < count:
            self.words += _SEEN, output, number, 0
            return ()
        word, edges = kind.word, node.next_functions
        if call or kind.is_function:
            word, constants = (
                (word_for("a compiled call"), call.constants)
                if call
                else read_function(node, self._reads_constants)
            )
            self.constants += constants
        elif self._reads_constants and (kind.scalars or kind.tensors or kind.updates_a_view):
            self.constants += read_operator(node, kind)
        self.words += _NODE, output, word, len(edges)
        return edges

    def _way_out(self, edge: Edge) -> Edge | None:
        """The exit that `edge` is, or leads to through casts."""
        node = edge[0]
        if node is None:
            return None
        if not self._segment.owns(node):
            return edge
        # Autocast casts a weight in the segment's first step, and later steps share that cast.
        return self._way_out(node.next_functions[0]) if kind_of(node).is_cast else None


class StepWalker:
    """Traces one step after another. `_native/extension.pyi` documents its methods."""

    def __init__(self, opened_at: int, reads_constants: bool) -> None:
        self._opened_at, self._reads_constants = opened_at, reads_constants
        self._found: Any = None

    def begin(self, state: list[Tensor]) -> None:
        self._given, self._views = edges_to(state), views_among(state)
        self._first = next_node_number()

    def walk(
        self,
        state: list[Tensor],
        ys: list[Tensor],
        x: list[Tensor],
        foreign: Container[Node] | None,
    ) -> bool:
        self._state, self._ys, self._given = state, ys, self._given + edges_to(x)
        roots = edges_to(state), edges_to(ys)
        step, segment = (Ownership(n, foreign or ()) for n in (self._first, self._opened_at))
        tracer = self._tracer = Tracer(
            step, segment, self._given, self._views, reads_constants=self._reads_constants
        )
        exits = tracer.carried, *map(tracer.follow, roots)
        previous, self._found = self._found, (tracer.trace(len(state)), exits)
        return self._found == previous

    def trace(self) -> bytes:
        return self._found[0]

    def exits(self) -> tuple[list[Edge], list[Edge], list[Edge]]:
        return self._found[1]

    def nodes(self) -> list[Node]:
        return list(self._tracer.nodes)

    def given(self) -> list[Edge]:
        return self._given

    def first(self) -> int:
        return self._first

    def end_step(self) -> tuple[Any, ...]:
        constants = reduce_constants(self._tracer.constants, self._state + self._ys)
        self.begin(self._state)
        del self._tracer, self._state, self._ys
        return constants


def edges_to(tensors: Sequence[Tensor | None]) -> list[Edge]:
    """An edge for each, which is empty if the tensor does not require grad."""
    with without_function_modes():
        return [edge_of(t) if t is not None and t.requires_grad else _NO_EDGE for t in tensors]


def views_among(state: Sequence[Tensor]) -> Views:
    with without_function_modes():
        views = [(tensor, base_of(tensor)) for tensor in state if is_view(tensor)]
        if not views:
            return Views.NONE
        shares_a_base = len({id(base_of(t)) for t in state}) < len(set(map(id, state)))
        is_strided = all(
            (view.dtype, view.is_conj(), view.is_neg())
            == (base.dtype, base.is_conj(), base.is_neg())
            and not dispatches_in_python(type(view))
            for view, base in views
        )
    return Views.SEPARATE if is_strided and not shares_a_base else Views.TIED
