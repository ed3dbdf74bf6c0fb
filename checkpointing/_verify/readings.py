"""Reads the tensors that no sum can stand for, so that each is compared on its own.

Those are large, lie on an accelerator, or are given to code that may use them as a workspace. One
that lives through both passes is known by its storage and its version, and is sketched only once.
"""

import contextlib
import math
import sys
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .. import _native
from .._tensors import finite, is_freed, plain_parts, storage_behind
from .._torch.functorch import is_wrapped, layers, outside_transforms, whole_batch
from .._torch.modes import without_dispatch_modes, without_function_modes, without_modes
from .._torch.objects import is_under_torch_func, storage_address, version
from .compare import tolerance
from .nodes import NOTHING, PACKAGE, Held, Role
from .readback import Sketch, read_back, value_of
from .sketch import WIDEST, projection_of, sketch_dtype, sketch_rows

MOST_SUMMED = 1 << 14  # A CPU tensor of up to this many elements is read again in every step.
FLOOR = 1e-2  # A number near zero may be a difference, so it is given the rounding of this one.
SINGLE, DOUBLE = tolerance(torch.float32), tolerance(torch.float64)
_FLIPS = 8  # This allows for a few elements of a mask that other rounding has flipped.
_PERMUTED = 8  # Indices may come in another order, which changes only how their sum is rounded.
_AT_ONCE = 1 << 20  # An accelerator sketches this many elements together, or an eighth of a tensor.
_MOST_WINDOWS = 256
_STRETCHES = 8  # One projection alone may miss a change, if the rounding allowed for is coarse.


class _Life(weakref.ref[UntypedStorage]):
    """A *temporary* storage is one that the package has dropped, with a graph or a state."""

    __slots__ = ("is_temporary",)
    is_temporary: bool


def _note_end(life: _Life) -> None:
    frame = sys._getframe().f_back
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(PACKAGE):
        frame = frame.f_back
    life.is_temporary = frame is not None


class Number(NamedTuple):
    value: float
    rounding: float


@dataclass(slots=True)
class Reading:
    life: _Life
    window: tuple[Any, ...]  # The type, the shape, the order of the dimensions, and their place.
    version: int | None  # It is None if an equal version does not show that it is unchanged.
    is_live: bool
    is_blank: bool
    rounding: float
    numbers: tuple[float, ...] | None = None  # One or more projections, and last the magnitude.
    rows: list[tuple[Sketch, int]] = field(default_factory=list)  # An accelerator fills these in.
    is_listed = True

    def __eq__(self, other: object) -> bool:
        if self is other or not isinstance(other, Reading) or self.numbers is None:
            return self is other
        return all(getattr(self, name) == getattr(other, name) for name in self.__slots__)

    def is_surely(self, now: "Reading") -> bool:
        """Whether no values need to be compared, or none can be."""
        if self is now or self.is_blank:
            return True
        storage = self.life()
        if storage is None or storage is not now.life() or self.window != now.window:
            return False
        return self.is_live or (self.version is not None and self.version == now.version)

    def differs_from(self, now: "Reading", is_bitwise: bool, rounding: torch.dtype | None) -> bool:
        """`is_bitwise` says that the step's results are. `rounding` is as in `Comparison`."""
        (dtype, shape, order, count, _), (*projections, norm) = self.window, self._numbers()
        *others, other_norm = now._numbers()
        error, allowed = abs(norm - other_norm), min(self.rounding, SINGLE)
        # It is read in the order of its memory, so another layout leaves only the magnitude.
        if order == now.window[2] and len(projections) == len(others):
            error = max(error, math.dist(projections, others))
        if self.rows or not (is_bitwise or is_small(dtype, count)):
            coarsest = max(self.rounding, tolerance(rounding) if rounding and self.rows else 0)
            is_computed = self.life.is_temporary
            allowed += noise_of(dtype, count, norm, coarsest) if is_computed else coarsest
        return shape != now.window[1] or error > 2 * allowed * max(norm, FLOOR)

    def _numbers(self) -> tuple[float, ...]:
        if self.numbers is None:
            rows = torch.cat([value_of(sketch)[row] for sketch, row in self.rows], 1)
            projections, norms = (rows.double() / math.sqrt(self.window[3])).tolist()
            self.numbers = *projections, math.hypot(*norms)
        return self.numbers


class Reader:
    """Call `flush` before any reading of a tensor on an accelerator is compared."""

    def __init__(self) -> None:
        self._known: weakref.WeakKeyDictionary[UntypedStorage, dict[Any, Reading]]
        self._known = weakref.WeakKeyDictionary()
        self._waiting: dict[Any, list[tuple[Reading, Tensor]]] = {}  # Alike ones are stacked.
        self._latest: tuple[Any, ...] = ()
        self._count = 0  # The number of elements that are waiting.

    def read(self, listed: Sequence[Any], results: Sequence[Tensor] = ()) -> tuple[Any, ...]:
        """The same items, with a `Reading` or None for each tensor."""
        if all(item is NOTHING for item in listed):
            return (None,) * len(listed)
        with without_function_modes(), without_dispatch_modes(), untransformed():
            # A step may write to its state through `.data`, and a replay has a copy of the state.
            changing = {storage_address(layers(tensor)[-1]) for tensor in results}
            rounding = rounding_of(results)
            items = tuple([self._read(item, changing, rounding) for item in listed])
        if len(items) == len(self._latest):  # Steps that list the same share its memory.
            items = tuple([a if a == b else b for a, b in zip(self._latest, items)])
        self._latest = items
        return items

    def flush(self) -> None:
        waiting, self._waiting, self._count = self._waiting, {}, 0
        for group in waiting.values():
            with without_modes(), untransformed():
                rows = torch.stack([t for _, t in group]) if group[1:] else group[0][1][None]
                rows = finite(rows.reshape(len(group), -1).to(sketch_dtype([rows])))
                sketch = read_back(sketch_rows(rows, min(WIDEST, -(-rows.shape[1] // _STRETCHES))))
            for row, (reading, _) in enumerate(group):
                reading.rows.append((sketch, row))

    def _read(self, item: Any, changing: set[int | None], rounding: float) -> Any:
        tensor, role = (item.value, item.role) if isinstance(item, Held) else (item, Role.SAVED)
        if isinstance(tensor, dict):
            return {key: self._read(value, changing, rounding) for key, value in tensor.items()}
        if not isinstance(tensor, Tensor):
            return Number(tensor, rounding) if isinstance(tensor, float) else tensor
        if tensor.requires_grad:
            return None
        tensor = whole_batch(tensor) if is_wrapped(tensor) else tensor
        if tensor.layout is not torch.strided:
            return self._read(dict(enumerate(plain_parts(tensor))), changing, rounding)
        if not (is_readable(tensor) and tensor.numel()):
            return None
        storage, count = tensor.untyped_storage(), version(tensor)
        place = tensor.storage_offset(), tensor.stride(), tensor.is_conj(), tensor.is_neg()
        key, known = (role, tensor.dtype, tensor.shape, place), self._known.setdefault(storage, {})
        reading, is_changing = known.get(key), storage_address(tensor) in changing
        if reading is not None and reading.version == count and not is_changing:
            return reading
        order, dense = in_memory_order(tensor)
        life = _Life(storage, _note_end)
        life.is_temporary = False
        # Compiled code may have saved a function of it, and NumPy writes without a version.
        is_cheap = role is Role.ARGUMENT and tensor.is_cpu and dense.numel() <= MOST_SUMMED
        reading = Reading(
            life,
            (tensor.dtype, tensor.shape, order, dense.numel(), place),
            version=None if is_cheap or is_changing else count,
            is_live=role is Role.LIVE,
            is_blank=isinstance(item, Held) and _native.implementation().is_blank(tensor),
            rounding=max(rounding, rounding_of([tensor], at_most=1)),
        )
        if len(known) >= _MOST_WINDOWS:
            known.clear()
        known[key] = reading
        if tensor.is_cpu or reading.is_blank:
            reading.numbers = (0.0, 0.0) if reading.is_blank else per_element(dense)
        else:
            reading.rounding = max(reading.rounding, 0 if tensor.dtype.itemsize > 4 else SINGLE)
            self._enqueue(reading, dense, may_change=role is not Role.SAVED)
        return reading

    def _enqueue(self, reading: Reading, tensor: Tensor, *, may_change: bool) -> None:
        tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
        is_large = tensor.numel() > _AT_ONCE
        parts = tensor.reshape(-1).split(max(_AT_ONCE, tensor.numel() // 8)) if is_large else ()
        for part in parts or [tensor.clone() if may_change else tensor]:
            key = part.device, part.dtype, part.shape
            self._waiting.setdefault(key, []).append((reading, part))
            self._count += part.numel()
            if is_large or self._count >= _AT_ONCE:
                self.flush()


def untransformed() -> contextlib.AbstractContextManager[None]:
    """`outside_transforms` takes as long as reading a small tensor, so it is mostly left out."""
    return outside_transforms() if is_under_torch_func() else contextlib.nullcontext()


def is_small(dtype: torch.dtype, count: int) -> bool:
    """Whether such a CPU tensor is given no more than its rounding, even if it is a mask."""
    holds_indices = dtype in (torch.int64, torch.int32) and count > 1
    return count <= 64 and tolerance(dtype) <= SINGLE and not holds_indices


def is_readable(tensor: Tensor) -> bool:
    if tensor.layout is not torch.strided or storage_behind(tensor) is None:
        return False
    return not is_freed(tensor)


def in_memory_order(tensor: Tensor) -> tuple[tuple[int, ...], Tensor]:
    """The order of the dimensions that matter, and a view that has only those, in that order."""
    sizes, strides = tensor.shape, tensor.stride()
    dims = [dim for dim in range(len(sizes)) if sizes[dim] > 1 and strides[dim]]
    dims.sort(key=strides.__getitem__, reverse=True)
    if len(dims) < len(sizes) or not tensor.is_contiguous():
        tensor = tensor.as_strided([sizes[dim] for dim in dims], [strides[dim] for dim in dims])
    is_packed = tensor.element_size() == 1 and tensor.dtype not in (torch.bool, torch.int8)
    return tuple(dims), tensor.view(torch.uint8) if is_packed else tensor


def per_element(tensor: Tensor) -> tuple[float, float]:
    """A projection of the size of one element, and the root mean square of the elements."""
    root = math.sqrt(tensor.numel())
    projection, norm = projection_of(tensor)
    return projection / root, norm / root


def rounding_of(tensors: Iterable[Tensor], at_most: float = SINGLE) -> float:
    """The relative error that rounding may cause in what is computed along with those tensors."""
    return min(at_most, max([DOUBLE, *map(tolerance, {tensor.dtype for tensor in tensors})]))


def noise_of(dtype: torch.dtype, count: int, magnitude: float, rounding: float) -> float:
    """The relative change that other rounding may cause in a tensor that a step computes."""
    if count == 1:
        return rounding
    flips = _FLIPS * max(magnitude, 1) / max(magnitude, FLOOR) / math.sqrt(count)
    spread = _PERMUTED if dtype in (torch.int64, torch.int32) else rounding
    return math.hypot(spread, flips if math.isfinite(flips) else 0)
