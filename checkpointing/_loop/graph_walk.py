"""Walks the graph of each step as soon as the step has run.

A walk gives the step's *exits*, which are its edges to tensors from outside the segment, its
*trace*, and its constants. `_verify/trace.py` describes it, and the extension does it if it can.
Most steps have the trace and the exits of the step before them. Any other starts a `StepGraph`.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .. import _native
from .._torch.graph import Edge, Node, Ownership, node_number
from .._tree import tensors_in
from .._verify.constants import Constants, reduce_constants
from .._verify.events import Events
from .._verify.nodes import Held, Role
from .._verify.readings import Reader
from .._verify.signature import Structure, has_compiled_call, traced, with_inner_loops
from .._verify.trace import Tracer, Views
from .scope import StepLog, current, with_proxies

_MOST_SHAPES = 256  # A loop whose steps all differ forgets their traces after this many.


class StepGraph(NamedTuple):
    """Describes the graphs of consecutive steps that differ only in their constants."""

    start: int
    structure: Structure
    ordered: list[Edge]  # The exits that `structure.is_exit` marks.
    exits: list[Edge]  # These are the same, unless the steps call compiled code.
    carried: list[Edge]  # Those tensors from outside that the step was given in its state.
    constants: list[Sequence[Any]]  # The fields of each step's `Constants`.


class Graph(NamedTuple):
    """The nodes that some steps have made, and their edges to tensors from outside the segment."""

    nodes: Sequence[Node] = ()  # Those of each `StepGraph`'s first step, or see `keeps_nodes`.
    state_exits: Sequence[Edge] = ()  # The state depends on these.
    y_exits: Sequence[Edge] = ()  # A `y` depends on these.
    steps: Sequence[StepGraph] = ()


class Walks:
    """What the walkers of one pass share. `foreign` is as in `Ownership`."""

    def __init__(self, foreign: Collection[Node], log: StepLog, *, verifies: bool) -> None:
        self.foreign, self.log, self.verifies = foreign, log, verifies
        self.has_convolution = False
        self.removed_hooks: list[int] = []  # See `Events`.
        self.keeps_nodes = False  # Whether a `Graph` has the nodes of every step.
        self.shapes: dict[bytes, Any] = {}  # The `Structure` of each trace.
        self.reader = Reader()
        self._newest_foreign = 0, -1  # How many `foreign` there were, and their highest number.

    def has_only_older(self, number: int) -> bool:
        """Whether all `foreign` nodes are numbered below that, so a number shows a node's maker."""
        if self._newest_foreign[1] < number and self._newest_foreign[0] != len(self.foreign):
            self._newest_foreign = len(self.foreign), max(map(node_number, self.foreign))
        return self._newest_foreign[1] < number

    def structure_of(self, trace: bytes) -> Structure:
        if (structure := self.shapes.get(trace)) is None:
            if len(self.shapes) >= _MOST_SHAPES:
                self.shapes.clear()
            structure = self.shapes[trace] = Structure.of(trace)
        self.has_convolution |= structure.has_convolution
        return structure


class GraphWalker:
    """Gathers the `Graph` of one segment's steps. A `Block` calls the first three methods."""

    def __init__(self, walks: Walks, ownership: Ownership) -> None:
        self.count = 0  # The number of steps since the last `take`.
        self._walks, self._ownership = walks, ownership
        self._events = Events(walks.removed_hooks, walks.reader)
        self._walker: Any = None  # It holds edges, so it lives only until the next `take`.
        self._foreign: Collection[Node] | None = None
        self._has_proxies = False
        self._was_plain = False  # Whether its trace says all about the latest step's structure.
        self._nodes: list[Node] = []
        self._state_exits: list[Edge] = []
        self._y_exits: list[Edge] = []
        self._steps: list[StepGraph] = []

    def begin(self, carry: Any) -> None:
        """The steps of one call are about to run."""
        walks, opened_at = self._walks, self._ownership.first
        if self._walker is None:
            self._walker = _native.implementation().StepWalker(opened_at, walks.verifies)
        self._foreign = None if walks.has_only_older(opened_at) else walks.foreign
        self._events.clear()
        if walks.verifies:
            self._events.start()
        # A replay computes with the proxy of a captured tensor, also where the state holds that.
        self._has_proxies = bool(current().proxies)
        self._walker.begin(with_proxies(tensors_in(carry)))

    def after_step(self, step: int, x: list[Tensor], carry: Any, ys: list[Tensor]) -> None:
        """`x` may be empty if none of its tensors requires grad."""
        walker, events, state = self._walker, self._events, tensors_in(carry)
        if self._has_proxies:
            state, ys = with_proxies(state), with_proxies(ys)
        is_repeat = walker.walk(state, ys, x, self._foreign) and self._was_plain
        if not is_repeat:
            self._describe(step)
        elif self._walks.keeps_nodes:
            self._nodes += walker.nodes()
        self._was_plain = True
        constants: Sequence[Any]
        if events.hooks or events.calls or self._walks.log.inner_shapes:
            constants = self._end_eventful_step(step, state + ys)
        else:
            constants = walker.end_step()
        if constants[-1]:
            constants = *constants[:-1], self._walks.reader.read(constants[-1], state + ys)
        self._steps[-1].constants.append(constants)
        self.count += 1

    def end(self) -> None:
        """No more steps run for now. This must follow `begin`, also after an error."""
        self._events.stop()

    def take(self) -> Graph:
        """What is new since the last call."""
        graph = Graph(self._nodes, self._state_exits, self._y_exits, self._steps)
        self._nodes, self._state_exits, self._y_exits, self._steps = [], [], [], []
        self._walker, self.count = None, 0
        self._events.clear()
        return graph

    def _describe(self, step: int) -> None:
        carried, state_exits, y_exits = self._walker.exits()
        self._nodes += self._walker.nodes()
        self._state_exits += state_exits
        self._y_exits += y_exits
        structure, exits = self._walks.structure_of(self._walker.trace()), state_exits + y_exits
        self._steps.append(StepGraph(step, structure, exits, exits, carried, []))

    def _end_eventful_step(self, step: int, results: list[Tensor]) -> Constants:
        """Adds the step's compiled calls, its hooks and the loops that have run inside it."""
        walker, events, graph = self._walker, self._events, self._steps[-1]
        nodes, given, trace = walker.nodes(), walker.given(), walker.trace()
        structure, ordered, constants = graph.structure, graph.ordered, None
        if has_compiled_call(nodes, events):
            views = Views(memoryview(trace).cast("q")[0])
            own = self._ownership._replace(first=walker.first())
            tracer = Tracer(own, self._ownership, given, views, call_of=events.call_of)
            (collapsed, constants), ordered = traced(results, tracer)
            structure = collapsed.in_place_of(structure)
            nodes = [node for node in tracer.nodes if not events.call_of(node)]
        of_hooks = events.constants_of_hooks(nodes, given, graph.carried)
        of_nodes = Constants(*walker.end_step())
        if constants is None:
            constants = of_nodes
        else:
            # If the calls have made the same ordinary nodes in both passes, those show even more.
            key = self._walks.structure_of(trace).whole
            listed = self._walks.reader.read(of_nodes.listed, results) if key else ()
            nested = Held({key: of_nodes._replace(listed=listed)} if key else {}, Role.SAVED)
            constants = constants._replace(listed=(*constants.listed, nested))
        if of_hooks:
            constants = constants.plus(reduce_constants(of_hooks, results), 0)
        if inner := self._walks.log.take_inner_shapes():
            structure, constants = with_inner_loops(structure, constants, inner)
        events.clear()
        if structure != graph.structure:
            if not graph.constants:  # This very step has started it.
                self._steps.pop()
            self._steps.append(StepGraph(step, structure, ordered, graph.exits, graph.carried, []))
            self._was_plain = False
        return constants
