"""Runs many steps of one CPU kernel in buffers that are allocated once, with no Python between."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._native import implementation
from .._torch.launches import Launch, Launches, View, uninitialised
from .specs import TensorSpec

_ALIGNMENT = 64  # BLAS may round differently at another alignment, and a replay must not.


class _Slots(NamedTuple):
    """Where a buffer is in each step: at `first + step % period * distance` in `base`'s storage."""

    base: Tensor
    first: int
    distance: int
    period: int

    @classmethod
    def along(cls, stack: Tensor, backwards: bool) -> "_Slots":
        first, distance, count = int(stack.storage_offset()), stack.stride(0), stack.shape[0]
        if backwards:
            return cls(stack, first + (count - 1) * distance, -distance, count)
        return cls(stack, first, distance, count)


class NativeLoop:
    """The launches of a kernel with those dense `outputs`, of which the first are `carried`.

    Those among them that are `updated` stay in the buffers of their inputs.
    """

    def __init__(
        self,
        launches: Launches,
        inputs: int,
        carried: int,
        outputs: Sequence[TensorSpec],
        updated: Collection[int],
    ) -> None:
        calls, self._outputs, self._carried = list(launches.calls), outputs, carried
        self._scratch = dict(enumerate(launches.allocated, inputs))
        self._homes: list[int] = []  # This is the buffer of each output, which it fills alone.
        for view, spec in zip(launches.outputs, outputs, strict=True):
            like = self._scratch.get(view.buffer)
            fills = like is not None and like.untyped_storage().nbytes() == spec.nbytes
            if len(self._homes) in updated:
                self._homes.append(view.buffer)
            elif fills and (view.shape, view.stride, view.offset) == (spec.shape, spec.stride, 0):
                del self._scratch[view.buffer]
                self._homes.append(view.buffer)
            else:
                self._homes.append(-1 - len(self._homes))
                home = View(self._homes[-1], spec.shape, spec.stride)
                calls.append(Launch(Tensor.copy_, (home, view), {}))
        self.nbytes = sum(like.nbytes for like in self._scratch.values())
        # Each run binds the calls again, so they refer to their arguments by places in one list.
        self._arguments: list[Any] = []
        places: dict[View, int] = {}

        def place_of(item: Any) -> int:
            end = len(self._arguments)
            if (place := places.setdefault(item, end) if type(item) is View else end) == end:
                self._arguments.append(item)
            return place

        self._calls = [
            (function, list(map(place_of, args)), {key: place_of(v) for key, v in kwargs.items()})
            for function, args, kwargs in calls
        ]
        self._views = [(place, dataclasses.astuple(view)) for view, place in places.items()]

    def run(
        self,
        carried: Sequence[Tensor],
        xs: Sequence[Tensor],
        shared: Sequence[Tensor],
        count: int,
        kept: Collection[int],
        backwards: bool,
    ) -> tuple[list[Tensor], dict[int, Tensor]]:
        """Returns the last carried tensors, and a stack for each kept input and output."""
        inputs = len(carried) + len(xs) + len(shared)
        stacks, lasts = dict(enumerate(xs, len(carried))), []
        fixed = dict(enumerate(shared, inputs - len(shared)))
        for buffer, like in self._scratch.items():
            fixed[buffer] = uninitialised(like.shape, like.stride(), like.dtype)
        slots = {buffer: _Slots.along(stack, backwards) for buffer, stack in stacks.items()}
        for index, (home, spec) in enumerate(zip(self._homes, self._outputs)):
            if index >= self._carried:
                stacks[inputs + index] = _stack(spec, count if inputs + index in kept else 1)
                slots[home] = _Slots.along(stacks[inputs + index], backwards)
                continue
            if home == index:
                fixed[index] = carried[index]
                lasts.append(carried[index])
                continue
            if index in kept or inputs + index in kept:  # Each step reads where the last one wrote.
                history = _stack(spec, count + 1)
                read, written = (history[1:], history[:-1])[:: 1 if backwards else -1]
                stacks[index], stacks[inputs + index] = read, written
                slots[index], slots[home] = (_Slots.along(s, backwards) for s in (read, written))
                first, last = (history[-1], history[0])[:: 1 if backwards else -1]
            else:  # Two buffers take turns.
                pair = _stack(spec, 2)
                slots[index], slots[home] = _Slots.along(pair, False), _Slots.along(pair, True)
                first, last = pair[0], pair[count % 2]
            first.copy_(carried[index])
            lasts.append(last)
        self._repeat(fixed, slots, count)
        return [last if i in fixed else last.clone() for i, last in enumerate(lasts)], stacks

    def _repeat(self, fixed: dict[int, Tensor], slots: dict[int, _Slots], count: int) -> None:
        arguments, moves = list(self._arguments), []
        for place, (buffer, shape, stride, offset) in self._views:
            if (base := fixed.get(buffer)) is not None:
                arguments[place] = base.as_strided(shape, stride, base.storage_offset() + offset)
                continue
            base, first, distance, period = slots[buffer]
            arguments[place] = view = base.as_strided(shape, stride, first + offset)
            moves.append((view, first + offset, distance, period))
        get = arguments.__getitem__
        calls = [
            (function, tuple(map(get, args)), {key: get(place) for key, place in kwargs.items()})
            for function, args, kwargs in self._calls
        ]
        implementation().repeat(calls, moves, count)


def _stack(spec: TensorSpec, count: int) -> Tensor:
    distance = -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT // spec.dtype.itemsize
    return uninitialised((count, *spec.shape), (distance, *spec.stride), spec.dtype)
