"""Options and rewrites for the cases in which Inductor's own choices are slow for small steps.

`benchmarks/rewrites.py` measures each rewrite on code other than the main benchmarks.
"""

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .specs import aten

_TINY = 1 << 14  # Below this many multiplications, a call into BLAS costs more than it saves.
_HALO = 16  # With this many elements of padding, short rolls share one aligned copy.
_TANH_SERIES = (21844 / 6081075, -1382 / 155925, 62 / 2835, -17 / 315, 2 / 15, -1 / 3)

OPTIONS = {
    "size_asserts": False,  # The runner has checked the inputs.
    "comprehensive_padding": False,  # One step's results are the next one's inputs.
    "cpp.min_chunk_size": 8192,  # Fewer elements per thread do not pay for the barrier.
    "layout_optimization": False,  # It would transpose tensors around each convolution.
    "cpp_wrapper": False,  # The native loop is made from the Python wrapper.
}


def _is_tiny(left: Tensor, right: Tensor) -> bool:
    return left.is_cpu and left.is_floating_point() and left.numel() * right.shape[-1] <= _TINY


def _by_rows(left: Tensor, right: Tensor) -> Any:
    """A tiny product is vectorised along the rows of `right`. The copy of a weight is hoisted."""
    if right.is_contiguous() or not _is_tiny(left, right):
        return NotImplemented
    return left @ right.contiguous()


def _tiny_addmm(bias: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Any:
    is_exact = left.element_size() >= 4 and all(scale == 1 for scale in scales.values())
    return left @ right + bias if is_exact and _is_tiny(left, right) else NotImplemented


def _tiny_product(left: Tensor, right: Tensor) -> Tensor:
    wide = torch.promote_types(left.dtype, torch.float32)
    return (left.to(wide)[..., None] * right.to(wide)[..., None, :, :]).sum(-2).to(left.dtype)


def _roll(tensor: Tensor, shifts: Sequence[int], dims: Sequence[int] = ()) -> Tensor:
    """Rolls the last dimension by slicing a padded copy, since a modulo is not vectorised."""
    if tensor.numel() <= 1:
        return tensor.clone()
    if not dims:
        return _roll(tensor.flatten(), shifts, [0]).view(tensor.shape)
    for shift, dim in zip(shifts, dims):
        size = tensor.shape[dim]
        shift = (shift + size // 2) % size - size // 2
        if tensor.is_cpu and dim % tensor.dim() == tensor.dim() - 1:
            halo = min(size, max(_HALO, abs(shift)))
            padded = torch.cat([tensor[..., -halo:], tensor, tensor[..., :halo]], dim)
            tensor = padded.narrow(dim, halo - shift, size).clone()
        else:
            index = (torch.arange(size, device=tensor.device) + size - shift) % size
            tensor = tensor.index_select(dim, index)
    return tensor


def _power(base: Tensor, exponent: Any) -> Any:
    """Inverse-square forces take such powers, and a scalar `pow` is slow."""
    if exponent not in (-2.5, -1.5) or base.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    return base.rsqrt() ** int(-2 * exponent)


RULES: dict[Any, Callable[..., Any]] = {
    aten.mm.default: _by_rows,
    aten.bmm.default: _by_rows,
    aten.addmm.default: _tiny_addmm,
    aten.roll.default: _roll,
    aten.pow.Tensor_Scalar: _power,
}


def tanh(x: Tensor) -> Tensor:
    """Within three units in float32's last place. Inductor's takes several times as long on a CPU.

    Near zero the exponential would cancel, so the Taylor series takes over.
    """
    square, size = x * x, x.abs()
    series = functools.reduce(lambda total, term: (total + term) * square, _TANH_SERIES, 0 * x)
    far = 1 - 2 / (torch.exp(2 * size) + 1)
    return torch.where(size < 0.5, x + x * series, torch.where(x < 0, -far, far))


def refine(module: fx.GraphModule) -> fx.GraphModule:
    """Puts in our `tanh` and products. Earlier, they would mislead the cut into two halves."""
    module = fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in module.graph.nodes:
        value, operands = node.meta.get("val"), (operand.meta["val"] for operand in node.args)
        if node.target is aten.tanh.default and value.is_cpu and value.dtype == torch.float32:
            node.target = tanh
        elif node.target in (aten.mm.default, aten.bmm.default) and _is_tiny(*operands):
            node.target = _tiny_product
    module.recompile()
    return module
