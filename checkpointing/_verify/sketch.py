"""Sketches of an accelerator's tensors: few kernels, and no wait until they are compared."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._storage import streams
from .._tensors import finite
from .._torch.objects import without_autocast

_WIDEST = 1 << 13


class Readback(NamedTuple):
    """Numbers on their way to the host. Synchronise `streams` before calling `read`."""

    read: Callable[[], Tensor]
    streams: frozenset[torch.Stream]


Sketch = Tensor | Readback


def read_back(tensor: Tensor) -> Sketch:
    """Starts to copy a small tensor from an accelerator. Any other tensor is returned as it is."""
    if not is_on_accelerator(tensor):
        return tensor
    copy, stream = streams.copy_to_host(tensor)
    return Readback(lambda: copy, frozenset([stream]))


def derived(function: Callable[..., Tensor], *sketches: Sketch) -> Sketch:
    """`function` of `sketches`, computed on the host when they have arrived, and then only once."""
    waits = [sketch.streams for sketch in sketches if isinstance(sketch, Readback)]
    if not waits:
        return function(*sketches)
    return Readback(
        functools.cache(lambda: function(*map(value_of, sketches))), frozenset().union(*waits)
    )


def value_of(sketch: Sketch) -> Tensor:
    return sketch.read() if isinstance(sketch, Readback) else sketch


def is_on_accelerator(tensor: Tensor) -> bool:
    return not (tensor.is_cpu or tensor.is_meta)


def sketch_together(tensors: Sequence[Tensor]) -> Sketch:
    """The projection and the norm of each of the dense `tensors`, from four kernels in all.

    Each tensor fills whole rows of one matrix. The device sketches the rows, and the host adds up.
    """
    flats = [_as_real(tensor).reshape(-1) for tensor in tensors]
    device, width = flats[0].device, _width(max(flat.numel() for flat in flats))
    dtype = sketch_dtype(flats)
    counts = [-(-flat.numel() // width) for flat in flats]
    padding = _zeros(device, dtype)
    pieces = [
        p for f, rows in zip(flats, counts) for p in (f, padding[: rows * width - len(f)]) if len(p)
    ]
    matrix = torch.empty(sum(counts) * width, dtype=dtype, device=device)
    sketches = torch.empty(2, sum(counts), dtype=dtype, device=device)
    if pieces:
        with without_autocast():
            matrix = finite(torch.cat(pieces, out=matrix), in_place=True).view(-1, width)
            torch.mv(matrix, projection_weights(device, dtype)[:width], out=sketches[0])
            torch.linalg.vector_norm(matrix, dim=1, out=sketches[1])
    return derived(functools.partial(_add_up, counts), read_back(sketches))


def _add_up(counts: list[int], rows: Tensor) -> Tensor:
    sizes = torch.tensor(counts, device="cpu")
    owners = torch.repeat_interleave(sizes)
    # Counting from the end keeps a square matrix and its transpose from having the same projection.
    places = sizes.cumsum(0)[owners] - 1 - torch.arange(len(owners), device="cpu")
    weights = projection_weights(rows.device, rows.dtype)[places % _WIDEST]
    terms = torch.stack([rows[0] * weights, rows[1].square()], 1).double()
    projections, squares = terms.new_zeros(len(counts), 2).index_add_(0, owners, terms).T
    return torch.stack([projections, squares.sqrt()], 1).to(rows.dtype)


def sketch_dtype(tensors: Sequence[Tensor]) -> torch.dtype:
    """Some accelerators have no double precision, so only a tensor that has it asks for it."""
    is_double = any(tensor.dtype in (torch.float64, torch.complex128) for tensor in tensors)
    return torch.float64 if is_double else torch.float32


def temporary_bytes(tensors: Sequence[Tensor]) -> int:
    """The most that `sketch_together` allocates for them, with its constants."""
    sizes = [tensor.numel() * (1 + tensor.is_complex()) for tensor in tensors]
    width = _width(max(sizes, default=0))
    rows = sum(-(-size // width) for size in sizes)
    copies = sum(tensor.nbytes for tensor in tensors if not tensor.is_contiguous())
    return (rows * (width + 2) + 2 * _WIDEST) * sketch_dtype(tensors).itemsize + copies


def _width(largest: int) -> int:
    """About the root of the size, which keeps both the padding and the sketch small."""
    return min(_WIDEST, max(1, largest if largest <= 64 else 1 << (largest.bit_length() + 1) // 2))


def _as_real(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.element_size() == 1:  # `cat` cannot promote float8.
        return tensor.float()
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


@functools.cache
def _zeros(device: torch.device, dtype: torch.dtype) -> Tensor:
    # A blocking copy leaves it ready for every stream.
    return torch.zeros(_WIDEST, dtype=dtype, device="cpu").to(device)


@functools.cache
def projection_weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    """Fixed random numbers, none of them near zero."""
    generator = torch.Generator("cpu").manual_seed(0)
    with torch.inference_mode(False):
        uniform = (
            torch.rand(_WIDEST, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
        )
        return (uniform + 0.5 * uniform.sign()).to(device, dtype)
