"""Notices when a loop saves no memory: its dropped graphs live on, or its states are too large."""

import gc
import weakref
from collections.abc import Callable

from ..._memory.savings import LoopSavings, warn_of_little_saving
from ..._restore.state import ReplayState
from ..._tensors import SMALL, nbytes
from ..boundary.captures import Captures
from ..boundary.entry import Boundary
from ..checkpoints import Checkpoints
from ..segment import Segment, Steps
from . import Guard

_MOST_ALIVE = 2  # A result that is left in an attribute keeps the last graph or two, and no more.


class LiveGraphs(Guard):
    """Counts the dropped segments whose graphs are still alive.

    `check_room` is given the number of their steps. Under a budget, it raises if they do not fit.
    """

    def __init__(self, captures: Captures, check_room: Callable[[int, str], None]) -> None:
        self._captures, self._check_room = captures, check_room
        self._alive: weakref.WeakKeyDictionary[Boundary, int] = weakref.WeakKeyDictionary()
        self._threshold, self._cause = _MOST_ALIVE + 1, ""

    def enter(self, segment: Segment) -> None:
        if len(self._alive) < self._threshold:
            return
        # Reference cycles, as in a module that a step builds, keep a graph until collected.
        for generation in (1, 2):
            gc.collect(generation)
            if len(self._alive) < self._threshold:
                return
        self._threshold = len(self._alive) + 1 + len(self._alive) // 4
        warned, self._cause = bool(self._cause), self._cause or self._describe()
        self._check_room(sum(self._alive.values()), self._cause)
        if not (warned or self._captures.refusal):
            warn_of_little_saving("the loop", self._cause)

    def exit(self, segment: Segment) -> None:
        self._alive[segment.boundary] = segment.stop - segment.start

    def _describe(self) -> str:
        return (
            f"the graphs of earlier steps are kept alive by {self._captures.holders()}. Return "
            "such a tensor as a y of scan, detach it, or use checkpointing.rematerialize around "
            "the plain loop."
        )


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
