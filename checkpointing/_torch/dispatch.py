"""Dispatch modes, which see each operator below autograd."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return _disable_current_modes()


def hidden_from_dynamo(function: F) -> F:
    """Keeps `torch.compile` from tracing `function`, or what it calls, at no cost for a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def methods_hidden_from_dynamo(cls: type[T]) -> type[T]:
    for name in vars(cls):
        if isinstance(method := getattr(cls, name), types.FunctionType):
            hidden_from_dynamo(method)
    return cls


def as_without_a_mode(op: Any) -> contextlib.AbstractContextManager[None]:
    """Gives back to the kernel of `op` the dispatch keys that a mode takes from it.

    Without them, the operators that it calls would ignore lazy conjugation, negation and zeros, and
    an operator that leaves it to them to raise the versions would raise none.
    """
    native: Any = torch._C
    keys = native.DispatchKey
    excluded = native._dispatch_tls_local_exclude_set()
    for key in (keys.Conjugate, keys.Negative, keys.ZeroTensor):
        excluded = excluded.remove(key)
    if _leaves_versions_to_others(op):
        excluded = excluded.remove(keys.ADInplaceOrView)
    return native._ForceDispatchKeyGuard(native._dispatch_tls_local_include_set(), excluded)


def call_as_without_a_mode(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    with as_without_a_mode(op):
        return op(*args, **kwargs)


class IdleMode(DispatchMode):
    """Changes no operator. PyTorch composes some, such as the derivative of `max`, of other
    operators while any mode is active.
    """

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return call_as_without_a_mode(op, args, kwargs or {})


@functools.cache
def _leaves_versions_to_others(op: Any) -> bool:
    schema = getattr(op, "_schema", None)
    if schema is None or not schema.is_mutable:
        return False
    return not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "ADInplaceOrView")


def call_kernel(
    op: Any, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Calls the kernel for those tensors past the dispatch modes, which then see its own calls."""
    native: Any = torch._C
    keys = functools.reduce(operator.or_, map(native._dispatch_keys, tensors))
    below = native._dispatch_keyset_full_after(native.DispatchKey.Python)
    return op.redispatch(keys & below, *args, **kwargs)
