"""The patches that show a loop the hooks that its steps register, and their compiled calls.

They can go once Python can read the hooks of a node, and the constants of a compiled one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from operator import contains
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .patching import Patch, replace

_DYNAMO = "torch._dynamo.eval_frame"
_SCRIPTED: tuple[Any, ...] = torch._C.ScriptFunction, torch._C.ScriptMethod
of_every_thread: set[Callable[..., None]] = set()  # See `watching_every_hook`.


class StepWatcher(Protocol):
    def on_hook(self, handle: RemovableHandle, tensor: Tensor | None) -> None:
        """That tensor, or else a node, is being given a hook."""

    def before_call(self, arguments: Iterable[Any]) -> None: ...

    def after_call(self) -> None:
        """It follows each `before_call`, also if the call raises."""


def _watcher() -> Any:
    watchers = _steps.thread.callbacks
    return watchers[-1] if watchers and not torch.compiler.is_compiling() else None


def _watched_handles(make_handle: Callable[..., None]) -> Callable[..., None]:
    def __init__(handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        make_handle(handle, *args, **kwargs)
        for callback in new_hooks.thread.callbacks:
            callback(handle)
        if not torch.compiler.is_compiling():
            frame, watcher = sys._getframe(1), _watcher()
            caller = frame.f_globals.get("__name__"), frame.f_code.co_name
            if caller == ("torch._tensor", "register_hook"):
                for notify in tuple(of_every_thread):
                    notify(frame.f_locals["self"], functools.partial(contains, args[0], handle.id))
                if watcher:
                    watcher.on_hook(handle, frame.f_locals["self"])
            elif watcher and caller == ("torch.autograd.function", "_register_hook"):
                watcher.on_hook(handle, None)

    return __init__


def _watched_script(native: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        callbacks = script_calls.thread.callbacks
        call = functools.partial(callbacks[-1], native) if callbacks else native
        if torch.compiler.is_compiling() or not (watcher := _watcher()):
            return call(function, *args, **kwargs)
        watcher.before_call([*args, *kwargs.values()])
        try:
            return call(function, *args, **kwargs)
        finally:
            watcher.after_call()

    return __call__


def _watched_switch(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The wrapper of a compiled function switches Dynamo on before the call, and back after it."""
    running: dict[int, StepWatcher] = {}  # This is keyed by the id of the wrapper's frame.

    def watched(callback: Any) -> Any:
        frame = sys._getframe(1)
        if frame.f_code.co_name == "compile_wrapper":
            if (watcher := running.pop(id(frame), None)) is not None:
                watcher.after_call()
            # A wrapper that returns early switches only once, and has not set `cleanups` then.
            elif (watcher := _watcher()) and "cleanups" in (variables := frame.f_locals):
                watcher.before_call([*variables["args"], *variables["kwargs"].values()])
                running[id(frame)] = watcher
        return switch(callback)

    return watched


@functools.cache
def _hide_from_dynamo() -> None:
    """This marks the code of the replacements, so it serves every later installation."""
    from .dispatch import hidden_from_dynamo

    for wrap in (_watched_handles, _watched_script, _watched_switch):
        hidden_from_dynamo(wrap(print))


def _install(undo: contextlib.ExitStack) -> None:
    _hide_from_dynamo()
    make_handle = RemovableHandle.__init__
    replace(undo, RemovableHandle, "__init__", make_handle, _watched_handles(make_handle))
    for kind in _SCRIPTED:
        replace(undo, kind, "__call__", vars(kind)["__call__"], _watched_script(kind.__call__))


def _install_in_dynamo(undo: contextlib.ExitStack) -> None:
    module, name = sys.modules[_DYNAMO], "_maybe_set_eval_frame"
    replace(undo, module, name, getattr(module, name), _watched_switch(getattr(module, name)))


_steps, _dynamo = Patch(_install), Patch(_install_in_dynamo, _DYNAMO)


def _share_the_installation(undo: contextlib.ExitStack) -> None:
    """Two patches of one attribute could be undone in the wrong order by two threads."""
    undo.callback(_steps.release, undo)
    _steps.acquire(undo)


# A listener is given the handle of each hook that its thread puts on a tensor, a node or a module.
new_hooks = Patch(_share_the_installation)
# The innermost listener makes each call of TorchScript. It is given the native `__call__` first.
script_calls = Patch(_share_the_installation)


def watch_steps(watcher: Any) -> None:
    """Only this thread's innermost `StepWatcher` is told."""
    _steps.listen(watcher)
    if hasattr(sys.modules.get(_DYNAMO), "_maybe_set_eval_frame"):
        _dynamo.acquire(watcher)


def stop_watching_steps(watcher: Any) -> None:
    """It does no harm to call this again, or after `watch_steps` was interrupted."""
    _dynamo.release(watcher)
    _steps.stop_listening(watcher)
