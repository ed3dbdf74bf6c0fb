"""Keeps a tensor's autograd history, so that it can be given back after an update in place."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function


class Handle(Function):
    """Makes a tensor that has the shape and the present history of `tensor`, but not its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        if tensor.is_nested:  # Only a tensor like itself can have its ragged shape.
            return tensor.detach()
        scalar = torch.empty((), dtype=tensor.dtype, device=tensor.device)
        return scalar.expand(tensor.shape).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        return grads[0]
