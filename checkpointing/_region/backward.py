"""What the regions of one running backward share."""

import weakref
from collections.abc import Callable

import torch

from .._memory.savings import saves_little, warn_of_little_saving
from .._tensors import nbytes
from .._torch.graph import after_backward, backward_id, retains_graph
from .._verify.compare import Comparison
from .saved import Saved

_KEPT_BY_A_GRAPH = (
    "a backward with create_graph=True keeps what it recomputes. To drop that too, put "
    "checkpointing.rematerialize around both the forward pass and that backward."
)


class Backward:
    """Lets go of the recomputed tensors again, which a retained graph would keep."""

    def __init__(self) -> None:
        self.comparison = Comparison()
        # Each replayed region's method that retires it, and the tensors that it has refilled.
        self.refilled: list[tuple[weakref.ref[Callable[[], bool]], list[weakref.ref[Saved]]]] = []
        self._frees_the_graph = backward_id() >= 0 and not retains_graph()
        self._latest: list[weakref.ref[Saved]] = []  # Those that the running node has unpacked.
        self._number, self._kept_bytes = -1, 0

    def note_unpacked(self, saved: Saved, tensor: torch.Tensor) -> None:
        if saved.number != self._number:  # A custom Function may ask for its tensors twice.
            self._number = saved.number
            _release(self._latest)
        self._latest.append(weakref.ref(saved))
        if torch.is_grad_enabled():
            self._kept_bytes += nbytes([tensor])
        if backward_id() < 0:  # The program has read a node's saved tensor itself.
            self.finish()

    def finish(self) -> None:
        while self.refilled:
            reference, tensors = self.refilled.pop()
            if (retire := reference()) is not None and not (self._frees_the_graph and retire()):
                _release(tensors)
        self.comparison.finish()  # A model may have hundreds of regions, and each wait stalls it.
        if backward_id() >= 0 and saves_little(self._kept_bytes, self._kept_bytes):
            warn_of_little_saving("checkpoint", _KEPT_BY_A_GRAPH)


# Each is kept alive by its callback.
_running: weakref.WeakValueDictionary[int, Backward] = weakref.WeakValueDictionary()


def running_backward() -> Backward:
    if (key := backward_id()) < 0:
        return Backward()
    if (backward := _running.get(key)) is None:
        backward = _running[key] = Backward()
        after_backward(backward.finish)
    return backward


def _release(references: list[weakref.ref[Saved]]) -> None:
    while references:
        if (saved := references.pop()()) is not None and not saved.is_final:
            saved.tensor = None
