"""What a trace is made of: operators, and references to tensors with their layouts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError

aten = torch.ops.aten


class Ref(NamedTuple):
    """A tensor of a trace."""

    number: int


class TensorSpec(NamedTuple):
    """All that a kernel assumes about a tensor."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorSpec":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    @classmethod
    def dense(cls, tensor: Tensor) -> "TensorSpec":
        """The spec of a dense copy. Dimensions of size one always get the same strides."""
        shape, stride, size = tuple(tensor.shape), [0] * tensor.dim(), 1
        order = list(range(tensor.dim()))
        if not tensor.is_contiguous():
            order.sort(key=torch.empty_like(tensor).stride().__getitem__, reverse=True)
        for dim in reversed(order):
            stride[dim], size = size, size * max(1, shape[dim])
        return cls(shape, tuple(stride), tensor.dtype, tensor.device)

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        like = torch.empty_strided(self.shape, self.stride, device="meta")
        return TensorSpec.dense(like).describes(like)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)

    def stacked(self, count: int) -> "TensorSpec":
        numel = max(1, torch.Size(self.shape).numel())
        return self._replace(shape=(count, *self.shape), stride=(numel, *self.stride))

    def describes(self, tensor: Tensor) -> bool:
        """Whether a kernel that assumes this spec reads the right elements of `tensor`."""
        if (tensor.shape, tensor.dtype, tensor.device) != (self.shape, self.dtype, self.device):
            return False
        strides = tensor.stride()
        return (
            strides == self.stride
            or 0 in self.shape
            or all(size == 1 or a == b for size, a, b in zip(self.shape, strides, self.stride))
        )


class Call(NamedTuple):
    """One operator of a trace, with a `Ref` in place of each tensor."""

    op: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Ref | None]


def conform(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """`tensor` with the strides of `spec`, if that is dense."""
    if tensor.stride() == spec.stride:
        return tensor
    order = sorted(range(len(spec.shape)), key=lambda dim: -spec.stride[dim])
    back = sorted(range(len(order)), key=order.__getitem__)
    return tensor.permute(order).contiguous().permute(back)


def fitted(tensor: Tensor, spec: TensorSpec) -> Tensor:
    """`tensor` in the layout that the kernels were built for. They would read any other wrongly."""
    result = conform(tensor, spec) if tensor.shape == spec.shape else tensor
    if not spec.describes(result):
        raise CheckpointError(
            f"a tensor of shape {spec.shape} that the compiled body uses has been given another "
            "shape, layout or type since the loop ran. Call backward before that."
        )
    return result


def map_nested(fn: Callable[[Any], Any], item: Any) -> Any:
    if type(item) in (tuple, list):
        return type(item)([map_nested(fn, part) for part in item])
    if type(item) is dict:
        return {key: map_nested(fn, part) for key, part in item.items()}
    return fn(item)
