"""Steps in between a body and PyTorch, on one thread and only while a loop needs to."""

import contextlib
import functools
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._functorch import eager_transforms, vmap
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class _ModuleWatchers(threading.local):
    callbacks: tuple[Callable[[nn.Module], None], ...] = ()


_watchers = _ModuleWatchers()
_watches: list[None] = []
_watching = threading.Lock()
# Dynamo guards on the keys of the global hooks, so a new key for each loop would compile again.
_HOOK_KEY = -1
# It warns that a global hook fires twice for a compiled module, which does not harm this one.
_QUIET = ("ignore", re.compile(r"Using `torch.compile\(module\)` when there"), UserWarning, None, 0)


def _before_module_call(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for callback in _watchers.callbacks:
            callback(module)


@contextlib.contextmanager
def watching_module_calls(callback: Callable[[nn.Module], None]) -> Iterator[None]:
    """Shows `callback` each module that this thread calls outside compiled code, before it runs."""
    hooks, outer = nn.modules.module._global_forward_pre_hooks, _watchers.callbacks
    # Not `catch_warnings`, which is unsafe across threads and makes shown warnings show again.
    filters: Any = warnings.filters
    with _watching:
        _watches.append(None)
        hooks[_HOOK_KEY] = _before_module_call
        filters.insert(0, _QUIET)
    try:
        _watchers.callbacks = (*outer, callback)
        yield
    finally:
        _watchers.callbacks = outer
        with _watching:
            _watches.pop()
            if not _watches:
                hooks.pop(_HOOK_KEY, None)
            if _QUIET in filters:
                filters.remove(_QUIET)


class _FunctionArguments(threading.local):
    rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]] | None = None


_NATIVE_APPLY = vars(torch._C._FunctionBase)["apply"]
# Until torch 2.14, `Function.apply` is written in Python and calls that of its base class.
_APPLY_OWNER: Any = next(
    kind
    for kind in torch.autograd.Function.__mro__
    if vars(kind).get("apply", _NATIVE_APPLY) is _NATIVE_APPLY
)
_arguments = _FunctionArguments()
_interceptors: list[None] = []
_intercepting = threading.Lock()


def _rewriting(wrap: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def rewrite_and_wrap(*args: Any) -> Tensor:
        if not torch.compiler.is_compiling() and _arguments.rewrite is not None:
            args = _arguments.rewrite(args)
        return wrap(*args)

    return rewrite_and_wrap


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _arguments.rewrite is not None:
        args = _arguments.rewrite(args)
    return _NATIVE_APPLY.__get__(None, cls)(*args, **kwargs)


# The ways into autograd that bypass function modes: an owner, a name, what is there, and ours.
_BYPASSES = [
    (_APPLY_OWNER, "apply", _NATIVE_APPLY, classmethod(_apply)),
    *(
        (module, name, getattr(module, name), _rewriting(getattr(module, name)))
        for module, name in ((vmap, "_add_batch_dim"), (eager_transforms, "_wrap_for_grad"))
    ),
]


@contextlib.contextmanager
def rewriting_function_arguments(
    rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]],
) -> Iterator[None]:
    """Passes the arguments of this thread's Functions and `torch.func` transforms to `rewrite`.

    From torch 2.14 it misses an `apply` that was looked up earlier, as in `op = Op.apply`. This
    can go once they consult function modes.
    """
    outer, _arguments.rewrite = _arguments.rewrite, rewrite
    with _intercepting:
        _interceptors.append(None)
        for owner, name, _, ours in _BYPASSES:
            setattr(owner, name, ours)
    try:
        yield
    finally:
        _arguments.rewrite = outer
        with _intercepting:
            _interceptors.pop()
            if not _interceptors:
                for owner, name, original, _ in _BYPASSES:
                    setattr(owner, name, original)


GradientWatcher = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Any], bool], None]


class _GradientWatchers(threading.local):
    callbacks: tuple[GradientWatcher, ...] = ()


_gradient_watchers = _GradientWatchers()
_engine_runners: list[Callable[..., Any]] = []  # the first is the one that was replaced


def _run_watched_backward(*args: Any, **kwargs: Any) -> Any:
    if len(args) >= 5:
        roots, cotangents, _, create_graph, targets = args[:5]
        for callback in _gradient_watchers.callbacks:
            callback(roots, cotangents, targets, create_graph)
    return torch.autograd.graph._engine_run_backward(*args, **kwargs)


@contextlib.contextmanager
def watching_gradients(callback: GradientWatcher) -> Iterator[None]:
    """Shows `callback` the roots, cotangents, targets and `create_graph` of this thread's calls to
    `autograd.grad` and `backward`, before they run. A function mode would slow every operation.
    """
    autograd: Any = torch.autograd
    outer = _gradient_watchers.callbacks
    with _intercepting:
        _engine_runners.append(autograd._engine_run_backward)
        autograd._engine_run_backward = _run_watched_backward
    try:
        _gradient_watchers.callbacks = (*outer, callback)
        yield
    finally:
        _gradient_watchers.callbacks = outer
        with _intercepting:
            autograd._engine_run_backward = _engine_runners.pop()


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return _disable_current_modes()


def operator_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, tuple[Any, bool]]:
    """Each argument that `op` is given, by name, and whether `op` declares that it writes to it."""
    declared = _declared(op)
    return {
        name: (value, declared[name]) for name, value in (*zip(declared, args), *kwargs.items())
    }


@functools.cache
def _declared(op: Any) -> dict[str, bool]:
    return {argument.name: argument.is_write for argument in op._schema.arguments}
