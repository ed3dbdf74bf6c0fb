"""Matrix products that are faster on a CPU by another way than the plain call into BLAS."""

import functools
from typing import Any

import torch
from torch import Tensor, fx

from .._torch.compiler import onednn_linear
from .specs import aten

_TINY = 1 << 14  # Below this many multiplications, a call into BLAS costs more than it saves.
_LARGE = 1 << 22  # From this many multiplications on, a call into oneDNN pays.
_VECTOR = 16  # MKL's generic kernel takes this many columns at once.
_WIDE = 256  # From this many columns on, oneDNN's copy of a transposed left factor pays.


def tiny_product(left: Tensor, right: Tensor) -> Any:
    if not (left.is_cpu and left.is_floating_point()) or left.numel() * right.shape[1] > _TINY:
        return NotImplemented
    wide = torch.promote_types(left.dtype, torch.float32)
    return (left.to(wide)[:, :, None] * right.contiguous().to(wide)).sum(1).to(left.dtype)


@functools.cache
def mkl_is_generic() -> bool:
    """On AMD's CPUs MKL has no kernels for narrow results, and uses half of AVX-512's width."""
    cpu = torch.cpu.get_capabilities()
    built = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return built and "AMD" in cpu["cpu_name"] and bool(cpu.get("avx512_f"))


def reroute(node: fx.Node) -> None:
    """Gives a float32 `mm` or `addmm` to what computes it fastest where MKL is generic."""
    *bias, left, right = (operand.meta["val"] for operand in node.args)  # type: ignore[union-attr]
    (rows, inner), columns = left.shape, right.shape[1]
    if node.kwargs or any(tensor.shape != (columns,) for tensor in bias):
        return
    if columns < _VECTOR <= rows:
        target: Any = _transposed
    elif (
        rows * inner * columns >= _LARGE
        and min(rows, inner) >= _VECTOR
        and (left.is_contiguous() or columns >= _WIDE)
    ):
        target = torch.ops.checkpointing._product.default
    else:
        return
    node.target, node.args = target, (*node.args[-2:], node.args[0] if bias else None)


def _transposed(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    product = aten.mm.default(right.t(), left.t()).t().contiguous()
    return product if bias is None else product + bias


def _by_onednn(left: Tensor, right: Tensor, bias: Tensor | None) -> Tensor:
    weight = right.t() if right.is_contiguous() else right.t().contiguous()
    return onednn_linear(left, weight, None if bias is None else bias.contiguous())


# An operator of our own, since Inductor calls oneDNN only on weights that never change.
_library = torch.library.Library("checkpointing", "FRAGMENT")
_library.define("_product(Tensor left, Tensor right, Tensor? bias) -> Tensor")
_library.impl("_product", _by_onednn, "CPU")
_library.impl("_product", lambda left, right, _: left.new_empty(len(left), right.shape[1]), "Meta")
