"""The hooks of tensors, `retain_grad`, and the call of a custom Function's backward."""

import contextlib
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .graph import Node, after_backward
from .patching import Patch, Undo, override
from .step_patches import new_hooks, of_every_thread

_BACKWARD_CALLS = ("apply", "apply_boxed")  # The engine looks these up on the node itself.


def hooks_so_far() -> int:
    """A number that rises whenever any thread registers a hook."""
    return RemovableHandle.next_id


def has_hook_table(tensor: Tensor, table: dict[int, Any]) -> bool:
    """An in-place update takes the table away, from a view only when its node is next read."""
    with torch._C.DisableTorchFunction():
        return tensor.grad_fn is not None and tensor._backward_hooks is table


def set_hook_table(tensor: Tensor, table: dict[int, Any]) -> None:
    """`register_hook` will write to `table`, and leave it to `connect_hook_table` to connect it."""
    with torch._C.DisableTorchFunction():
        if tensor.grad_fn is not None:
            tensor._backward_hooks = table


def connect_hook_table(tensor: Tensor) -> None:
    """Makes the node of `tensor` call the hooks in its table."""
    with torch._C.DisableTorchFunction():
        node: Node = tensor.grad_fn
        node._register_hook_dict(tensor)


def skip_backward_unless(node: Node, allows: Callable[[Any], bool]) -> None:
    """Until the running backward ends, a custom Function's node may return None without running."""

    def call(name: str, *grads: Any) -> Any:
        if not allows(grads):
            return (None,) * len(node.needs_input_grad)
        return getattr(type(node), name)(node, *grads)

    for name in _BACKWARD_CALLS:
        node.__dict__[name] = functools.partial(call, name)
        after_backward(functools.partial(node.__dict__.pop, name, None))


def _install_retain_grad(undo: Undo) -> None:
    native = torch._C.TensorBase.retain_grad

    @functools.wraps(native)
    def retain_grad(tensor: Tensor) -> None:
        if torch.compiler.is_dynamo_compiling():
            torch._dynamo.graph_break()  # Dynamo knows that only of the native method.
        for callback in _retain_grad_calls.thread.callbacks:
            callback(tensor)
        for watcher in tuple(of_every_thread):
            watcher(tensor, functools.partial(_is_alive, weakref.ref(tensor)))
        with _retain_grad_calls.silenced():  # A function mode calls this method a second time.
            return native(tensor)

    override(undo, Tensor, "retain_grad", retain_grad)


_retain_grad_calls = Patch(_install_retain_grad)


def watching_retain_grad(
    callback: Callable[[Tensor], None],
) -> contextlib.AbstractContextManager[None]:
    """Shows `callback` each tensor on which this thread is about to call `retain_grad`."""
    return _retain_grad_calls.listening(callback)


class _Watch:
    pass


def watching_every_hook(callback: Callable[[Tensor, Callable[[], bool]], None]) -> object:
    """Shows `callback` each tensor that any thread hooks, or makes retain its gradient.

    It is also given a function that tells whether that still holds. This goes on at least as long
    as the result lives.
    """
    watch, user = _Watch(), object()
    of_every_thread.add(callback)
    for patch in (new_hooks, _retain_grad_calls):
        weakref.finalize(watch, patch.release, user).atexit = False
        patch.acquire(user)
    return watch


def _is_alive(reference: weakref.ref[Tensor]) -> bool:
    return reference() is not None


def unwatched_retain_grad() -> contextlib.AbstractContextManager[None]:
    return _retain_grad_calls.silenced()
