"""Verifies that each replayed step builds the graph that it built in the forward pass."""

import array
import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._torch.graph import Edge, edge_of, is_leaf_node
from ..._verify.constants import KEPT, PACKED, Constants
from ..._verify.listed import Differences
from ..._verify.signature import OTHER_CONSTANTS, OTHER_CONSTANTS_FROM, Structure, other_graph
from .. import scope
from ..boundary.captures import Captures
from ..graph_walk import StepGraph
from ..segment import Segment, Steps
from ..static import BROKEN_PROMISE
from . import Guard


class _Step(NamedTuple):
    """A `StepGraph` that holds no node. Tensors are given by their ids."""

    structure: Structure
    ordered: tuple[int | None, ...]  # The captured tensor behind each edge to an input, if any.
    used: frozenset[int]
    carried: frozenset[int]
    is_promised: bool = False  # Whether the step built no graph, and is only said to be like this.

    def only(self, known: set[int]) -> "_Step":
        ordered = tuple([key if key in known else None for key in self.ordered])
        return self._replace(ordered=ordered, used=self.used & known, carried=self.carried & known)


class ConstantLog:
    """The constants of each step, in 48 bytes for each one that differs from the step before it."""

    def __init__(self) -> None:
        self._starts, self._records = array.array("q"), bytearray()
        self._listed: list[tuple[Any, ...]] = []
        self._latest: Sequence[Any] = ()

    def add(self, start: int, constants: Iterable[Sequence[Any]]) -> None:
        for step, fields in enumerate(constants, start):
            if fields != self._latest:
                self._starts.append(step)
                self._records += PACKED.pack(*fields[:KEPT])
                self._listed.append(fields[-1])
                self._latest = fields

    def first_difference(
        self, start: int, constants: Iterable[Sequence[Any]], differences: Differences
    ) -> int | None:
        """The first of the steps from `start` on that had other constants."""
        starts, index, checked = self._starts, bisect.bisect_right(self._starts, start) - 1, None
        for step, now in enumerate(constants, start):
            if index + 1 < len(starts) and starts[index + 1] == step:
                index, checked = index + 1, None
            if now != checked:
                then = PACKED.unpack_from(self._records, index * PACKED.size)
                if differences.differ((*then, self._listed[index]), checked := now):
                    return step
        return None


class GraphReference(Guard):
    """Gathers the graph of every step of the forward pass. Equal neighbours share one entry."""

    def __init__(self, captures: Captures, *, static: bool) -> None:
        self.constants = ConstantLog()
        self.captures, self._static = captures, static
        self.reachable: set[int] = set()  # The captured tensors that the caller is known to have.
        self._starts: list[int] = []
        self._steps: list[_Step | None] = []  # None is for steps that built no graph.
        self._pending: list[tuple[int, _Step | None]] = []
        self._latest: _Step | None = None
        # The constants of all the steps are summed only for a loop around this one.
        self._total = None if scope.current().log is None else Constants()
        self._listed: list[Any] = []

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        if not steps.graph.steps:
            like = self._latest if self._static else None
            self._pending.append((steps.start, like and like._replace(is_promised=True)))
        for graph in steps.graph.steps:
            used, carried = (frozenset(self._ids(edges)) for edges in (graph.exits, graph.carried))
            ordered = _by_input(graph.structure, self._ids(graph.ordered))
            self._latest = _Step(graph.structure, ordered, used, carried)
            self._pending.append((graph.start, self._latest))
            self.constants.add(graph.start, graph.constants)
            if self._total is not None:
                for step, constants in enumerate(graph.constants, graph.start):
                    self._total = self._total.plus((*constants[:-1], ()), step)
                    self._listed += constants[-1]

    def after_release(self) -> None:
        """Only now is it known which leaves are captured, and which the steps made themselves."""
        for start, step in self._pending:
            step = step and step.only(self.captures.preexisting)
            if not self._steps or step != self._steps[-1]:
                self._starts.append(start)
                self._steps.append(step)
        self._pending = []
        self._latest = self._steps[-1] if self._steps else None

    def finish(self) -> None:
        self.reachable = self.captures.reachable_ids()

    def between(self, start: int, stop: int) -> Iterable[tuple[int, int, _Step | None]]:
        """The runs of equal steps in that range, each with its start and its stop."""
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        last = bisect.bisect_left(self._starts, stop)
        starts = [max(start, step) for step in self._starts[first:last]]
        return zip(starts, [*starts[1:], stop], self._steps[first:last])

    def digest(self) -> Any:
        """What `with_inner_loops` needs, for the step of an enclosing loop that this runs in."""
        steps = [step for step in self._steps if step is not None]
        trees = [(step.structure.tree, step.structure.inner) for step in steps]
        if self._total is None or len(steps) < len(self._steps) or any(None in t for t in trees):
            return None, None
        # The enclosing step may give this loop one tensor in one pass, and two aliases in another.
        # The order of the captured tensors is comparable only if their number is the same.
        keys = dict.fromkeys(key for step in steps for key in step.ordered)
        numbers = {key: number for number, key in enumerate(keys)}
        orders = [(s.structure.sources, *map(numbers.get, s.ordered)) for s in steps]
        aliasing = self._hash_of([step.structure.aliasing for step in steps])
        order = Constants(readable=hash((len(numbers), aliasing)), exact=self._hash_of(orders))
        return self._hash_of(trees), self._total.plus(
            order._replace(listed=tuple(self._listed)), -2
        )

    def _hash_of(self, items: Sequence[Any]) -> int:
        """`items` has one for each run of equal steps. The hash is of where they change."""
        runs = zip(self._starts, items, [None, *items])
        return hash(tuple([(start, item) for start, item, before in runs if item != before]))

    def _ids(self, edges: Sequence[Edge]) -> list[int]:
        tensors = self.captures.tensors
        return [id(e[0].variable if is_leaf_node(e[0]) else tensors.get(e)) for e in edges]


class GraphVerifier(Guard):
    """Compares replayed steps with the reference.

    `proxies` are those that the replay uses, keyed by the id of the captured tensor. `rounding` is
    as in `Comparison`.
    """

    def __init__(
        self,
        reference: GraphReference,
        proxies: Mapping[int, Tensor],
        *,
        static: bool,
        rounding: torch.dtype | None = None,
    ) -> None:
        self._differences, self._differing = Differences(rounding), list[int]()
        self._reference, self._hint = reference, f"{BROKEN_PROMISE} " if static else ""
        captures = reference.captures
        # For each edge to a captured tensor or to its proxy, that tensor's id.
        self._ids = {e: id(t) for e, t in captures.tensors.items() if id(t) in captures.preexisting}
        with torch.enable_grad():
            self._ids |= {
                edge_of(proxies[key]): key for key in self._ids.values() if key in proxies
            }

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self._compare(steps.graph.steps, segment.stop)

    def finish(self) -> None:
        """Other constants mostly give other values too, and the error for those says more."""
        if self._differing:
            raise other_graph(min(self._differing), OTHER_CONSTANTS)

    def check(self, graphs: Sequence[StepGraph], stop: int) -> None:
        """Checks a replay that has ended at the step `stop`, and has no other events."""
        self._compare(graphs, stop)
        self.finish()

    def _compare(self, graphs: Sequence[StepGraph], stop: int) -> None:
        for graph in graphs:
            end = min(stop, graph.start + len(graph.constants))
            for first, last, then in self._reference.between(graph.start, end):
                constants = graph.constants[first - graph.start : last - graph.start]
                if then is not None and self._check_nodes(then, graph, first):
                    log = self._reference.constants
                    step = log.first_difference(first, constants, self._differences)
                    self._differing += [] if step is None else [step]
        start = graphs[0].start if graphs else stop
        self._differences.leave_to_backward(lambda: other_graph(start, OTHER_CONSTANTS_FROM))

    def _check_nodes(self, then: _Step, graph: StepGraph, start: int) -> bool:
        """Returns whether the constants can be compared too."""
        then.structure.check(graph.structure, start, self._hint)
        used, carried = ({*map(self._ids.get, edges)} for edges in (graph.exits, graph.carried))
        # A captured tensor in the state is seen as such only until the next boundary.
        changed = (used ^ then.used) - carried - then.carried - {None}
        # A leaf that a step made, and that only its graph kept alive, is made anew.
        if changed & (used | self._reference.reachable) or (changed and None not in used):
            raise other_graph(start, "leads to other captured tensors", self._hint)
        if then.is_promised or not then.structure.lines_up_with(graph.structure):
            return not then.is_promised and then.structure.has_the_order_of(graph.structure)
        ordered = _by_input(graph.structure, map(self._ids.get, graph.ordered))
        if any(None not in pair and pair[0] != pair[1] for pair in zip(then.ordered, ordered)):
            raise other_graph(start, "uses the captured tensors in another order")
        then.structure.check_sources(graph.structure, start)
        return True


def _by_input(structure: Structure, exits: Iterable[int | None]) -> tuple[int | None, ...]:
    rest = iter(exits)
    return tuple([next(rest) if is_exit else None for is_exit in structure.is_exit])
