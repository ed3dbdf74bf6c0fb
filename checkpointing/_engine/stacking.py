"""Stacks the `y`s that the steps return, and refuses those that cannot be stacked early."""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._replay.compare import first_difference
from .._tensors import is_plain
from .._torch.objects import active_transform, version
from .._tree import Structure, flatten
from .axis import Axis

# The two commonest structures of `y`. They are recognised by identity, without flattening.
_TENSOR, _NOTHING = Structure("tensor", 0), Structure("value", None)


class _Watched(NamedTuple):
    """A leaf of a `y` that has been stacked, and that a later step could still update in place."""

    y: Tensor
    version: int
    number: int  # Leaves are numbered through all steps: `step * leaves per step + index`.


class Stacker:
    """Checks that every `y` is like the first, and stacks the `y`s of one call of a block.

    The plain loop stacks its `y`s at the end, after any in-place update by a later step. They are
    stacked earlier here, so such an update is refused.
    """

    def __init__(self, axis: Axis) -> None:
        self.structure: Structure | None = None  # That of `y`, once a step has run.
        self.watching = True  # Whether to look for in-place updates.
        self._axis = axis
        self._slots: list[tuple[torch.Size, torch.device]] = []  # One for each leaf of `y`.
        self._watched: list[_Watched] = []

    def collect(self, y: Any, step: int, ys: list[Tensor], versions: list[int]) -> None:
        """Appends the leaves of one step's `y` to `ys`, and their versions to `versions`."""
        if type(y) is Tensor and self.structure is _TENSOR:
            ys.append(y)
        elif y is not None or self.structure is not _NOTHING:
            ys += self.leaves(y, step)
        if self.watching:
            versions += map(version, ys[len(versions) :])

    def leaves(self, y: Any, step: int) -> list[Tensor]:
        leaves, structure, _ = flatten(y, share=False, lift=_number_as_tensor)
        if self.structure is None:
            self._learn(leaves, structure, step)
        elif (path := first_difference(self.structure, structure, "y")) is not None:
            raise ValueError(f"the ys cannot be stacked: {path} of step {step} is unlike step 0's")
        return leaves

    def stack(self, ys: list[Tensor], versions: list[int], carry: Any, start: int) -> list[Tensor]:
        """One window for each leaf of `y`, from what was collected from step `start` on."""
        if not ys:
            return []
        width = len(self._slots)
        if self.watching:
            self._check_watched()
            for number, (y, then) in enumerate(zip(ys, versions), start * width):
                if version(y) != then:
                    raise self._overwritten(number)
            self._watch(carry, ys, versions, start * width)
        self._check_slots(ys[:width], start * width)
        try:
            return [self._axis.join(ys[index::width]) for index in range(width)]
        except RuntimeError:
            self._check_slots(ys, start * width)
            raise

    @property
    def latest(self) -> list[Tensor]:
        """The leaves of the latest step's `y`, detached, while it is watching."""
        return [watched.y for watched in self._watched[len(self._watched) - len(self._slots) :]]

    def finish(self) -> None:
        """Stops watching: a replay updates in place only what the forward pass did."""
        self._check_watched()
        self._watched, self.watching = [], False

    def _learn(self, leaves: list[Tensor], structure: Structure, step: int) -> None:
        for path, leaf in structure.leaves("y"):
            if leaf.kind == "value" and isinstance(leaf.detail, (str, bytes)):
                raise TypeError(f"the ys cannot be stacked: {path} of step {step} is not a tensor")
        for index, tensor in enumerate(leaves):
            if not -tensor.dim() - 1 <= self._axis.dim <= tensor.dim():
                raise ValueError(
                    f"the ys cannot be stacked along dim={self._axis.dim}: "
                    f"{structure.path('y', index)} of step {step} has shape {tuple(tensor.shape)}"
                )
        self._slots = [(tensor.shape, tensor.device) for tensor in leaves]
        if structure.kind == "tensor":
            structure = _TENSOR
        elif structure.kind == "value" and structure.detail is None:
            structure = _NOTHING
        self.structure = structure

    def _watch(self, carry: Any, ys: list[Tensor], versions: list[int], first: int) -> None:
        """Watches the last step's `y`, and the earliest `y` on each storage that the carry has."""
        width, earlier, self._watched = len(self._slots), self._watched, []
        carried = _storages(carry)

        def is_first_on_storage(y: Tensor) -> bool:
            return is_plain(y) and carried.pop(y.untyped_storage(), False)

        if carried:
            self._watched += [watched for watched in earlier if is_first_on_storage(watched.y)]
        for index, y in enumerate(ys):
            if (carried and is_first_on_storage(y)) or index >= len(ys) - width:
                self._watched.append(_Watched(y.detach(), versions[index], first + index))

    def _check_slots(self, ys: list[Tensor], first: int) -> None:
        for number, (y, (shape, device)) in enumerate(zip(ys, itertools.cycle(self._slots)), first):
            if y.shape != shape or y.device != device:
                raise ValueError(
                    f"the ys cannot be stacked: {self._name(number)} has shape "
                    f"{tuple(y.shape)} on {y.device}, and step 0's has {tuple(shape)} on {device}"
                )

    def _check_watched(self) -> None:
        for y, then, number in self._watched:
            if version(y) != then:
                raise self._overwritten(number)

    def _overwritten(self, number: int) -> CheckpointError:
        return CheckpointError(
            f"{self._name(number)} was updated in place by a later step, so what "
            "it holds depends on when the ys are stacked. Return a clone of it."
        )

    def _name(self, number: int) -> str:
        assert self.structure is not None
        step, index = divmod(number, len(self._slots))
        return f"{self.structure.path('y', index)} of step {step}"


def _storages(carry: Any) -> dict[object, bool]:
    if torch.compiler.is_compiling() or active_transform() is not None:
        return {}  # Tensors have no storage there.
    tensors = [carry] if type(carry) is Tensor else flatten(carry).tensors
    return {tensor.untyped_storage(): True for tensor in tensors if is_plain(tensor)}


def _number_as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, (bool, int, float, complex)) else value
