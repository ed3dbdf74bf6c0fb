"""The autograd node that adds the gradient of a surrogate loss."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from . import scope

count = 0  # This changes with each surrogate loss, so a loop sees cheaply that a step has none.


class AddLoss(Function):
    """Passes `tensors` through, and in backward sends a cotangent of one into `loss`."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        join_scope(ctx, first_carrier=1)
        ctx.cotangent = torch.ones_like(loss)
        return tuple(tensor.detach() for tensor in tensors)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return ctx.cotangent.clone() if adds(ctx, grads) else None, *grads


class AddLossUnderTransforms(Function):
    """`AddLoss` in the form that `torch.func` needs, which is slower to call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(loss: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(tensor.clone() for tensor in tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        join_scope(ctx, first_carrier=1)
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return torch.ones_like(*ctx.saved_tensors) if adds(ctx, grads) else None, *grads

    @staticmethod
    def jvp(ctx: Any, _: Tensor | None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if tangent is None else tangent.clone() for tangent in tangents)


def join_scope(ctx: Any, *, first_carrier: int) -> None:
    """Tells the running loop of a surrogate loss. The state starts at that edge of its node."""
    global count
    count += 1
    ctx.set_materialize_grads(False)
    ctx.term, ctx.first_carrier = scope.next_term(), first_carrier
    if (log := scope.current().log) is not None:
        log.has_surrogate = True


def adds(ctx: Any, grads: Sequence[Tensor | None]) -> bool:
    """Whether a backward that is given `grads` adds the loss."""
    return any(grad is not None for grad in grads) and (ctx.term is None or ctx.term.is_due())
