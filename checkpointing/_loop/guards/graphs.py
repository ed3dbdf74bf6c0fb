"""Verifies that each replayed step builds the graph that it built in the forward pass."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..._torch.graph import Edge, edge_of, is_leaf_node
from ..._verify.signature import Signature, other_graph
from ..boundary.captures import Captures
from ..graph_walk import StepGraph
from ..segment import Segment, Steps
from ..static import BROKEN_PROMISE
from . import Guard

_MOST_PROBED = 64  # The constants of this many steps are kept.


class _Step(NamedTuple):
    """A `StepGraph` that holds no node. Tensors are given by their ids."""

    shape: int | None
    used: frozenset[int]
    carried: frozenset[int]


class GraphReference(Guard):
    """Gathers the graph of every step of the forward pass. Equal neighbours share one entry."""

    def __init__(self, captures: Captures, *, static: bool) -> None:
        self.constants: dict[int, list[float]] = {}  # This is keyed by the step.
        self.captures, self._static = captures, static
        self.reachable: set[int] = set()  # The captured tensors that the caller is known to have.
        self._starts: list[int] = []
        self._steps: list[_Step | None] = []  # None is for steps that built no graph.
        self._pending: list[tuple[int, _Step | None]] = []

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        if not steps.graph.steps and not self._static:  # Static steps are like the last graph.
            self._pending.append((steps.start, None))
        for start, (shape, constants), exits, carried in steps.graph.steps:
            self._pending.append((start, _Step(shape, self._ids(exits), self._ids(carried))))
            if constants is not None and len(self.constants) < _MOST_PROBED:
                self.constants[start] = constants

    def after_release(self) -> None:
        """Only now is it known which leaves are captured, and which the steps made themselves."""
        known = self.captures.preexisting
        for start, step in self._pending:
            if step is not None:
                step = _Step(step.shape, step.used & known, step.carried & known)
            if not self._steps or step != self._steps[-1]:
                self._starts.append(start)
                self._steps.append(step)
        self._pending = []

    def finish(self) -> None:
        self.reachable = self.captures.reachable_ids()

    def between(self, start: int, stop: int) -> Iterable[tuple[int, _Step | None]]:
        first = max(0, bisect.bisect_right(self._starts, start) - 1)
        last = bisect.bisect_left(self._starts, stop)
        starts = (max(start, step) for step in self._starts[first:last])
        return zip(starts, self._steps[first:last])

    def digest(self) -> int | None:
        """One shape for the whole loop, for the step of an enclosing loop that it runs in."""
        shapes = [step and step.shape for step in self._steps]
        if None in shapes:
            return None
        runs = zip(self._starts, shapes, [None, *shapes])
        return hash(tuple([(start, shape) for start, shape, before in runs if shape != before]))

    def _ids(self, edges: Sequence[Edge]) -> frozenset[int]:
        tensors = self.captures.tensors
        return frozenset(id(e[0].variable if is_leaf_node(e[0]) else tensors.get(e)) for e in edges)


class GraphVerifier(Guard):
    """Compares replayed steps with the reference.

    `proxies` are those that the replay uses, keyed by the id of the captured tensor.
    """

    def __init__(
        self, reference: GraphReference, proxies: Mapping[int, Tensor], *, static: bool
    ) -> None:
        self._reference, self._hint = reference, f"{BROKEN_PROMISE} " if static else ""
        captures = reference.captures
        # For each edge to a captured tensor or to its proxy, that tensor's id.
        self._ids = {e: id(t) for e, t in captures.tensors.items() if id(t) in captures.preexisting}
        with torch.enable_grad():
            self._ids |= {
                edge_of(proxies[key]): key for key in self._ids.values() if key in proxies
            }

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self.check(steps.graph.steps, segment.stop)

    def check(self, graphs: Sequence[StepGraph], stop: int) -> None:
        reference = self._reference
        for graph, end in zip(graphs, [*(graph.start for graph in graphs[1:]), stop]):
            used, carried = ({*map(self._ids.get, edges)} for edges in (graph.exits, graph.carried))
            for step, then in reference.between(graph.start, end):
                if then is None:
                    continue
                constants = reference.constants.get(step) if step == graph.start else None
                Signature(then.shape, constants).check(graph.signature, step, self._hint)
                # A captured tensor in the state is seen as such only until the next boundary.
                changed = (used ^ then.used) - carried - then.carried - {None}
                # A leaf that a step made, and that only its graph kept alive, is made anew.
                if changed & (used | reference.reachable) or (changed and None not in used):
                    raise other_graph(step, "leads to other captured tensors", self._hint)
