"""Fills the `.grad` of the tensors on which the body has called `retain_grad`.

Their graph is dropped, so the gradients reach the tensors of a replay. The two are matched by the
order of the calls.
"""

import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._errors import CheckpointError
from ..._torch.graph import Edge, Ownership, edge_of
from ..segment import Segment


class Retained:
    """The calls of `retain_grad` in the forward pass. `ownership` has the nodes of the steps."""

    def __init__(self, ownership: Ownership) -> None:
        self.count = 0
        # The tensors that are still alive, keyed by the number of their first call.
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        self.in_state: set[int] = set()  # The indices of the state tensors that retain theirs.
        self._ownership = ownership
        self._entries: set[Edge] = set()

    def note(self, tensor: Tensor) -> None:
        if not tensor.retains_grad and self._ownership.owns(tensor.grad_fn):
            self.tensors[self.count] = tensor
        self.count += 1

    def refuse_if_any(self) -> None:
        """The replays for a derivative of higher order fill no `.grad`."""
        if self.tensors:
            raise CheckpointError(
                "the body has called retain_grad on a tensor that it keeps, and a backward with "
                "create_graph=True cannot fill its .grad. Leave that call out, or run the plain "
                "loop with block_size=0."
            )

    def enter(self, segment: Segment) -> None:
        if self.count:
            self._entries = {e[:2] for i, e in segment.entries.items() if i in self.in_state}

    def exit(self, segment: Segment) -> None:
        if self.count:
            entries, self._entries = self._entries, set()
            self.in_state = {
                index
                for index, tensor in enumerate(segment.state.tensors)
                if tensor.retains_grad or (tensor.requires_grad and edge_of(tensor) in entries)
            }


class RetainedInReplays:
    """The calls in the recordings of one backward pass, which come from the last to the first."""

    def __init__(self, retained: Retained) -> None:
        self.is_needed = bool(retained.tensors)
        self._tensors, self._remaining = retained.tensors, retained.count
        self._calls: list[Tensor] = []

    def note(self, tensor: Tensor) -> None:
        self._calls.append(tensor)

    def connect(self, segment: Segment) -> None:
        calls, self._calls = self._calls, []
        self._remaining -= len(calls)
        for number, tensor in enumerate(calls, self._remaining):
            original = self._tensors.get(number)
            if original is not None and segment.ownership.owns(tensor.grad_fn):
                tensor.register_hook(functools.partial(add_to_grad, original, ()))


def with_a_node_of_its_own(result: Tensor) -> Tensor:
    """Autograd fails to update in place a retaining tensor that is not its node's first output."""
    return _Identity.apply(result)


def add_to_grad(tensor: Tensor, counted: Iterable[Tensor], grad: Tensor | None) -> None:
    """Adds `grad` to `tensor.grad`, apart from the shares of it that are `counted` already."""
    if grad is not None:
        with torch.no_grad():
            total = grad.clone() if tensor.grad is None else tensor.grad + grad
            tensor.grad = functools.reduce(torch.sub, counted, total)


class _Identity(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        return grads[0]
