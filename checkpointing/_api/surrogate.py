"""Auxiliary losses that join the gradient where they arise, and are never carried to the end."""

import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function

from .._loop import scope
from .._loop.add_loss import AddLoss, AddLossUnderTransforms, adds, join_scope
from .._torch.compiler import outside_dynamo
from .._torch.functorch import has_graph
from .._torch.graph import backpropagate
from .._torch.objects import is_under_torch_func
from .._tree import flatten
from .options import require_callable

State = TypeVar("State")


@outside_dynamo
def surrogate_loss(
    loss_fn: Callable[[State], Tensor], state: State, *, weight: float | Tensor = 1.0
) -> State:
    """Returns `state`, with gradients as if `weight * loss_fn(state)` were added to the loss.

    That holds for the weights that `loss_fn` captures too. The term is added by each backward
    that passes through the returned state, so go on with the result. If the last step of a loop
    computes its state from that, a backward through the loop's `ys` adds the term too. Under a
    `GradScaler`, give `weight=scaler.scale(torch.ones((), device=device))`. Without grad, `loss_fn`
    is not called.
    """
    require_callable(loss_fn, "loss_fn")
    if not (
        weight.numel() == 1 if isinstance(weight, Tensor) else isinstance(weight, numbers.Real)
    ):
        raise TypeError(f"weight must be a number or a tensor of one element, not {weight!r}")
    if not torch.is_grad_enabled():
        return state
    loss = _scalar(loss_fn(state)) * (weight.reshape(()) if isinstance(weight, Tensor) else weight)
    if not has_graph(loss):
        return state
    nest = flatten(state, open_modules=False)
    tensors = list(nest.tensors)
    carriers = [i for i, t in enumerate(tensors) if has_graph(t)] or [
        i for i, t in enumerate(tensors) if t.is_floating_point() or t.is_complex()
    ]
    if not carriers:
        raise ValueError("state must hold a floating-point tensor, to carry the loss to backward")
    if (log := scope.current().log) is not None and not is_under_torch_func():
        log.losses.append(loss.detach())
    add = AddLossUnderTransforms if is_under_torch_func() else AddLoss
    for index, tensor in zip(carriers, add.apply(loss, *(tensors[i] for i in carriers))):
        tensors[index] = tensor
    return nest.with_tensors(tensors)


class SurrogateLoss(Function):
    """The lazy surrogate loss: `SurrogateLoss.apply(loss_fn, *tensors)` returns the tensors.

    Only backward calls `loss_fn(list of the tensors)`, once, and adds its gradient to theirs. So
    `loss_fn` may draw a batch from an iterator. It trains nothing that `loss_fn` captures.
    """

    @staticmethod
    @scope.untraceable("uses the lazy SurrogateLoss")
    def forward(
        ctx: Any, loss_fn: Callable[[list[Tensor]], Tensor], *tensors: Tensor
    ) -> tuple[Tensor, ...]:
        require_callable(loss_fn, "loss_fn")
        for index, tensor in enumerate(tensors):
            if not isinstance(tensor, Tensor):
                raise TypeError(f"tensors[{index}] must be a tensor, not {type(tensor).__name__}")
        join_scope(ctx, first_carrier=0)
        ctx.loss_fn = loss_fn
        # A counter is copied, so that the body can go on to update it in place.
        ctx.save_for_backward(*(t if t.requires_grad or t.dim() else t.clone() for t in tensors))
        outputs = tuple(tensor.detach() for tensor in tensors)
        ctx.mark_non_differentiable(*(o for o, t in zip(outputs, tensors) if not t.requires_grad))
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if not adds(ctx, grads):
            return None, *grads
        create_graph = torch.is_grad_enabled()
        places = [index for index, needed in enumerate(ctx.needs_input_grad[1:]) if needed]
        tensors = list(ctx.saved_tensors)
        with torch.enable_grad():
            for index in places:
                tensor = tensors[index]
                tensors[index] = tensor.view_as(tensor) if create_graph else _leaf(tensor)
            targets = [tensors[index] for index in places]
            loss = _scalar(ctx.loss_fn(tensors))
        roots = [loss] if loss.requires_grad else []
        terms = backpropagate(roots, [torch.ones_like(loss)], targets, create_graph=create_graph)
        totals = list(grads)
        for index, term in zip(places, terms):
            if term is not None:
                totals[index] = term if (grad := grads[index]) is None else grad + term
        return None, *totals


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _scalar(loss: Any) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn must return a tensor, not {type(loss).__name__}")
    if loss.numel() != 1:
        raise ValueError(
            f"loss_fn must return one number, not a tensor of shape {tuple(loss.shape)}"
        )
    return loss.reshape(()) if loss.dim() else loss
