"""The patches that show a loop the hooks that its steps register, and their compiled calls.

They can go once Python can read the hooks of a node, and the constants of a compiled one.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .patching import Patch, replace

_DYNAMO = "torch._dynamo.eval_frame"


class StepWatcher(Protocol):
    def on_hook(self, handle: RemovableHandle, tensor: Tensor | None) -> None:
        """That tensor, or else a node, is being given a hook."""

    def before_call(self, arguments: Iterable[Any]) -> None: ...

    def after_call(self) -> None:
        """It follows each `before_call`, also if the call raises."""


def _watcher() -> Any:
    return watchers[-1] if (watchers := _eager.thread.callbacks) else None


@functools.cache
def _eager_replacements() -> list[tuple[type, str, Any, Any]]:
    """Each owner, name, original and replacement. A loop installs them for each call of a block."""
    from .dispatch import hidden_from_dynamo

    make_handle = RemovableHandle.__init__

    @hidden_from_dynamo
    def __init__(handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        make_handle(handle, *args, **kwargs)
        if not torch.compiler.is_compiling() and (watcher := _watcher()):
            frame = sys._getframe(1)
            caller = frame.f_globals.get("__name__"), frame.f_code.co_name
            if caller == ("torch._tensor", "register_hook"):
                watcher.on_hook(handle, frame.f_locals["self"])
            elif caller == ("torch.autograd.function", "_register_hook"):
                watcher.on_hook(handle, None)

    def watched(call: Callable[..., Any]) -> Callable[..., Any]:
        @hidden_from_dynamo
        def __call__(function: Any, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or not (watcher := _watcher()):
                return call(function, *args, **kwargs)
            watcher.before_call([*args, *kwargs.values()])
            try:
                return call(function, *args, **kwargs)
            finally:
                watcher.after_call()

        return __call__

    scripted = torch._C.ScriptFunction, torch._C.ScriptMethod
    return [
        (RemovableHandle, "__init__", make_handle, __init__),
        *((kind, "__call__", vars(kind)["__call__"], watched(kind.__call__)) for kind in scripted),
    ]


def _install_eager(undo: contextlib.ExitStack) -> None:
    for owner, name, original, replacement in _eager_replacements():
        replace(undo, owner, name, original, replacement)


_eager = Patch(_install_eager)


def _install_dynamo(undo: contextlib.ExitStack) -> None:
    """The wrapper of a compiled function switches Dynamo on before the call, and back after it."""
    from .dispatch import hidden_from_dynamo

    module: Any = sys.modules[_DYNAMO]
    switch = module._maybe_set_eval_frame
    running: dict[int, StepWatcher] = {}  # This is keyed by the id of the wrapper's frame.

    @hidden_from_dynamo
    def watched_switch(callback: Any) -> Any:
        frame = sys._getframe(1)
        if frame.f_code.co_name == "compile_wrapper":
            if (watcher := running.pop(id(frame), None)) is not None:
                watcher.after_call()
            # A wrapper that returns early switches only once, and has not set `cleanups` then.
            elif (watcher := _watcher()) and "cleanups" in (variables := frame.f_locals):
                watcher.before_call([*variables["args"], *variables["kwargs"].values()])
                running[id(frame)] = watcher
        return switch(callback)

    replace(undo, module, "_maybe_set_eval_frame", switch, watched_switch)


_dynamo = Patch(_install_dynamo, _DYNAMO)


@contextlib.contextmanager
def watching_steps(watcher: Any) -> Iterator[None]:
    """Only this thread's innermost `StepWatcher` is told."""
    has_dynamo = hasattr(sys.modules.get(_DYNAMO), "_maybe_set_eval_frame")
    with (
        _eager.listening(watcher),
        _dynamo.listening(watcher) if has_dynamo else contextlib.nullcontext(),
    ):
        yield
