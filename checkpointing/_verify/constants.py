"""Reduces the constants in a graph to a few numbers. `csrc/constants.cpp` is the native twin.

Integers and strings are hashed. Floats and small CPU tensors may have been computed by kernels that
are not deterministic, so each gives its relative change in units of its rounding, and those numbers
are summed with random weights. Any other tensor is *listed*, and left to `readings`.
"""

import ctypes
import math
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._tensors import dense_span
from .._torch.functorch import is_wrapped, layers, whole_batch
from .._torch.modes import without_dispatch_modes, without_function_modes
from .nodes import UNKNOWN
from .readings import (
    FLOOR,
    MOST_SUMMED,
    SINGLE,
    in_memory_order,
    is_readable,
    is_small,
    noise_of,
    per_element,
    rounding_of,
    untransformed,
)

_RESULT_BYTES = 1 << 16
_MASK = (1 << 32) - 1

PACKED = struct.Struct("<IIIIdd")  # These are the fields that the forward pass must keep.
KEPT = 6


class Constants(NamedTuple):
    readable: int = 0  # A hash of what could not be read.
    layouts: int = 0  # A hash of the layouts of the large tensors.
    exact: int = 0
    result_bits: int = 0  # If there are large or listed tensors, a hash of the graph's results.
    small: float = 0.0  # The sum for the floats and the small tensors.
    large: float = 0.0
    small_count: float = 0.0
    large_count: float = 0.0
    large_noise: float = 0.0  # The square of what other rounding may change in `large`.
    listed: Any = ()  # A `Reader` replaces each tensor in this with a `Reading`.

    def plus(self, other: Sequence[Any], index: int) -> "Constants":
        """These and the `index`th of some further constants."""
        weight = _weight(index)
        hashes = [hash((a, b, index)) & _MASK if b else a for a, b in zip(self[:4], other)]
        sums = [a + weight * b for a, b in zip(self[4:6], other[4:6])]
        return Constants._make([*hashes, *sums, *(a + b for a, b in zip(self[6:], other[6:]))])

    def differ_from(self, earlier: Sequence[Any]) -> bool:
        """`earlier` needs only the `PACKED` fields. This leaves out what is listed."""
        readable, layouts, exact, result_bits, small, large = earlier[:KEPT]
        if readable != self.readable:
            return False
        if exact != self.exact or abs(small - self.small) > 2 * math.sqrt(self.small_count):
            return True
        # Results that are equal bit for bit show that nothing has been rounded in another way.
        noise = 0 if result_bits == self.result_bits else math.sqrt(self.large_noise)
        allowed = 2 * (math.sqrt(self.large_count) + noise)
        return layouts == self.layouts and abs(large - self.large) > allowed


def reduce_constants(values: Iterable[Any], results: Sequence[Tensor]) -> Constants:
    """A tensor among `values` that requires grad is no constant, and is left out."""
    with without_function_modes(), without_dispatch_modes():
        sums = _Sums(rounding_of(results))
        for value in values:
            sums.add(value)
        bits = [_bits_of(t) for t in results] if sums.large or sums.listed else []
    hashes = _hashed(sums.readable), _hashed(sums.layouts), _hashed(sums.exact), _hashed(bits)
    totals = _weighted(sums.small), _weighted(sums.large), len(sums.small), len(sums.large)
    return Constants._make([*hashes, *totals, sums.noise, tuple(sums.listed)])


class _Sums:
    def __init__(self, rounding: float) -> None:
        self.rounding, self.noise = rounding, 0.0
        self.readable, self.layouts, self.exact = list[int](), list[int](), list[str]()
        self.small, self.large, self.listed = list[float](), list[float](), list[Any]()

    def add(self, value: Any) -> None:
        if isinstance(value, Tensor):
            if not value.requires_grad and value.numel():
                with untransformed():
                    self._add_tensor(whole_batch(value) if is_wrapped(value) else value)
        elif isinstance(value, float) and math.isfinite(value):
            self.small.append(_scale_free(value, abs(value)) / self.rounding)
        elif isinstance(value, (int, float, str)):
            self.exact.append(repr(value))  # Python gives -1 and -2 the same hash.
        elif isinstance(value, (tuple, complex)):
            for item in value if isinstance(value, tuple) else (value.real, value.imag):
                self.add(item)
        elif value is UNKNOWN:
            self.readable.append(-1)
        elif hasattr(value, "is_listed"):
            self.listed.append(value)
        else:
            self.exact.append("")

    def _add_tensor(self, tensor: Tensor) -> None:
        if not (tensor.is_cpu and is_readable(tensor) and tensor.numel() <= MOST_SUMMED):
            self.listed.append(tensor)
            return
        rounding = max(self.rounding, rounding_of([tensor], at_most=1))
        if is_small(tensor.dtype, tensor.numel()):
            self.small.append(_scale_free(*per_element(tensor)) / rounding)
            return
        layout, tensor = in_memory_order(tensor)
        self.layouts += layout
        unit, (projection, magnitude) = min(rounding, SINGLE), per_element(tensor)
        self.large.append(_scale_free(projection, magnitude) / unit)
        self.noise += (noise_of(tensor.dtype, tensor.numel(), magnitude, rounding) / unit) ** 2


def _scale_free(projection: float, magnitude: float) -> float:
    scale = max(magnitude, FLOOR)
    number = projection / scale + math.log(scale)
    return number if math.isfinite(number) else 0.0


def _bits_of(result: Tensor) -> int:
    tensor = layers(result)[-1]
    if not (tensor.is_cpu and is_readable(tensor)):
        return 0
    offset = int(tensor.storage_offset()) * tensor.itemsize
    span = range(offset, offset + tensor.nbytes) if tensor.is_contiguous() else dense_span(tensor)
    if not span:
        return 0
    start, size = tensor.untyped_storage().data_ptr() + span.start, min(len(span), _RESULT_BYTES)
    return zlib.crc32(ctypes.string_at(start, size))


def _weight(index: int) -> float:
    """A fixed number of either sign, with a magnitude between 0.5 and 1.5."""
    fraction = (index + 1) ** 2 * 0.6180339887498949 % 2
    return fraction + 0.5 if fraction < 1 else 0.5 - fraction


def _weighted(numbers: list[float]) -> float:
    return sum([_weight(index) * number for index, number in enumerate(numbers)])


def _hashed(items: list[Any]) -> int:
    return hash(tuple(items)) & _MASK if items else 0
