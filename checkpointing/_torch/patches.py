"""The patches of eager PyTorch, which has no per-thread hook for these calls.

A patch is installed only while it is needed, and it passes other threads' calls on unchanged.
"""

import contextlib
import functools
import math
import re
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn


class _Listeners(threading.local):
    callbacks: tuple[Callable[..., Any], ...] = ()


class _Patch:
    """A change to PyTorch that stays installed while any thread listens to it.

    `install` makes the change, and puts what undoes it on the stack that it is given.
    """

    def __init__(self, install: Callable[[contextlib.ExitStack], None]) -> None:
        self.thread = _Listeners()
        self._install, self._undo = install, contextlib.ExitStack()
        # The lock is reentrant, because the cycle collector can release a user while it is held.
        self._lock = threading.RLock()
        self._users: set[object] = set()

    def acquire(self, user: object) -> None:
        with self._lock:
            is_first = not self._users
            self._users.add(user)
            if is_first:
                self._install(self._undo)

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._undo.close()

    def listen(self, callback: Callable[..., Any]) -> None:
        self.acquire(callback)
        self.thread.callbacks = (*self.thread.callbacks, callback)

    def stop_listening(self, callback: Callable[..., Any]) -> None:
        """It does no harm to call this again, or after `listen` was interrupted."""
        self.thread.callbacks = tuple(c for c in self.thread.callbacks if c is not callback)
        self.release(callback)

    @contextlib.contextmanager
    def listening(self, callback: Callable[..., Any]) -> Iterator[None]:
        outer, user = self.thread.callbacks, object()
        try:
            self.acquire(user)
            self.thread.callbacks = (*outer, callback)
            yield
        finally:
            self.thread.callbacks = outer
            self.release(user)


def _replace(undo: contextlib.ExitStack, owner: Any, name: str, old: Any, new: Any) -> None:
    undo.callback(setattr, owner, name, old)
    setattr(owner, name, new)


def _override(undo: contextlib.ExitStack, owner: type, name: str, new: Any) -> None:
    """Hides an attribute that `owner` inherits."""

    def remove() -> None:
        if vars(owner).get(name) is new:
            delattr(owner, name)

    undo.callback(remove)
    setattr(owner, name, new)


# Dynamo guards on the keys of the global hooks, so a new key for each loop would recompile.
OWN_HOOK_KEY = -1
# PyTorch warns that a global hook fires twice for a compiled module, which does no harm here.
_QUIET = ("ignore", re.compile(r"Using `torch.compile\(module\)` when there"), UserWarning, None, 0)


def _before_module_call(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for callback in _module_calls.thread.callbacks:
            callback(module)


def _install_module_hook(undo: contextlib.ExitStack) -> None:
    hooks = nn.modules.module._global_forward_pre_hooks
    hooks[OWN_HOOK_KEY] = _before_module_call
    undo.callback(hooks.pop, OWN_HOOK_KEY, None)
    # `catch_warnings` is unsafe across threads, and makes warnings that were shown show again.
    filters: Any = warnings.filters
    filters.insert(0, _QUIET)
    undo.callback(lambda: _QUIET in filters and filters.remove(_QUIET))


_module_calls = _Patch(_install_module_hook)


def watching_module_calls(
    callback: Callable[[nn.Module], None],
) -> contextlib.AbstractContextManager[None]:
    """Shows `callback` each module that this thread calls outside compiled code, before it runs."""
    return _module_calls.listening(callback)


def _rewritten(args: tuple[Any, ...]) -> tuple[Any, ...]:
    if torch.compiler.is_compiling() or not (callbacks := _function_arguments.thread.callbacks):
        return args
    return callbacks[-1](args)


@functools.cache
def _calls_that_bypass_modes() -> list[tuple[Any, str, Any, Any]]:
    """For each: the owner, the attribute's name, PyTorch's function, and ours."""
    from torch._functorch import eager_transforms, vmap

    native = vars(torch._C._FunctionBase)["apply"]
    # Until torch 2.14, `Function.apply` is written in Python and calls that of its base class.
    bases = torch.autograd.Function.__mro__
    owner = next(base for base in bases if vars(base).get("apply", native) is native)

    def apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return native.__get__(None, cls)(*_rewritten(args), **kwargs)

    def wrapping(module: Any, name: str) -> tuple[Any, str, Any, Any]:
        wrap = getattr(module, name)
        return module, name, wrap, lambda *args: wrap(*_rewritten(args))

    return [
        (owner, "apply", native, classmethod(apply)),
        wrapping(vmap, "_add_batch_dim"),
        wrapping(eager_transforms, "_wrap_for_grad"),
    ]


def _install_argument_rewriting(undo: contextlib.ExitStack) -> None:
    for replacement in _calls_that_bypass_modes():
        _replace(undo, *replacement)


_function_arguments = _Patch(_install_argument_rewriting)


def rewriting_function_arguments(
    rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]],
) -> contextlib.AbstractContextManager[None]:
    """Passes the arguments of this thread's Functions and `torch.func` transforms to `rewrite`.

    From torch 2.14 it misses an `apply` that was looked up earlier, as in `op = Op.apply`. This
    patch can go once those calls consult function modes.
    """
    return _function_arguments.listening(rewrite)


GradientWatcher = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Any], bool], None]


def _run_watched_backward(*args: Any, **kwargs: Any) -> Any:
    if len(args) >= 5:
        roots, cotangents, _, create_graph, targets = args[:5]
        for callback in _gradients.thread.callbacks:
            callback(roots, cotangents, targets, create_graph)
    return torch.autograd.graph._engine_run_backward(*args, **kwargs)


def _install_gradient_watch(undo: contextlib.ExitStack) -> None:
    name = "_engine_run_backward"
    _replace(undo, torch.autograd, name, getattr(torch.autograd, name), _run_watched_backward)


_gradients = _Patch(_install_gradient_watch)


def watching_gradients(callback: GradientWatcher) -> contextlib.AbstractContextManager[None]:
    """Shows `callback` this thread's calls of `autograd.grad` and `backward`, before they run.

    It is given their roots, cotangents, targets and `create_graph`. A function mode would see the
    same calls, but it would slow every operation.
    """
    return _gradients.listening(callback)


_MATH = (
    *("sqrt", "exp", "expm1", "log", "log1p", "log2", "log10", "pow", "fabs", "floor", "ceil"),
    *("sin", "cos", "tan", "tanh", "atan", "atan2", "erf"),
)


def _call_math(function: Callable[..., Any], *args: Any) -> Any:
    callbacks = _math.thread.callbacks
    return callbacks[-1](function, args) if callbacks else function(*args)


def _install_math(undo: contextlib.ExitStack) -> None:
    for name in _MATH:
        function = getattr(math, name)
        _replace(undo, math, name, function, functools.partial(_call_math, function))


_math = _Patch(_install_math)


def redirecting_math(
    callback: Callable[[Callable[..., Any], Sequence[Any]], Any],
) -> contextlib.AbstractContextManager[None]:
    """Hands this thread's calls of `math.sqrt` and the like to `callback`, with their arguments.

    They would otherwise turn a traced counter into a plain float.
    """
    return _math.listening(callback)


def _install_hook_allowance(undo: contextlib.ExitStack) -> None:
    owner, name = torch._C._autograd, "_saved_tensors_hooks_disable"
    disable = getattr(owner, name)

    def unless_allowed(message: str, *more: Any) -> None:
        # The compiler gives a second argument, and needs the hooks to be disabled.
        if more or not any(allows() for allows in hook_allowance.thread.callbacks):
            disable(message, *more)

    _replace(undo, owner, name, disable, unless_allowed)


# While a listener returns True, its thread's `torch.func.grad` runs under saved-tensor hooks, which
# it would refuse. They must leave its wrapped tensors alone. This can go once PyTorch allows that.
hook_allowance = _Patch(_install_hook_allowance)


def _install_numpy_watch(undo: contextlib.ExitStack) -> None:
    original = Tensor.numpy

    @functools.wraps(original)
    def numpy(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            for callback in numpy_watch.thread.callbacks:
                callback(tensor)
        return original(tensor, *args, **kwargs)

    if "numpy" in vars(Tensor):
        _replace(undo, Tensor, "numpy", original, numpy)
    else:
        _override(undo, Tensor, "numpy", numpy)


# A listener is shown each tensor that its thread is about to share with NumPy.
numpy_watch = _Patch(_install_numpy_watch)

_recorders: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def _original_of(saved: Any) -> Callable[[Tensor], Tensor]:
    """What turns the tensor that autograd unpacks from `saved` into the one that was saved."""
    recorder = _recorders.get(id(getattr(getattr(saved, "unpack_hook", None), "__self__", None)))
    if recorder is None:
        return lambda tensor: tensor
    packed = saved.data
    identity = recorder.identity(packed)

    def original(tensor: Tensor) -> Tensor:
        if isinstance(
            identity, tuple
        ):  # It has died, so this tensor takes its place for all nodes.
            tensor.__class__, tensor.__dict__ = identity
            return recorder.revive(packed, tensor)
        return tensor if identity is None else identity

    return original


def _install_originals(undo: contextlib.ExitStack) -> None:
    native = vars(torch._C._FunctionBase)["saved_tensors"]

    def saved_tensors(ctx: Any) -> tuple[Tensor, ...]:
        # These come first, since a Function may ask for its tensors to be cleared on access.
        originals = list(map(_original_of, ctx._raw_saved_tensors))
        tensors = native.__get__(ctx)
        if len(originals) != len(tensors):  # They are the tensors that were saved for `jvp`.
            return tensors
        return tuple(original(tensor) for original, tensor in zip(originals, tensors))

    owner = torch.autograd.function.BackwardCFunction
    _override(undo, owner, "saved_tensors", property(saved_tensors))


_originals = _Patch(_install_originals)


def returning_saved_originals(recorder: Any) -> None:
    """While `recorder` lives, `ctx.saved_tensors` gives the very tensors that it has packed.

    Under saved-tensor hooks, autograd makes a new tensor of whatever the unpack hook returns. This
    patch can go once it stops doing so.
    """
    user, _recorders[id(recorder)] = object(), recorder
    weakref.finalize(recorder, _originals.release, user)
    _originals.acquire(user)
