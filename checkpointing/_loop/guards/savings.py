"""Notices when a loop saves no memory: its dropped graphs live on, or its states are too large."""

import gc
import weakref
from collections.abc import Callable

from torch import Tensor

from ..._errors import warn
from ..._sizes import format_bytes
from ..._tensors import SMALL, is_plain, nbytes
from ..._torch.graph import saved_tensors
from ..boundary.captures import Captures
from ..boundary.entry import Boundary
from ..checkpoints import Checkpoints
from ..segment import Segment
from . import Guard, Steps

_MOST_ALIVE = 2  # A result that is left in an attribute keeps the last graph or two, and no more.
_NOTICEABLE = 1 << 22  # Stored states of fewer bytes are not worth a warning.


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
        if not (warned or self._captures.found_hidden_state):
            warn(f"the loop saves little memory: {self._cause}")

    def exit(self, segment: Segment) -> None:
        self._alive[segment.boundary] = segment.stop - segment.start

    def _describe(self) -> str:
        return (
            f"the graphs of earlier steps are kept alive by {self._captures.holders()}. Return "
            "such a tensor as a y of scan, detach it, or use checkpointing.rematerialize around "
            "the plain loop."
        )


class StateWeight(Guard):
    """Warns once if the stored states take more than the activations that they replace."""

    def __init__(self, checkpoints: Checkpoints, captures: Captures) -> None:
        self._checkpoints, self._captures = checkpoints, captures
        self._step_bytes = 0.0  # The most that a measured step has saved for its backward.
        self._done = False

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        if self._done or steps.start == 0:
            return
        state = segment.state
        size, stored = nbytes(state.tensors), self._checkpoints.nbytes
        is_due = stored > _NOTICEABLE + 2 * size + self._step_bytes * steps.start
        if steps.graph.nodes and (is_due or (size > SMALL and not self._step_bytes)):
            count = len(steps.graph.steps) or segment.stop - steps.start
            self._step_bytes = max(self._step_bytes, 1, self._saved_bytes(steps) / count)
        replaced = self._step_bytes * steps.start
        if self._step_bytes and stored > _NOTICEABLE + 2 * size + replaced:
            self._done = True
            index = max(range(len(state.tensors)), key=lambda i: nbytes([state.tensors[i]]))
            warn(
                f"the loop saves no memory: by step {steps.start} its stored states take "
                f"{format_bytes(stored)}, and replace {format_bytes(replaced)} of activations. The "
                f"largest part is {state.structure.path('state', index)}. If that collects "
                "outputs, return them as the y of scan instead. Otherwise store fewer states, with "
                "a larger block_size or with checkpoints."
            )

    def _saved_bytes(self, steps: Steps) -> int:
        def storages(tensors: list[Tensor]) -> set[object]:
            return {tensor.untyped_storage() for tensor in tensors if is_plain(tensor)}

        saved = storages([tensor for node in steps.graph.nodes for tensor in saved_tensors(node)])
        return sum(s.nbytes() for s in saved - storages(self._captures.known()))  # type: ignore[attr-defined]
