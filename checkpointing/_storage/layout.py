"""Copies that keep a tensor's strides.

Strides choose kernels, and decide whether `view` works and whether `reshape` aliases, so a replay
needs the forward pass's. `clone` and `to` keep them only for dense tensors.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import extent, is_plain

# A slice is stored with its gaps while that costs at most this many times its elements.
MAX_SPREAD = 4


class Layout(NamedTuple):
    """How a tensor maps to a flat run of `span` elements."""

    shape: torch.Size
    strides: tuple[int, ...]
    span: int
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        shape, strides = tensor.shape, tensor.stride()
        span = 0
        if tensor.numel():
            elements = math.prod(size for size, stride in zip(shape, strides) if stride)
            if extent(shape, strides) > MAX_SPREAD * elements:
                strides = _narrow_gaps(shape, strides)
            span = extent(shape, strides)
        return cls(shape, strides, span, tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        return self.span * self.dtype.itemsize

    def empty(self, device: torch.device) -> Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=device)

    def flat(self, tensor: Tensor) -> Tensor:
        """View the run of memory under a tensor that has these strides."""
        return tensor.as_strided((self.span,), (1,))

    def pack(self, tensor: Tensor, flat: Tensor) -> None:
        """Copy the tensor that this layout describes into `flat`."""
        if tensor.stride() == self.strides:
            # From pageable memory, even this copy has read its source when it returns.
            flat.copy_(self.flat(tensor), non_blocking=tensor.is_cpu and not flat.is_cpu)
        else:
            # `copy_` refuses to write through an expanded dimension.
            shape = [size if stride else 1 for size, stride in zip(self.shape, self.strides)]
            flat.as_strided(shape, self.strides).copy_(tensor.as_strided(shape, tensor.stride()))

    def copy(self, tensor: Tensor, device: torch.device) -> Tensor:
        copy = self.empty(device)
        self.pack(tensor, self.flat(copy))
        return copy


def _narrow_gaps(shape: torch.Size, strides: tuple[int, ...]) -> tuple[int, ...]:
    """Strides in the same order, each gap cut to one element: `reshape` must still copy."""
    compact = [0] * len(shape)
    seamless = step = 1  # the next stride that leaves no gap, as it was and as it will be
    for dim in sorted(reversed(range(len(shape))), key=strides.__getitem__):
        if shape[dim] == 1:
            compact[dim] = step
        elif strides[dim]:
            compact[dim] = step + (strides[dim] != seamless)
            seamless, step = strides[dim] * shape[dim], compact[dim] * shape[dim]
    return tuple(compact)


def duplicate(tensor: Tensor) -> Tensor:
    """Copy a detached tensor on its device. Lazy conjugation and negation are carried out."""
    if not is_plain(tensor) or tensor.is_contiguous():
        return tensor.clone()
    return Layout.of(tensor).copy(tensor, tensor.device)


def stored_bytes(tensor: Tensor) -> int:
    """The size of a copy: below `nbytes` if expanded, above it for a slice that keeps its gaps.

    For a tensor that is not plain this is the size of its dense form.
    """
    return Layout.of(tensor).nbytes if is_plain(tensor) else tensor.numel() * tensor.element_size()
