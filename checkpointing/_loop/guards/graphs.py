"""Verifies that each replayed step builds the graph that it built in the forward pass."""

import bisect
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ..._errors import CheckpointError
from ..._torch.graph import Edge, is_leaf_node
from ..._verify.compare import REMEDIES
from ..._verify.signature import missing_constant
from ..boundary.captures import Captures
from ..graph_walk import StepGraph
from ..segment import Segment
from ..static import BROKEN_PROMISE
from . import Guard, Steps

_MOST_PROBED = 64  # The constants of this many steps are kept.
OTHER_SHAPE = "has other operations or other inputs"


class _Signature(NamedTuple):
    """A `StepGraph` that holds no node. Tensors are given by their ids."""

    shape: int | None
    used: frozenset[int]
    carried: frozenset[int]


class GraphReference:
    """The signature of every step of the forward pass. Equal neighbours share one entry."""

    def __init__(self) -> None:
        self.constants: dict[int, list[float]] = {}  # Keyed by the step.
        self.reachable: set[int] = set()  # The captured tensors that the caller is known to have.
        self.starts: list[int] = []
        self.signatures: list[_Signature | None] = []  # None is for steps that built no graph.

    def append(self, start: int, signature: _Signature | None) -> None:
        if not self.signatures or signature != self.signatures[-1]:
            self.starts.append(start)
            self.signatures.append(signature)

    def between(self, start: int, stop: int) -> Iterable[tuple[int, _Signature | None]]:
        first = max(0, bisect.bisect_right(self.starts, start) - 1)
        last = bisect.bisect_left(self.starts, stop)
        starts = (max(start, step) for step in self.starts[first:last])
        return zip(starts, self.signatures[first:last])

    def digest(self) -> int | None:
        """One shape for the whole loop, for the step of an enclosing loop that it runs in."""
        shapes = [signature and signature.shape for signature in self.signatures]
        if None in shapes:
            return None
        runs = zip(self.starts, shapes, [None, *shapes])
        return hash(tuple([(start, shape) for start, shape, before in runs if shape != before]))


class GraphTaker(Guard):
    """Gathers the `GraphReference` during the forward pass."""

    def __init__(self, captures: Captures, *, static: bool) -> None:
        self.reference = GraphReference()
        self._captures, self._static = captures, static
        self._pending: list[tuple[int, _Signature | None]] = []

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        if not steps.graph.steps and not self._static:  # Static steps are like the last graph.
            self._pending.append((steps.start, None))
        for step, shape, exits, carried, constants in steps.graph.steps:
            self._pending.append((step, _Signature(shape, self._ids(exits), self._ids(carried))))
            if constants is not None and len(self.reference.constants) < _MOST_PROBED:
                self.reference.constants[step] = constants

    def after_release(self) -> None:
        """Only now is it known which leaves are captured, and which the steps made themselves."""
        known = self._captures.lasting
        for start, signature in self._pending:
            if signature is not None:
                signature = _Signature(signature.shape, *(ids & known for ids in signature[1:]))
            self.reference.append(start, signature)
        self._pending = []

    def finish(self) -> None:
        self.reference.reachable = self._captures.reachable_ids()

    def _ids(self, edges: Sequence[Edge]) -> frozenset[int]:
        tensors = self._captures.tensors
        return frozenset(id(e[0].variable if is_leaf_node(e[0]) else tensors.get(e)) for e in edges)


class GraphVerifier(Guard):
    """Compares replayed steps with the reference.

    `ids` gives, for each edge that leads to a captured tensor or to its proxy, that tensor's id. It
    has only the tensors in `Captures.lasting`.
    """

    def __init__(self, reference: GraphReference, ids: Mapping[Edge, int], *, static: bool) -> None:
        self._reference, self._ids, self._static = reference, ids, static

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self.check(steps.graph.steps, segment.stop)

    def check(self, graphs: Sequence[StepGraph], stop: int) -> None:
        for graph, end in zip(graphs, [*(graph.start for graph in graphs[1:]), stop]):
            used, carried = ({*map(self._ids.get, edges)} for edges in (graph.exits, graph.carried))
            for step, then in self._reference.between(graph.start, end):
                if then is None:
                    continue
                comparable = None not in (then.shape, graph.shape)
                if comparable and then.shape != graph.shape:
                    raise other_graph(step, OTHER_SHAPE, static=self._static)
                # A captured tensor in the state is seen as such only until the next boundary.
                changed = (used ^ then.used) - carried - then.carried - {None}
                # A leaf that a step made, and that only its graph kept alive, is made anew.
                if changed & (used | self._reference.reachable) or (changed and None not in used):
                    raise other_graph(step, "leads to other captured tensors", static=self._static)
                expected = self._reference.constants.get(step)
                if comparable and step == graph.start and expected is not None:
                    check_constants(step, expected, graph.constants or [], static=self._static)


def check_constants(
    step: int, expected: list[float], actual: list[float], *, static: bool = False
) -> None:
    for one, other, where in ((expected, actual, "had"), (actual, expected, "did not have")):
        if (value := missing_constant(one, other)) is not None:
            difference = f"differs in the constant {value}, which it {where} at first"
            raise other_graph(step, difference, static=static)


def other_graph(step: int, difference: str, *, static: bool = False) -> CheckpointError:
    return CheckpointError(
        f"replaying step {step} gave a different autograd graph than the forward pass: it "
        f"{difference}. {BROKEN_PROMISE + ' ' if static else ''}The body depends on "
        f"something that has changed since, such as a counter outside the state. {REMEDIES}"
    )
