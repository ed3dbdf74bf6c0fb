"""Tells which integers on a Function's `ctx`, or in a hook, are addresses of the step's objects.

Libraries keep an `id` or a pointer as a key, and that differs in every pass. It can be told from a
seed only while its object lives, so it is looked for when it is stored.
"""

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from .modes import without_function_modes
from .patching import Patch, Undo, override

LOWEST = 1 << 22  # No system puts an object below this.
_STEPS = __name__.partition(".")[0] + "._loop.block"
_on_contexts: weakref.WeakKeyDictionary[Any, set[int]] = weakref.WeakKeyDictionary()
_is_needed = False


def callers_in_the_step(frame: FrameType | None) -> Iterator[FrameType]:
    """That frame comes first."""
    while frame is not None and frame.f_globals.get("__name__") != _STEPS:
        yield frame
        frame = frame.f_back


def among(value: Any, frame: FrameType | None) -> set[int]:
    """The addresses that `value` may hold: those of the variables of `frame` and its callers."""
    found: set[int] = set()
    for caller in callers_in_the_step(frame) if _holds_a_large_integer(value) else ():
        for variable in list(caller.f_locals.values()):
            for item in (variable, *variable) if type(variable) is tuple else (variable,):
                found.add(id(item))
                if issubclass(type(item), Tensor):
                    found.update(_pointers_of(item))
    return found


def is_on(context: Any, number: int) -> bool:
    """Whether that was an address when it was put on the `ctx`.

    The patch takes long to install, so it is used only once this has been asked. A replay therefore
    knows its addresses, even if the forward pass did not.
    """
    global _is_needed
    _is_needed = True
    return number in _on_contexts.get(context, ())


def watch_contexts(user: object) -> None:
    if _is_needed:
        _contexts.listen(user)  # type: ignore[arg-type]


def stop_watching_contexts(user: object) -> None:
    if _is_needed:
        _contexts.stop_listening(user)  # type: ignore[arg-type]


def _pointers_of(tensor: Any) -> tuple[int, ...]:
    with without_function_modes(), contextlib.suppress(RuntimeError):  # It may have no memory.
        storage = tensor.untyped_storage()
        start, offset = storage.data_ptr(), int(tensor.storage_offset()) * tensor.itemsize
        return tensor._cdata, storage._cdata, start, start + offset
    return ()


def _holds_a_large_integer(value: Any, depth: int = 3) -> bool:
    if type(value) is int:
        return value >= LOWEST
    parts: Iterable[Any] = ()
    if type(value) is tuple:
        parts = value
    elif isinstance(value, functools.partial):
        parts = *value.args, *value.keywords.values()
    elif isinstance(value, FunctionType):
        parts = *(value.__defaults__ or ()), *gc.get_referents(*value.__closure__ or ())
    return depth > 0 and any(_holds_a_large_integer(part, depth - 1) for part in parts)


def _set_on_context(context: Any, name: str, value: Any) -> None:
    super(BackwardCFunction, context).__setattr__(name, value)
    is_watched = not torch.compiler.is_compiling() and _contexts.thread.callbacks
    if is_watched and (found := among(value, sys._getframe(1))):
        _on_contexts.setdefault(context, set()).update(found)


def _install(undo: Undo) -> None:
    from .dispatch import hidden_from_dynamo

    override(undo, BackwardCFunction, "__setattr__", hidden_from_dynamo(_set_on_context))


_contexts = Patch(_install)
