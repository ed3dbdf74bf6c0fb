"""Undoes what a replay does to the caller's own graph: hooks, and updated tensors' histories."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch.objects import set_version, version
from .._torch.patches import watching_new_hooks


@contextlib.contextmanager
def removing_new_hooks() -> Iterator[None]:
    """The forward pass has registered these already, perhaps on an argument or a weight."""
    handles: list[Any] = []
    try:
        with watching_new_hooks(handles.append):
            yield
    finally:
        for handle in handles:
            handle.remove()


@contextlib.contextmanager
def keeping_histories(targets: Iterable[tuple[weakref.ref[Tensor], bool]]) -> Iterator[None]:
    """An update in place gives a tensor a node of the replay, which must not outlive the replay."""
    histories = []
    try:
        for reference, required_grad in targets:
            if (tensor := reference()) is None or (tensor.is_leaf and tensor.requires_grad):
                continue
            histories.append((tensor, tensor.grad_fn, _History.apply(tensor)))
            if tensor.requires_grad and not required_grad:
                tensor.detach_()
        yield
    finally:
        for tensor, node, history in histories:
            if tensor.grad_fn is node:
                continue
            if node is None:
                tensor.detach_()
            else:
                count = version(tensor)
                _Rebase.apply(tensor.detach_(), history)
                set_version(tensor, count)  # Its values have not changed.


class _History(Function):
    """Makes a tensor that has the shape and the present history of `tensor`, but not its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape).data

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        return grads[0]


class _Rebase(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, history: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]
