"""The autograd node that adds a surrogate loss, which steps have to know when they meet it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import scope


class AddLoss(Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        join_scope(ctx)
        ctx.seed = torch.ones_like(loss)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.seed.clone() if adds(ctx, grads) else None, *grads


def join_scope(ctx: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.gates = scope.current().gates
    if (witness := scope.current().witness) is not None:
        witness.used = True


def adds(ctx: Any, grads: Sequence[Tensor | None]) -> bool:
    """Whether a backward that is given `grads` adds the loss."""
    return any(grad is not None for grad in grads) and not any(gate.shut for gate in ctx.gates)
