"""Rewrites of operators for which Inductor's own choice is slow in a loop on a CPU."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..trace import aten

_TINY_PRODUCT = int(
    os.environ.get("TINY", 1 << 14)
)  # multiplications: below, calling BLAS costs more than it saves


def _mm(left: Tensor, right: Tensor) -> Any:
    if not left.is_cpu or left.numel() * right.shape[1] > _TINY_PRODUCT:
        return NotImplemented
    wide = (
        torch.promote_types(left.dtype, torch.float32) if left.is_floating_point() else left.dtype
    )
    return (left.to(wide)[:, :, None] * right.contiguous().to(wide)).sum(1).to(left.dtype)


def _roll(tensor: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Any:
    """Slices, since an index taken modulo the size is not vectorised along the last dimension."""
    if not dims or not tensor.numel():
        return (
            _roll(tensor.flatten(), shifts, [0]).view(tensor.shape)
            if tensor.numel()
            else tensor.clone()
        )
    for shift, dim in zip(shifts, dims):
        size = tensor.shape[dim]
        shift %= size
        mode = os.environ.get("ROLL", "cat")
        if dim % tensor.dim() != tensor.dim() - 1:
            index = (torch.arange(size, device=tensor.device) + size - shift) % size
            tensor = tensor.index_select(dim, index)
        elif mode == "cat":
            tensor = torch.cat(
                [tensor.narrow(dim, size - shift, shift), tensor.narrow(dim, 0, size - shift)], dim
            )
        else:
            pad = torch.nn.functional.pad
            tensor = pad(tensor[..., : size - shift], (shift, 0)) + pad(
                tensor[..., size - shift :], (0, size - shift)
            )
    return tensor


RULES: dict[Any, Callable[..., Any]] = {aten.mm.default: _mm, aten.roll.default: _roll}


def options_for(graph: Any) -> dict[str, Any]:
    import json
    return {"size_asserts": False, "comprehensive_padding": False, **json.loads(os.environ.get("IOPT", "{}"))}
