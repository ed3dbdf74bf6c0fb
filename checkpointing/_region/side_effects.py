"""Undoes what a replay does to the caller's own graph: hooks, histories and gradients."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.autograd import Function

from .._torch.graph import Node
from .._torch.handles import Handle
from .._torch.objects import set_version, version
from .._torch.step_patches import new_hooks
from .accesses import Accesses


@contextlib.contextmanager
def sparing_the_callers_graph(accesses: Accesses) -> Iterator[None]:
    """The forward pass has registered the hooks already, perhaps on an argument or a weight.

    An update in place would leave a tensor with a node of the replay, and a backward inside the
    function would add to `.grad` a second time.
    """
    handles: list[Any] = []
    histories: list[tuple[Tensor, Node, Tensor]] = []
    receivers = accesses.receiving_gradients()
    grads = [receiver.grad for receiver in receivers]

    def listener(handle: Any) -> None:
        handles.append(handle)

    try:
        new_hooks.listen(listener)
        for receiver in receivers:
            receiver.grad = None
        for reference, required_grad in accesses.targets.values():
            if (tensor := reference()) is None or (tensor.is_leaf and tensor.requires_grad):
                continue
            histories.append((tensor, tensor.grad_fn, Handle.apply(tensor)))
            if tensor.requires_grad and not required_grad:
                tensor.detach_()
        yield
    finally:
        new_hooks.stop_listening(listener)
        for handle in handles:
            handle.remove()
        for receiver, grad in zip(receivers, grads):
            receiver.grad = grad
        for tensor, node, history in histories:
            if tensor.grad_fn is not node:
                count = version(tensor.detach_())
                if node is not None:
                    set_version(_Rebase.apply(tensor, history), count)  # It has the same values.


class _Rebase(Function):
    """Gives `tensor` the history that a `Handle` has kept."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, history: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[None, Tensor]:
        return None, grads[0]
