"""The sketch: a few numbers from which the relative difference of two tensors can be estimated.

The elements are cut into stretches, and each stretch gives its norm and a fixed random projection.
Two projections differ by about the norm of the difference, whatever the order and the signs of the
elements. `csrc/sketch.cpp` has a quicker form of it for CPU tensors.
"""

import functools
import itertools
import math
import operator
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .. import _native
from .._tensors import dense_part, finite
from .._torch.objects import without_autocast
from .readback import Sketch, derived, is_on_accelerator, read_back

WIDEST = 1 << 13  # A stretch has at most this many elements.
_TINY = 1 << 12  # A CPU tensor of up to this many bytes serves as its own sketch.
_FEW = 251  # This many elements are projected in Python.
_CHUNK = 1 << 16  # This many elements of a sequence are copied at a time.


def sketch_rows(rows: Tensor, width: int = WIDEST, *, with_norms: bool = True) -> Tensor:
    """A sketch of each row of a real, finite matrix, in stretches of that width.

    The norms give a difference its scale. Where there are many stretches, the projections do too.
    """
    count, length = rows.shape
    width = max(1, min(width, length))
    stretches = -(-length // width)
    if length % width:
        rows = nn.functional.pad(rows, (0, -length % width))
    matrix = rows.reshape(count * stretches, width)
    numbers = rows.new_empty(1 + with_norms, count * stretches)
    with without_autocast():
        torch.mv(matrix, projection_weights(rows.device, rows.dtype)[:width], out=numbers[0])
        if with_norms:
            torch.linalg.vector_norm(matrix, dim=1, out=numbers[1])
    return numbers.view(len(numbers), count, stretches).transpose(0, 1)


def sketch_each(tensors: Sequence[Tensor]) -> list[Sketch]:
    """A sketch of each of those dense tensors. Those on one accelerator share four kernels."""
    sketches: dict[int, Sketch] = {}
    on_devices: dict[torch.device, list[int]] = {}
    for index, tensor in enumerate(tensors):
        if is_on_accelerator(tensor):
            on_devices.setdefault(tensor.device, []).append(index)
        else:
            sketches[index] = sketch_on_host(tensor)
    for indices in on_devices.values():
        sketches.update(zip(indices, _sketch_together([tensors[index] for index in indices])))
    return [sketches[index] for index in range(len(tensors))]


def sketch_steps(sequence: Tensor, dim: int, most_steps: int = sys.maxsize) -> Sketch:
    """A sketch of each slice along `dim`, with the steps first.

    An accelerator copies `most_steps` of them at a time. A CPU takes what fits in its cache.
    """
    sequence, length = sequence.detach(), sequence.shape[dim]
    at_once = max(1, _CHUNK * length // max(1, sequence.numel()))
    if is_on_accelerator(sequence):
        at_once = max(at_once, min(most_steps, length))
    parts: Sequence[Any] = sequence.split(at_once, dim) if at_once < length else [sequence]
    sketches = []
    for part in parts:
        # Steps may shard their ys differently, so the local parts are not comparable.
        steps = dense_part(part.full_tensor() if hasattr(part, "full_tensor") else part)
        rows = _as_real(steps.movedim(dim, 0)).reshape(steps.shape[dim], -1)
        sketches.append(read_back(_sketch_any_rows(rows)))
    return sketches[0] if len(sketches) == 1 else derived(lambda *all: torch.cat(all), *sketches)


def projection_of(tensor: Tensor) -> tuple[float, float]:
    """One random projection of an ordinary CPU tensor, and its norm."""
    if (sketch := _native_sketch(tensor)) is not None:
        *projections, norm, _ = sketch.tolist()
        return sum(projections), norm
    flat = _as_real(tensor).reshape(1, -1)
    if flat.shape[1] <= _FEW:  # Operators would take longer than Python does.
        numbers = [number if math.isfinite(number) else 0.7 for number in flat.tolist()[0]]
        return sum(map(operator.mul, _first_weights(), numbers)), math.hypot(*numbers)
    if flat.shape[1] <= WIDEST and math.isfinite(square := float((row := flat[0].double()) @ row)):
        return float(row @ projection_weights(row.device, row.dtype)[: len(row)]), math.sqrt(square)
    parts = [sketch_rows(finite(part.double()))[0] for part in flat.split(_CHUNK, 1)]
    projections, norms = torch.cat(parts, 1).tolist()
    weights = itertools.cycle(_first_weights())
    return sum(map(operator.mul, weights, projections)), math.hypot(*norms)


def _native_sketch(tensor: Tensor) -> Tensor | None:
    return _native.implementation().sketch(tensor.resolve_conj().resolve_neg())


def sketch_on_host(tensor: Tensor) -> Tensor:
    if tensor.nbytes <= _TINY:
        return tensor.clone()
    if (sketch := _native_sketch(tensor)) is not None:
        return sketch
    flat = _as_real(tensor).reshape(1, -1)
    length = flat.shape[1]
    width = _width(length)
    if length % width == 0:
        return _sketch_any_rows(flat, width)
    # Padding the last stretch would copy all the others.
    parts = flat.split_with_sizes([length - length % width, length % width], 1)
    return torch.cat([_sketch_any_rows(part, width).reshape(-1) for part in parts])


def _sketch_any_rows(rows: Tensor, width: int = WIDEST) -> Tensor:
    if rows.dtype not in (torch.float32, torch.float64):
        rows = rows.to(sketch_dtype([rows]))
    if rows.shape[1] <= 2:
        return finite(rows)
    if rows.is_cpu and math.isfinite((sketch := sketch_rows(rows, width)).sum()):
        return sketch
    return sketch_rows(finite(rows), width)


def _sketch_together(tensors: Sequence[Tensor]) -> list[Sketch]:
    """Each tensor fills whole rows of one matrix."""
    flats = [_as_real(tensor).reshape(-1) for tensor in tensors]
    device, dtype = flats[0].device, sketch_dtype(flats)
    width = _width(max(map(len, flats)))
    ends = list(itertools.accumulate((-(-len(flat) // width) for flat in flats), initial=0))
    padding = _zeros(device, dtype)
    pieces = [p for flat in flats for p in (flat, padding[: -len(flat) % width]) if len(p)]
    matrix = torch.empty(ends[-1] * width, dtype=dtype, device=device)
    if pieces:
        with without_autocast():
            finite(torch.cat(pieces, out=matrix), in_place=True)
    together = read_back(sketch_rows(matrix.view(-1, width)))
    return [
        derived(operator.itemgetter(slice(*rows)), together) for rows in itertools.pairwise(ends)
    ]


def _as_real(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.element_size() == 1:  # `cat` cannot promote float8.
        return tensor.float()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def sketch_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """Some accelerators have no double precision, so there only a tensor that has it gets it."""
    is_double = any(
        tensor.dtype in (torch.float64, torch.complex128)
        or (tensor.is_cpu and not tensor.is_floating_point())
        for tensor in tensors
    )
    return torch.float64 if is_double else torch.float32


def temporary_bytes(tensors: Sequence[Tensor]) -> int:
    """The most that `sketch_each` allocates for them, with its constants."""
    sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors]
    width = _width(max(sizes, default=0))
    rows = sum(-(-size // width) for size in sizes)
    copies = sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous())
    return (rows * (width + 2) + 2 * WIDEST) * sketch_dtype(tensors).itemsize + copies


def _width(largest: int) -> int:
    """About the root of the size, which keeps both the padding and the sketch small."""
    return min(WIDEST, max(1, largest if largest <= 64 else 1 << (largest.bit_length() + 1) // 2))


@functools.cache
def _first_weights() -> list[float]:
    return projection_weights(torch.device("cpu"), torch.float64)[:_FEW].tolist()


@functools.cache
def _zeros(device: torch.device, dtype: torch.dtype) -> Tensor:
    # A blocking copy leaves it ready for every stream.
    return torch.zeros(WIDEST, dtype=dtype, device="cpu").to(device)


@functools.cache
def projection_weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Fixed random numbers, none of them near zero."""
    generator = torch.Generator("cpu").manual_seed(0)
    with torch.inference_mode(False):
        uniform = torch.rand(WIDEST, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
        return (uniform + 0.5 * uniform.sign()).to(device, dtype)
