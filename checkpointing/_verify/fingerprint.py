"""Sketches of tensors. A sketch is two numbers: a fixed random projection, and the norm.

Projections of two tensors differ by about the norm of their difference, so the pair estimates a
relative error without the tensors being kept.
"""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._tensors import dense_part, finite
from .._torch.objects import without_autocast
from .._tree import Nest, Structure
from .sketch import (
    Sketch,
    derived,
    is_on_accelerator,
    projection_weights,
    sketch_dtype,
    sketch_together,
)

_WIDTH = 2048
_TINY = 1 << 11  # A state of this many bytes is always copied.
_CHUNK = 1 << 16  # This many elements of a sequence are copied at a time.


class Fingerprint(NamedTuple):
    """Enough of a state to tell whether a replay has produced the same one."""

    structure: Structure
    metadata: list[tuple[torch.Size, torch.dtype, bool]]
    numbers: list[Sketch]
    whole: bool  # Whether the `numbers` of CPU tensors are their own values, and not sketches.

    def sketch(self, index: int) -> Sketch:
        numbers = self.numbers[index]
        is_whole = self.whole and isinstance(numbers, Tensor)
        return _sketch(numbers.reshape(1, -1)) if is_whole else numbers  # type: ignore[union-attr]


def view_of(state: Nest) -> Fingerprint:
    """A fingerprint that shares the memory of the state's CPU tensors, so compare it at once."""
    metadata = [(t.shape, t.dtype, t.requires_grad) for t in state.tensors]
    tensors = [dense_part(tensor.detach()) for tensor in state.tensors]
    numbers: list[Sketch] = list(tensors)
    for device in {tensor.device for tensor in tensors if is_on_accelerator(tensor)}:
        indices = [index for index, tensor in enumerate(tensors) if tensor.device == device]
        together = sketch_together([tensors[index] for index in indices])
        for row, index in enumerate(indices):
            numbers[index] = derived(operator.itemgetter(row), together)
    return Fingerprint(state.structure, metadata, numbers, True)


def fingerprint(state: Nest, *, whole: bool = False) -> Fingerprint:
    """With `whole`, it has copies of the CPU tensors, which are quicker to take and to compare."""
    seen = view_of(state)
    if whole or sum(part.nbytes for part in seen.numbers if isinstance(part, Tensor)) <= _TINY:
        return seen._replace(
            numbers=[p.clone() if isinstance(p, Tensor) else p for p in seen.numbers]
        )
    return seen._replace(numbers=list(map(seen.sketch, range(len(seen.metadata)))), whole=False)


def sketch_steps(sequence: Tensor, dim: int, most_steps: int = sys.maxsize) -> Sketch:
    """A sketch of each slice along `dim`, with the steps first.

    An accelerator copies `most_steps` of them at a time. A CPU takes what fits in its cache.
    """
    length = sequence.shape[dim]
    at_once = max(1, _CHUNK * length // max(1, sequence.numel()))
    if is_on_accelerator(sequence):
        at_once = max(at_once, min(most_steps, length))
    parts: Sequence[Any] = (
        sequence.detach().split(at_once, dim) if at_once < length else [sequence.detach()]
    )
    sketches = []
    for part in parts:
        # Steps may shard their ys differently, so the local parts are not comparable.
        rows = dense_part(part.full_tensor() if hasattr(part, "full_tensor") else part).movedim(
            dim, 0
        )
        rows = rows.reshape(len(rows), -1)
        if is_on_accelerator(rows):  # On CUDA, `cat` would convert each row in a kernel of its own.
            rows = rows if rows.is_complex() else rows.to(sketch_dtype([rows]))
            sketches.append(sketch_together(rows.unbind()))
        else:
            sketches.append(_sketch(rows))
    return sketches[0] if len(sketches) == 1 else derived(lambda *all: torch.cat(all), *sketches)


def _sketch(rows: Tensor) -> Tensor:
    """At most two numbers for each row of a CPU tensor."""
    if rows.is_complex():
        rows = torch.view_as_real(rows.resolve_conj()).flatten(1)
    if rows.dtype not in (torch.float32, torch.float64):
        rows = rows.to(torch.float32 if rows.is_floating_point() else torch.float64)
    if 0 < rows.shape[1] <= 2:
        return finite(rows)
    norms = torch.linalg.vector_norm(rows, dim=1)
    if rows.is_cpu and not math.isfinite(norms.sum()):
        rows = finite(rows)
        norms = torch.linalg.vector_norm(rows, dim=1)
    with without_autocast():
        return torch.stack([_project(rows), norms], 1)


def _project(rows: Tensor) -> Tensor:
    weights, width = projection_weights(rows.device, rows.dtype), rows.shape[-1]
    if width <= _WIDTH:
        return rows @ weights[:width]
    whole = width - width % _WIDTH
    folded = _project(rows[:, :whole].unflatten(1, (-1, _WIDTH)))
    if whole < width:
        folded = torch.cat([folded, _project(rows[:, whole:])[:, None]], 1)
    # Without the flip, a square matrix and its transpose would have the same projection.
    return _project(folded.flip(1))
