"""Refuses the in-place updates that would make a replay differ from the forward pass."""

from collections.abc import Sequence

from torch import Tensor

from ..._errors import CheckpointError
from ..._tensors import overlap, sharing_storage
from ..._torch.objects import version
from ..items import Items
from ..segment import Segment
from . import Guard, Steps

_SHARED_MEMORY = (
    "the body updates in place a state tensor that shares memory with another, and a stored state "
    "cannot keep that tie. Carry only the base tensor and take the views in the body, or update "
    "out of place."
)


class SharedMemory(Guard):
    """Looks for an update through one of two state tensors that overlap in memory.

    Copies of those tensors no longer overlap, so a replay from a stored state would miss it. The
    forward pass is still right if neither requires grad, so there the error waits for a backward.
    """

    def __init__(self, *, replaying: bool) -> None:
        self._replaying, self._found = replaying, False
        self._groups: list[tuple[list[Tensor], list[int]]] = []  # Each has its tensors' versions.

    def enter(self, segment: Segment) -> None:
        groups = sharing_storage(segment.state.tensors)
        self._groups = [(group, list(map(version, group))) for group in groups]

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        groups, self._groups = self._groups, []
        for group, versions in groups:
            if list(map(version, group)) == versions:
                self._groups.append((group, versions))
            elif overlap(group):
                if self._replaying or any(tensor.requires_grad for tensor in group):
                    raise CheckpointError(_SHARED_MEMORY)
                self._found = True

    def exit(self, segment: Segment) -> None:
        self._groups = []

    def before_backward(self) -> None:
        if self._found:
            raise CheckpointError(_SHARED_MEMORY)


class UnchangedXs(Guard):
    """The `xs` are not copied, so they must still hold what the forward pass read."""

    def __init__(self, xs: Sequence[Tensor], items: Items | None) -> None:
        self._xs, self._versions, self._items = xs, list(map(version, xs)), items

    def before_backward(self) -> None:
        if self._items is not None:
            self._items.check_unchanged()
        if list(map(version, self._xs)) != self._versions:
            raise CheckpointError(
                "xs was updated in place, by the body or after the loop, so its steps cannot be "
                "replayed. Update a clone of it, or call backward first."
            )
