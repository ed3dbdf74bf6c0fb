"""Runs the user's step function as the plain loop would."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._internals.objects import active_transform, version
from .._replay.audit import first_difference
from .._state import Structure, flatten
from .._tensors import is_plain
from .interface import Axis

_TENSOR, _NOTHING = Structure("tensor", 0), Structure("value", None)
# A run's activations should stay in the cache, yet outweigh the cost of starting a run.
_RUN_STATE_BYTES, _LONGEST_RUN = 1 << 22, 64


class _Watched(NamedTuple):
    """A leaf of a `y` that has been stacked, and that a later step could still update."""

    y: Tensor
    version: int
    number: int  # step after step, leaf after leaf


class EagerSteps:
    static = False

    def __init__(self, step_fn: Callable[[Any, Any], Any], inputs: Structure, axis: Axis) -> None:
        self.step_fn, self.inputs, self.axis = step_fn, inputs, axis
        self.outputs: Structure | None = None
        self._slots: list[tuple[torch.Size, torch.device]] = []
        self._watched: list[_Watched] = []
        self._replaying = False

    @property
    def eager(self) -> "EagerSteps":
        return self

    def stride(self, start: int, state_bytes: int, room: int) -> int:
        return max(1, min(room, _LONGEST_RUN, _RUN_STATE_BYTES // max(1, state_bytes)))

    def run(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int, *, steady: bool = False
    ) -> tuple[Any, list[Tensor]]:
        # A replay updates in place what the first pass did, and a steady step what the last did.
        step_fn, watching = self.step_fn, not (steady or self._replaying)
        ys: list[Tensor] = []  # step after step, leaf after leaf
        versions: list[int] = []
        for step, x in enumerate(self._slices(xs, stop - start), start):
            result = step_fn(carry, x)
            if not isinstance(result, (tuple, list)) or len(result) != 2:
                raise TypeError(
                    f"step_fn must return a pair (carry, y), but step {step} returned "
                    f"{type(result).__name__}"
                )
            carry, y = result
            if type(y) is Tensor and self.outputs is _TENSOR:
                ys.append(y)
            elif y is not None or self.outputs is not _NOTHING:
                ys += self.output_leaves(y, step)
            if watching:
                versions += map(version, ys[len(versions) :])
        if not ys:
            return carry, []
        if watching:
            self._check_watched()
            self._check_unchanged(ys, versions, start)
            self._watch(carry, ys, versions, start)
        return carry, self._stack(ys, start)

    skim = run

    def call(self, carry: Any, x: Sequence[Tensor], step: int) -> tuple[Any, list[Tensor]]:
        """One step, from the leaves of `x` to the leaves of `y`."""
        carry, y = self.step_fn(carry, self.inputs.build(x))
        return carry, self.output_leaves(y, step)

    def finish(self) -> None:
        self._check_watched()
        self._watched, self._replaying = [], True

    def _slices(self, xs: Sequence[Tensor], count: int) -> Iterable[Any]:
        if self.inputs.kind == "tensor":
            return self.axis.split(xs[0])
        rows = zip(*map(self.axis.split, xs)) if xs else itertools.repeat((), count)
        return map(self.inputs.build, rows)

    def output_leaves(self, y: Any, step: int) -> list[Tensor]:
        leaves, structure, _ = flatten(y, share=False, lift=_number_as_tensor)
        if self.outputs is None:
            self._learn(leaves, structure, step)
        elif (path := first_difference(self.outputs, structure, "y")) is not None:
            raise ValueError(f"the ys cannot be stacked: {path} of step {step} is unlike step 0's")
        return leaves

    def _learn(self, leaves: list[Tensor], structure: Structure, step: int) -> None:
        for path, leaf in structure.leaves("y"):
            if leaf.kind == "value" and isinstance(leaf.detail, (str, bytes)):
                raise TypeError(f"the ys cannot be stacked: {path} of step {step} is not a tensor")
        for index, leaf_tensor in enumerate(leaves):
            if not -leaf_tensor.dim() - 1 <= self.axis.dim <= leaf_tensor.dim():
                raise ValueError(
                    f"the ys cannot be stacked along dim={self.axis.dim}: "
                    f"{structure.path('y', index)} of step {step} has shape "
                    f"{tuple(leaf_tensor.shape)}"
                )
        self._slots = [(leaf.shape, leaf.device) for leaf in leaves]
        if structure.kind == "tensor":
            structure = _TENSOR
        elif structure.kind == "value" and structure.detail is None:
            structure = _NOTHING
        self.outputs = structure

    def _watch(self, carry: Any, ys: list[Tensor], versions: list[int], start: int) -> None:
        """Keeps an eye on the last step's `y`, and on the earliest on each storage of the carry."""
        width, earlier, self._watched = len(self._slots), self._watched, []
        carried = _storages(carry)

        def claims(y: Tensor) -> bool:
            return is_plain(y) and carried.pop(y.untyped_storage(), False)

        if carried:
            self._watched += [watched for watched in earlier if claims(watched.y)]
        for number, y in enumerate(ys):
            if (carried and claims(y)) or number >= len(ys) - width:
                self._watched.append(_Watched(y.detach(), versions[number], start * width + number))

    def _stack(self, ys: list[Tensor], start: int) -> list[Tensor]:
        width = len(self._slots)
        self._check_slots(ys[:width], start)
        try:
            return [self.axis.join(ys[index::width]) for index in range(width)]
        except RuntimeError:
            self._check_slots(ys, start)
            raise

    def _check_slots(self, ys: list[Tensor], start: int) -> None:
        for number, (y, (shape, device)) in enumerate(zip(ys, itertools.cycle(self._slots))):
            if y.shape != shape or y.device != device:
                raise ValueError(
                    f"the ys cannot be stacked: {self._name(number, start)} has shape "
                    f"{tuple(y.shape)} on {y.device}, and step 0's has {tuple(shape)} on {device}"
                )

    def _check_unchanged(self, ys: list[Tensor], versions: list[int], start: int) -> None:
        for number, (y, then) in enumerate(zip(ys, versions)):
            if version(y) != then:
                raise self._overwritten(number, start)

    def _check_watched(self) -> None:
        for y, then, number in self._watched:
            if version(y) != then:
                raise self._overwritten(number, 0)

    def _overwritten(self, number: int, start: int) -> CheckpointError:
        return CheckpointError(
            f"{self._name(number, start)} was updated in place by a later step, so what "
            "it holds depends on when the ys are stacked. Return a clone of it."
        )

    def _name(self, number: int, start: int) -> str:
        assert self.outputs is not None
        step, index = divmod(number, len(self._slots))
        return f"{self.outputs.path('y', index)} of step {start + step}"


def _storages(carry: Any) -> dict[object, bool]:
    if torch.compiler.is_compiling() or active_transform() is not None:  # tensors have none there
        return {}
    tensors = [carry] if type(carry) is Tensor else flatten(carry).tensors
    return {tensor.untyped_storage(): True for tensor in tensors if is_plain(tensor)}


def _number_as_tensor(value: Any) -> Any:
    return torch.tensor(value) if isinstance(value, (bool, int, float, complex)) else value
