"""Sketches of tensors. A sketch is two numbers: a fixed random projection, and the norm.

Projections of two tensors differ by about the norm of their difference, so the pair estimates a
relative error without the tensors being kept.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensors import checksum, dense_part
from .._torch.objects import without_autocast
from .._tree import Nest, Structure

_WIDTH = 2048
_TINY = 1 << 11  # A state of this many bytes is always copied.
_CHUNK = 1 << 16  # This many elements of a sequence are copied at a time.


class Fingerprint(NamedTuple):
    """Enough of a state to tell whether a replay has produced the same one."""

    structure: Structure
    metadata: list[tuple[torch.Size, torch.dtype, bool]]
    numbers: list[Tensor]
    whole: bool  # Whether `numbers` are the tensors' own values rather than their sketches.

    def sketch(self, index: int) -> Tensor:
        return _sketch(self.numbers[index].reshape(1, -1)) if self.whole else self.numbers[index]


def view_of(state: Nest) -> Fingerprint:
    """A fingerprint that shares the state's memory, so it must be compared at once."""
    metadata = [(t.shape, t.dtype, t.requires_grad) for t in state.tensors]
    return Fingerprint(
        state.structure, metadata, [dense_part(t.detach()) for t in state.tensors], True
    )


def fingerprint(state: Nest, *, whole: bool = False) -> Fingerprint:
    """With `whole`, it is a copy of the state: on a CPU that is quicker to take and to compare."""
    seen = view_of(state)
    whole = whole or sum(tensor.nbytes for tensor in seen.numbers) <= _TINY
    if whole and all(tensor.is_cpu for tensor in seen.numbers):
        return seen._replace(numbers=[tensor.clone() for tensor in seen.numbers])
    return seen._replace(numbers=list(map(seen.sketch, range(len(seen.metadata)))), whole=False)


def sketch_steps(sequence: Tensor, dim: int) -> Tensor:
    """A sketch of each slice along `dim`, with the steps first."""
    if hasattr(sequence, "full_tensor"):
        # Steps may shard their ys differently, so the local parts are not comparable.
        at_once = max(1, _CHUNK * sequence.shape[dim] // max(1, sequence.numel()))
        parts: Sequence[Any] = sequence.detach().split(at_once, dim)
        return torch.cat([sketch_steps(part.full_tensor(), dim) for part in parts])
    rows = dense_part(sequence.detach()).movedim(dim, 0)
    if rows.numel() <= _CHUNK:
        return _sketch(rows.reshape(rows.shape[0], -1))
    at_once = max(1, _CHUNK * len(rows) // rows.numel())
    return torch.cat([_sketch(part.reshape(len(part), -1)) for part in rows.split(at_once)])


def sketch_storage(base: Tensor) -> Tensor | None:
    """The sums over stretches of the whole storage of `base`. Integers get a checksum.

    That is one operator and one pass. The number of stretches is odd, so that they seldom line up
    with the tensor's rows, whose sums may be fixed, as after a softmax.
    """
    if base.is_complex():
        base = torch.view_as_real(base)
    size = base.element_size()
    count = base.untyped_storage().nbytes() // size
    if not count:
        return None
    if size < 2 or not base.is_floating_point():
        # On an accelerator, rounding may rightly change a mask or an index.
        return checksum(base.as_strided((count,), (1,), 0)).double() if base.is_cpu else None
    rows = min(count, max(7, min(count // _WIDTH, math.isqrt(count) // 4) | 1))
    stride = count // rows  # The stretches overlap a little, so that the last one reaches the end.
    stretches = base.as_strided((rows, count - stride * (rows - 1)), (stride, 1), 0)
    return stretches.sum(1, dtype=torch.float64 if size == 8 else torch.float32)


def _sketch(rows: Tensor) -> Tensor:
    """At most two numbers for each row."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(1)
    if rows.dtype not in (torch.float32, torch.float64):
        exact = not rows.is_floating_point() and rows.device.type != "mps"
        rows = rows.to(torch.float64 if exact else torch.float32)
    if 0 < rows.shape[1] <= 2:
        return finite(rows)
    norms = torch.linalg.vector_norm(rows, dim=1)
    if not (rows.is_cpu and math.isfinite(norms.sum())):  # Reading an accelerator would stall it.
        rows = finite(rows)
        norms = torch.linalg.vector_norm(rows, dim=1)
    with without_autocast():
        return torch.stack([_project(rows), norms], 1)


def finite(tensor: Tensor) -> Tensor:
    """Replaces NaN and infinity, which would hide all the other numbers in a sum."""
    return tensor.nan_to_num(0.7, 1.3, -1.9)


def _project(rows: Tensor) -> Tensor:
    weights, width = _weights(rows.device, rows.dtype), rows.shape[-1]
    if width <= _WIDTH:
        # An accelerator's BLAS may round its inputs, and takes a workspace of many megabytes.
        return rows @ weights[:width] if rows.is_cpu else (rows * weights[:width]).sum(-1)
    whole = width - width % _WIDTH
    folded = _project(rows[:, :whole].unflatten(1, (-1, _WIDTH)))
    if whole < width:
        folded = torch.cat([folded, _project(rows[:, whole:])[:, None]], 1)
    # Without the flip, a square matrix and its transpose would have the same projection.
    return _project(folded.flip(1))


@functools.cache
def _weights(device: torch.device, dtype: torch.dtype) -> Tensor:
    generator = torch.Generator("cpu").manual_seed(0)
    uniform = torch.rand(_WIDTH, generator=generator, dtype=torch.float32, device="cpu") * 2 - 1
    return (uniform + 0.5 * uniform.sign()).to(device, dtype)
