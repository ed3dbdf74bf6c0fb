"""Lets steps run, forward and backward, without the caller seeing that they did."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import warn
from .._loop import scope
from .._restore.state import ReplayState
from .._storage import duplicate
from .._torch.objects import tensor_hooks, version
from .._tree import Nest
from .._tree.objects import nearest


@contextlib.contextmanager
def sandbox(body: Callable[..., Any], state: Nest, preserve: Iterable[Any]) -> Iterator[None]:
    """Restores random generators, buffers and `.grad`, and silences the hooks of tensors."""
    roots = [body, *state.structure.values()]
    replay_state = ReplayState(roots, preserve)
    replay_state.adopt(roots[1:])
    items = (found.item for found in nearest(roots))
    tensors = {id(t): t for t in items if isinstance(t, Tensor) and not nn.parameter.is_lazy(t)}
    tensors.update(replay_state.registry.tensors)
    versions = [(tensor, version(tensor)) for tensor in tensors.values()]
    with contextlib.ExitStack() as stack:
        for tensor, _ in versions:
            if tensor.requires_grad:
                stack.enter_context(_shielded(tensor))
        stack.callback(replay_state.roll_back)
        stack.enter_context(replay_state.learning())
        stack.enter_context(scope.entered(dataclasses.replace(scope.current(), recomputing=True)))
        stack.enter_context(torch.enable_grad())
        yield
    for tensor, before in versions:
        if version(tensor) != before:
            warn(
                f"the step updated in place a captured tensor of shape {tuple(tensor.shape)}, "
                "which was not restored. Carry it in the state, or pass it in preserve=[...]."
            )


@contextlib.contextmanager
def _shielded(tensor: Tensor) -> Iterator[None]:
    """Sets the tensor's hooks and `.grad` aside, since the body may take a gradient itself."""
    hooks, has_grad = tensor_hooks(tensor), tensor.is_leaf or tensor.retains_grad
    kept, grad = dict(hooks), tensor.grad if has_grad else None
    hooks.clear()
    if has_grad:
        tensor.grad = None
    try:
        yield
    finally:
        hooks.update(kept)
        if has_grad:
            tensor.grad = grad


def copy_of(state: Nest) -> Any:
    """The state in containers and tensors of its own, which a step may update in place."""
    copies = [duplicate(t.detach()).requires_grad_(t.requires_grad) for t in state.tensors]
    return state.structure.build(
        [copy if t.is_leaf else copy.clone() for t, copy in zip(state.tensors, copies)]
    )
