"""Reduces the constants in a graph to a few numbers. `csrc/constants.cpp` is the native twin.

Integers and strings are hashed. Floats and tensors may have been computed by kernels that are not
deterministic, so each gives a number that changes by about its own relative change, and those
numbers are summed with random weights.
"""

import math
import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._tensors import is_freed, is_plain, storage_behind
from .._torch.functorch import is_wrapped, outside_transforms, whole_batch
from .._torch.modes import without_modes
from .._torch.objects import base_of, storage_address
from .compare import tolerance
from .nodes import UNKNOWN
from .readback import is_on_accelerator
from .sketch import projection_of

_MOST_SMALL = 64  # A small tensor has at most this many elements, and at least single precision.
# Reading all of a frozen parameter would take as long as a product with it. About this many of its
# elements are read, which tells it from another parameter.
_OF_A_WEIGHT = 1 << 14
# The same goes for any tensor beyond this size, such as a table of which a compiled call reads one
# row. The extension reads all of one that a node has saved, but only once for each call of a block.
_MOST_READ = 1 << 17
FLOOR = 1e-2  # A number near zero may be a difference, so it is given the rounding of this one.
_FLIPS = 8  # This allows for a few elements of a mask that other rounding has flipped.
_PERMUTED = 8  # Indices may come in another order, which changes only how their sum is rounded.
_RESULT_BYTES = 1 << 16
_ROUNDING = 2 * tolerance(torch.float32)
_TYPES = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex128),
    *(torch.complex64, torch.int64, torch.int32, torch.uint8, torch.bool),
)
_MASK = (1 << 32) - 1

PACKED = struct.Struct("<IIIdd")  # These are the fields that the forward pass must keep.


class Constants(NamedTuple):
    readable: int = 0  # A hash of what could not be read, and of the layouts of the large tensors.
    exact: int = 0
    result_bits: int = 0  # If there are large tensors, a hash of the bits of the graph's results.
    small: float = 0.0  # The sum for the floats and the small tensors.
    large: float = 0.0
    small_count: float = 0.0
    large_count: float = 0.0
    large_noise: float = 0.0  # The square of what other rounding may change in `large`.

    # Small tensors on an accelerator are left to `device_constants`. This is a list if it has any.
    on_devices: Any = ()

    def plus(self, other: Sequence[Any], index: int) -> "Constants":
        """These and the `index`th of some further constants."""
        weight = _weight(index)
        hashes = [hash((a, b, index)) & _MASK if b else a for a, b in zip(self[:3], other)]
        sums = [a + weight * b for a, b in zip(self[3:5], other[3:5])]
        counts = [a + b for a, b in zip(self[5:8], other[5:8])]
        fields: list[Any] = [*hashes, *sums, *counts, self.on_devices]
        return Constants(*fields)

    def differ_from(self, earlier: Sequence[Any]) -> bool:
        """`earlier` needs only the `PACKED` fields."""
        readable, exact, result_bits, small, large = earlier[:5]
        if readable != self.readable:
            return False
        # Results that are equal bit for bit show that nothing has been rounded in another way.
        noise = 0 if result_bits == self.result_bits else 2 * math.sqrt(self.large_noise)
        return (
            exact != self.exact
            or abs(small - self.small) > _ROUNDING * math.sqrt(self.small_count)
            or abs(large - self.large) > _ROUNDING * math.sqrt(self.large_count) + noise
        )


def reduce_constants(values: Iterable[Any], results: Sequence[Tensor] = ()) -> Constants:
    """A tensor among `values` that requires grad is no constant, and is left out."""
    sums = _Sums()
    with outside_transforms(), without_modes():
        for value in values:
            sums.add(value)
        bits = [_bits_of(whole_batch(t)) for t in results] if sums.large else []
    return Constants(
        readable=_hashed(sums.readable),
        exact=_hashed(sums.exact),
        result_bits=_hashed(bits),
        small=_weighted(sums.small),
        large=_weighted(sums.large),
        small_count=len(sums.small),
        large_count=len(sums.large),
        large_noise=sums.noise,
        on_devices=sums.on_devices or (),
    )


class _Sums:
    def __init__(self) -> None:
        self.readable: list[int] = []
        self.exact: list[Any] = []
        self.small: list[float] = []
        self.large: list[float] = []
        self.noise = 0.0
        self.on_devices: list[Tensor] = []
        self._projections: dict[Any, tuple[float, float]] = {}  # Many steps may save one weight.

    def add(self, value: Any) -> None:
        if isinstance(value, float) and math.isfinite(value):
            self.small.append(_scale_free(value, abs(value)))
        elif isinstance(value, (int, float, str)):
            self.exact.append(repr(value))  # Python gives -1 and -2 the same hash.
        elif isinstance(value, Tensor):
            if not value.requires_grad:
                self._add_tensor(whole_batch(value) if is_wrapped(value) else value)
        elif isinstance(value, (tuple, complex)):
            for item in value if isinstance(value, tuple) else (value.real, value.imag):
                self.add(item)
        elif value is UNKNOWN:
            self.readable.append(-1)
        else:
            self.exact.append("")

    def _add_tensor(self, tensor: Tensor) -> None:
        if not (_is_readable(tensor) and tensor.numel()):
            self.readable.append(-1)
            if _is_small_on_a_device(tensor):
                self.on_devices.append(tensor)
            return
        rounding = max(tolerance(tensor.dtype), tolerance(torch.float32))
        if tensor.dtype in (torch.int64, torch.int32) and tensor.numel() > 1:
            rounding = _PERMUTED
        if tensor.numel() <= _MOST_SMALL and rounding == tolerance(torch.float32):
            self.small.append(_scale_free(*_per_element(tensor)))
            return
        # It is read in the order of its memory, so only one of the same layout can be compared.
        sizes, strides = tensor.shape, tensor.stride()
        dims = [dim for dim in range(tensor.dim()) if sizes[dim] > 1 and strides[dim]]
        dims.sort(key=strides.__getitem__, reverse=True)
        self.readable += dims
        is_parameter = isinstance(base_of(tensor), nn.Parameter)
        tensor = tensor.as_strided([sizes[dim] for dim in dims], [strides[dim] for dim in dims])
        if tensor.numel() > (_OF_A_WEIGHT if is_parameter else _MOST_READ):
            tensor = tensor[: -(-_OF_A_WEIGHT * len(tensor) // tensor.numel())]
            self.readable.append(-1)
        start = storage_address(tensor), tensor.storage_offset()
        key = start, tensor.dtype, tensor.shape, tensor.stride()
        if key not in self._projections:
            self._projections[key] = _per_element(tensor)
        projection, magnitude = self._projections[key]
        self.large.append(_scale_free(projection, magnitude))
        flips = _FLIPS * max(magnitude, 1) / max(magnitude, FLOOR) / math.sqrt(tensor.numel())
        self.noise += rounding**2 + (flips**2 if math.isfinite(flips) else 0)


def _is_readable(tensor: Tensor) -> bool:
    return tensor.is_cpu and tensor.dtype in _TYPES and _has_memory(tensor)


def _has_memory(tensor: Tensor) -> bool:
    return is_plain(tensor) and storage_behind(tensor) is not None and not is_freed(tensor)


def _is_small_on_a_device(tensor: Tensor) -> bool:
    is_real = tensor.dtype in _TYPES and (tensor.is_floating_point() or tensor.dtype == torch.bool)
    if not (is_real and is_on_accelerator(tensor)):
        return False
    return 0 < tensor.numel() <= _MOST_SMALL and _has_memory(tensor)


def _per_element(tensor: Tensor) -> tuple[float, float]:
    """A projection of the size of one element, and the root mean square of the elements."""
    root = math.sqrt(tensor.numel())
    projection, norm = projection_of(tensor)
    return projection / root, norm / root


def _scale_free(projection: float, magnitude: float) -> float:
    scale = max(magnitude, FLOOR)
    number = projection / scale + math.log(scale)
    return number if math.isfinite(number) else 0.0


def _bits_of(tensor: Tensor) -> tuple[float, ...]:
    if not _is_readable(tensor):
        return ()
    first = tensor.reshape(-1)[: _RESULT_BYTES // tensor.element_size()]
    return projection_of(first.resolve_conj().resolve_neg().contiguous().view(torch.uint8))


def _weight(index: int) -> float:
    """A fixed number of either sign, with a magnitude between 0.5 and 1.5."""
    fraction = (index + 1) ** 2 * 0.6180339887498949 % 2
    return fraction + 0.5 if fraction < 1 else 0.5 - fraction


def _weighted(numbers: list[float]) -> float:
    return sum(_weight(index) * number for index, number in enumerate(numbers))


def _hashed(items: list[Any]) -> int:
    return hash(tuple(items)) & _MASK if items else 0
