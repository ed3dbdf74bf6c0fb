"""Compares the small constant tensors that steps save on an accelerator, with no wait of its own.

Those of one call of a block go to the host in one copy, and are compared when the values are.
"""

import bisect
import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._torch.modes import without_modes
from .._torch.objects import without_autocast
from .compare import Comparison, tolerance
from .constants import FLOOR
from .nodes import are_shared
from .readback import Sketch, derived, read_back
from .signature import OTHER_CONSTANTS, other_graph

_Places = tuple[range, ...]  # Where each tensor of one step lies among the values of a `Batch`.


def reproducible(tensors: list[Tensor]) -> list[Tensor]:
    """Those with one element, and those that more than the graph holds. This empties `tensors`.

    Any other was computed by the step, and may be a mask that the device's rounding changes.
    """
    distinct = list({id(tensor): tensor for tensor in tensors}.values())
    tensors.clear()
    return [
        t for t, is_shared in zip(distinct, are_shared(distinct)) if is_shared or t.numel() == 1
    ]


class Batch(NamedTuple):
    """The tensors of the steps from `start` on."""

    start: int
    places: list[_Places]  # There is one for each step.
    values: Sketch
    dtype: torch.dtype  # The least precise of their types.

    @classmethod
    def of(cls, start: int, steps: Sequence[Sequence[Tensor]]) -> "Batch | None":
        tensors = {id(tensor): tensor for step in steps for tensor in step}
        if len({tensor.device for tensor in tensors.values()}) != 1:
            return None
        with without_modes(), without_autocast():
            flats = [tensor.reshape(-1) for tensor in tensors.values()]
            values = read_back(torch.cat(flats))
        ends = itertools.pairwise(itertools.accumulate(map(len, flats), initial=0))
        ranges = dict(zip(tensors, itertools.starmap(range, ends)))
        distinct: dict[_Places, _Places] = {}
        places = [tuple([ranges[id(tensor)] for tensor in step]) for step in steps]
        dtype = max([torch.float32, *(flat.dtype for flat in flats)], key=tolerance)
        return cls(start, [distinct.setdefault(p, p) for p in places], values, dtype)


class DeviceConstantLog:
    def __init__(self) -> None:
        self._batches: list[Batch] = []

    def add(self, start: int, steps: Sequence[Sequence[Tensor]]) -> None:
        if (batch := Batch.of(start, steps)) is not None:
            self._batches.append(batch)

    def check(self, start: int, steps: Sequence[Sequence[Tensor]], comparison: Comparison) -> None:
        """`steps` has the tensors of each replayed step from `start` on."""
        if not self._batches or (now := Batch.of(start, steps)) is None:
            return
        first = bisect.bisect_right(self._batches, start, key=lambda batch: batch.start)
        last = bisect.bisect_left(self._batches, start + len(steps), key=lambda batch: batch.start)
        for then in self._batches[max(0, first - 1) : last]:
            common = max(then.start, start)
            places = zip(then.places[common - then.start :], now.places[common - start :])
            pairs = {(a, b): None for a, b in places if a and [*map(len, a)] == [*map(len, b)]}
            if pairs:
                expected, actual = (
                    derived(functools.partial(_select, chosen), batch.values)
                    for chosen, batch in zip(zip(*pairs), (then, now))
                )
                comparison.compare(expected, actual, now.dtype, functools.partial(_refusal, common))


def _select(places: Sequence[_Places], values: Tensor) -> Tensor:
    """Each number is put on a logarithmic scale, so that a large one hides no other."""
    indices = [index for step in places for span in step for index in span]
    return values.double()[indices].div(FLOOR).asinh().nan_to_num(0.7, 1.3, -1.9)


def _refusal(step: int, _: float) -> CheckpointError:
    return other_graph(step, f"{OTHER_CONSTANTS}, or one of the next steps has")
