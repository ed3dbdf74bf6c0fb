"""Notices when a loop saves no memory: its dropped graphs live on, or its states are too large."""

import bisect
import gc
import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._memory.savings import LoopSavings, warn_of_little_saving
from ..._restore.state import ReplayState
from ..._tensors import SMALL, nbytes
from ..._torch.graph import Edge, is_node_of, next_node_number, node_number, search
from ..._tree.objects import nearest
from ..boundary.captures import Captures
from ..boundary.entry import Boundary, Entry
from ..checkpoints import Checkpoints
from ..segment import Segment, Steps
from . import Guard

_MOST_ALIVE = 2  # A result that is left in an attribute keeps the last graph or two, and no more.
# A search for held weights looks at this many objects, and at one more for each few nodes so far.
_SEARCHED, _NODES_PER_SEARCHED = 1000, 8
_FIRST_SEARCH = 8  # It comes after this many segments, and the next after this many times more.


class LiveGraphs(Guard):
    """Counts the dropped segments whose graphs are still alive.

    `check_room` is given the number of their steps. Under a budget, it raises if they do not fit.
    """

    def __init__(self, captures: Captures, check_room: Callable[[int, str], None]) -> None:
        self._captures, self._check_room = captures, check_room
        self._alive: weakref.WeakKeyDictionary[Boundary, int] = weakref.WeakKeyDictionary()
        self._threshold, self.cause = _MOST_ALIVE + 1, ""

    def enter(self, segment: Segment) -> None:
        if len(self._alive) < self._threshold:
            return
        # Reference cycles, as in a module that a step builds, keep a graph until collected.
        for generation in (1, 2):
            gc.collect(generation)
            if len(self._alive) < self._threshold:
                return
        self._threshold = len(self._alive) + 1 + len(self._alive) // 4
        self.report(sum(self._alive.values()), self.cause or self._describe())

    def report(self, steps: int, cause: str) -> None:
        """The graphs of that many steps are alive. Only the first report is warned of."""
        warned, self.cause = bool(self.cause), cause
        self._check_room(steps, cause)
        if not (warned or self._captures.refusal):
            warn_of_little_saving("the loop", cause)

    def exit(self, segment: Segment) -> None:
        self._alive[segment.boundary] = segment.stop - segment.start

    def _describe(self) -> str:
        return (
            f"the graphs of earlier steps are kept alive by {self._captures.holders()}. Return "
            "such a tensor as a y of scan, detach it, or use checkpointing.rematerialize around "
            "the plain loop."
        )


class HeldWeights(Guard):
    """Finds a graph that grows beside the state, as under an optimiser that holds the weights.

    Such a graph passes through no boundary, and perhaps leads to no result. So it is looked for
    from the tensors that the body can reach: at the end, and now and then in a long loop.
    """

    def __init__(self, body: Callable[..., Any], captures: Captures, live: LiveGraphs) -> None:
        self._body, self._captures, self._live = body, captures, live
        self._first_nodes: list[int] = []  # The number of each segment's first node.
        self._starts: list[int] = []
        self._due, self._stop = _FIRST_SEARCH, 0

    def enter(self, segment: Segment) -> None:
        self._first_nodes.append(segment.ownership.first)
        self._starts.append(segment.start)

    def exit(self, segment: Segment) -> None:
        self._stop = segment.stop

    def after_release(self) -> None:
        if len(self._starts) >= self._due:
            self._due *= _FIRST_SEARCH
            self._check()

    def finish(self) -> None:
        self._check()

    def _check(self) -> None:
        if self._captures.refusal is not None or len(self._starts) <= _MOST_ALIVE:
            return
        nodes = search(self._latest_held(), follow=self._within_the_steps).edges
        owned = (node_number(node) for node, _ in nodes if self._captures.ownership.owns(node))
        segments = {bisect.bisect(self._first_nodes, number) for number in owned} - {0}
        if len(segments) > _MOST_ALIVE:
            cause = self._live.cause or (
                f"the graphs of earlier steps are kept alive by {self._captures.holders()}, which "
                "each step updates outside the state, as an optimiser that holds the weights "
                "itself does. Carry the weights and the optimiser's state in the loop's state, or "
                "use checkpointing.rematerialize around the plain loop."
            )
            self._live.report(self._stop - self._starts[min(segments) - 1], cause)

    def _latest_held(self) -> list[Edge]:
        """The tensors within the body's reach that are from the latest segment to have left any."""
        ownership = self._captures.ownership
        limit = _SEARCHED + (next_node_number() - ownership.first) // _NODES_PER_SEARCHED
        items = [found.item for found in itertools.islice(nearest([self._body]), limit)]
        nodes = [item.grad_fn for item in items if issubclass(type(item), Tensor)]
        held = {
            n: bisect.bisect(self._first_nodes, node_number(n)) for n in nodes if ownership.owns(n)
        }
        latest = max(held.values(), default=0)
        return [(node, 0) for node, segment in held.items() if segment == latest]

    def _within_the_steps(self, edge: Edge) -> list[Edge]:
        is_inside = self._captures.ownership.owns(node := edge[0]) and not is_node_of(node, Entry)
        return node.next_functions if is_inside else []


class StoredBytes(Guard):
    """Shows `LoopSavings` what the stored states and their snapshots take."""

    def __init__(self, checkpoints: Checkpoints, state: ReplayState, captures: Captures) -> None:
        self._checkpoints, self._writes, self._captures = checkpoints, state.writes, captures
        self._savings, self._is_weighed = LoopSavings(), False

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        if self._savings.has_warned or steps.start == 0:
            return
        later = max(0, len(self._checkpoints) - 2)
        written = later * self._writes.nbytes
        if not (written or self._checkpoints.nbytes):
            return
        # The first two states, and the first two copies of what is written to, are no burden.
        size = nbytes(segment.state.tensors)
        stored = self._checkpoints.nbytes - 2 * size + written
        # Static steps build no graph, so if the state is large, an early step's graph is measured.
        is_due = self._savings.wants_a_graph(stored, steps.start)
        if steps.graph.nodes and (is_due or (size > SMALL and not self._is_weighed)):
            count, self._is_weighed = len(steps.graph.steps) or segment.stop - steps.start, True
            self._savings.weigh(steps.graph.nodes, count, self._captures.known())
        self._savings.check(stored, steps.start, segment.state)
