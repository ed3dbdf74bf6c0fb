"""The patches of eager PyTorch, which has no per-thread hook for these calls.

A patch is installed only while it is needed, and it passes other threads' calls on unchanged.
"""

import contextlib
import functools
import math
import operator
import re
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .patching import Patch, Undo, override, replace

# Dynamo guards on the keys of the global hooks, so a new key for each loop would recompile.
OWN_HOOK_KEY = -1
# PyTorch warns that a global hook fires twice for a compiled module, which does no harm here.
_QUIET = ("ignore", re.compile(r"Using `torch.compile\(module\)` when there"), UserWarning, None, 0)


def _before_module_call(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for callback in module_calls.thread.callbacks:
            callback(module)


def _install_module_hook(undo: Undo) -> None:
    hooks = nn.modules.module._global_forward_pre_hooks
    hooks[OWN_HOOK_KEY] = _before_module_call
    undo.callback(hooks.pop, OWN_HOOK_KEY, None)
    # `catch_warnings` is unsafe across threads, and makes warnings that were shown show again.
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    undo.callback(_remove_filter, filters)


def _remove_filter(filters: Any) -> None:
    if _QUIET in filters:
        filters.remove(_QUIET)


module_calls = Patch(_install_module_hook)


def watching_module_calls(
    callback: Callable[[nn.Module], None],
) -> contextlib.AbstractContextManager[None]:
    """Shows `callback` each module that this thread calls outside compiled code, before it runs."""
    return module_calls.listening(callback)


def _rewritten(args: tuple[Any, ...]) -> tuple[Any, ...]:
    if torch.compiler.is_compiling() or not (callbacks := _function_arguments.thread.callbacks):
        return args
    return callbacks[-1](args)


@functools.cache
def _watched_apply() -> tuple[type, str, Any, Any]:
    """The class to patch, the attribute's name, its native value and the replacement."""
    from .dispatch import hidden_from_dynamo

    native = vars(torch._C._FunctionBase)["apply"]
    # Until torch 2.14, `Function.apply` is written in Python and calls that of its base class.
    bases = torch.autograd.Function.__mro__
    owner = next(base for base in bases if vars(base).get("apply", native) is native)

    @hidden_from_dynamo
    def apply(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(native.__get__(None, cls), *_rewritten(args), **kwargs)
        callbacks = function_calls.thread.callbacks
        return callbacks[-1](run, cls, args) if callbacks else run()

    return owner, "apply", native, classmethod(apply)


# A listener is given what makes the call of a custom Function, its class and its arguments.
function_calls = Patch(lambda undo: replace(undo, *_watched_apply()))


def _install_dispatching(undo: Undo) -> None:
    """From torch 2.14, a `custom_op` skips the C++ dispatcher, and so the native observers."""
    if hasattr(overload := torch._ops.OpOverload, "_enable_pyobj_dispatch"):
        get = operator.attrgetter("_cpp_dispatch_handle")
        override(undo, overload, "_op", property(get, lambda op, to: vars(op).update(_op=to)))


# Its listeners are never called. They only keep it installed.
dispatched_operators = Patch(_install_dispatching)


def _install_argument_rewriting(undo: Undo) -> None:
    from torch._functorch import eager_transforms, vmap

    def rewriting(wrap: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: wrap(*_rewritten(args))

    undo.callback(function_calls.release, _function_arguments)
    function_calls.acquire(_function_arguments)
    for module, name in ((vmap, "_add_batch_dim"), (eager_transforms, "_wrap_for_grad")):
        replace(undo, module, name, getattr(module, name), rewriting(getattr(module, name)))


_function_arguments = Patch(_install_argument_rewriting)


def rewriting_function_arguments(
    rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]],
) -> contextlib.AbstractContextManager[None]:
    """Passes the arguments of this thread's Functions and `torch.func` transforms to `rewrite`.

    From torch 2.14 it misses an `apply` that was looked up earlier, as in `op = Op.apply`. This
    patch can go once those calls consult function modes.
    """
    return _function_arguments.listening(rewrite)


GradientWatcher = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Any], bool], None]


_of_every_thread: set[GradientWatcher] = set()


def _run_watched_backward(*args: Any, **kwargs: Any) -> Any:
    if len(args) >= 5:
        roots, cotangents, _, create_graph, targets = args[:5]
        for callback in (*_of_every_thread, *gradient_calls.thread.callbacks):
            callback(roots, cotangents, targets, create_graph)
    return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _install_gradient_watch(undo: Undo) -> None:
    name = "_engine_run_backward"
    replace(undo, torch.autograd, name, getattr(torch.autograd, name), _run_watched_backward)


gradient_calls = Patch(_install_gradient_watch)


def watching_gradients(callback: GradientWatcher) -> contextlib.AbstractContextManager[None]:
    """Shows `callback` this thread's calls of `autograd.grad` and `backward`, before they run.

    It is given their roots, cotangents, targets and `create_graph`. A function mode would see the
    same calls, but it would slow every operation.
    """
    return gradient_calls.listening(callback)


class _Watch:
    pass


def watching_every_gradient(callback: GradientWatcher) -> object:
    """Like `watching_gradients`, for all threads, and at least as long as the result lives."""
    watch, user = _Watch(), object()
    weakref.finalize(watch, gradient_calls.release, user).atexit = False
    _of_every_thread.add(callback)
    gradient_calls.acquire(user)
    return watch


_MATH = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "fabs", "floor", "ceil"),
    *("sin", "cos", "tan", "tanh", "atan", "atan2", "erf"),
)


def _call_math(function: Callable[..., Any], *args: Any) -> Any:
    callbacks = _math.thread.callbacks
    return callbacks[-1](function, args) if callbacks else function(*args)


def _install_math(undo: Undo) -> None:
    for name in _MATH:
        function = getattr(math, name)
        replace(undo, math, name, function, functools.partial(_call_math, function))


_math = Patch(_install_math)


def redirecting_math(
    callback: Callable[[Callable[..., Any], Sequence[Any]], Any],
) -> contextlib.AbstractContextManager[None]:
    """Hands this thread's calls of `math.sqrt` and the like to `callback`, with their arguments.

    They would otherwise turn a traced counter into a plain float.
    """
    return _math.listening(callback)
