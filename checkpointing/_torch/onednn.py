"""Matrix products by oneDNN, for the processors on which PyTorch's BLAS is half as fast."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .objects import is_batched

_FEWEST_MULTIPLICATIONS, _SHORTEST_SIDE = 1 << 22, 32


@functools.cache
def _is_blas_slow() -> bool:
    """MKL does not use AVX-512 on AMD's processors, and oneDNN does."""
    processor = torch.cpu.get_capabilities()
    is_amd = "AMD" in processor.get("cpu_name", "") and processor.get("avx512_f", False)
    libraries: list[Any] = [torch.backends.mkl, torch.backends.mkldnn]
    return is_amd and all(library.is_available() for library in libraries)


def is_faster(left: Tensor, right: Tensor) -> bool:
    """Whether `product` is faster than `torch.mm` on those tensors."""
    if left.dim() != 2 or not left.is_cpu or left.dtype != torch.float32:
        return False
    sides = (*left.shape, right.shape[1])
    is_large = math.prod(sides) >= _FEWEST_MULTIPLICATIONS and min(sides) >= _SHORTEST_SIDE
    return is_large and bool(torch.backends.mkldnn.enabled) and _is_blas_slow()


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """`left @ right`, in any layout. oneDNN may copy its left factor, so that is the smaller."""
    if is_batched(left) or is_batched(right) or not is_faster(left, right):
        return left @ right
    return product(left, right) if left.numel() <= right.numel() else product(right.T, left.T).T


def _multiply(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    weight = right.T if right.is_contiguous() else right.T.contiguous()
    bias = None if bias is None else bias.contiguous()
    return torch.ops.mkldnn._linear_pointwise.default(left, weight, bias, "none", [], "")


def _shape(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[1])


# Inductor would copy a transposed weight for oneDNN's own operator. It leaves this one alone.
_library = torch.library.Library("checkpointing", "FRAGMENT")
_library.define("_product(Tensor left, Tensor right, Tensor? bias=None) -> Tensor")
_library.impl("_product", _multiply, "CPU")
torch.library.register_fake("checkpointing::_product", _shape, lib=_library)
product = torch.ops.checkpointing._product.default
