"""Undoes what a rehearsal that is cut short has left half done, such as a module in eval mode."""

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._reach import is_library, parts, reachable

# The rest of the standard library has queues and the like, which other threads change at any time.
_OPENED = frozenset({"builtins", "collections", "functools", "types", "torch"})
_UNSET = object()


@contextlib.contextmanager
def rolled_back_on_failure(roots: Iterable[Any]) -> Iterator[None]:
    """Covers grad mode, and the attributes, containers and `requires_grad` under `roots`."""
    undos = [undo for item in reachable(roots, open_up=_parts) for undo in _undos(item)]
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    except BaseException:
        for undo in undos:
            undo()
        raise


def _is_opened(item: Any) -> bool:
    package = str(type(item).__module__).partition(".")[0]
    return package in _OPENED or not is_library(package)


def _parts(item: Any) -> list[Any]:
    if not _is_opened(item):
        return []
    if isinstance(item, nn.Module):
        return [vars(item), *vars(item).values()]
    attributes = type(item).__dictoffset__ and not isinstance(item, (type, types.ModuleType))
    return [vars(item), *parts(item)] if attributes else parts(item)


def _undos(item: Any) -> Iterator[Callable[[], None]]:
    if isinstance(item, (dict, list, set)):
        yield functools.partial(_refill, item, _elements(item))
    elif isinstance(item, Tensor):
        if item.is_leaf:
            yield functools.partial(_reset, item, "requires_grad", item.requires_grad)
    elif not is_library(type(item).__module__):
        for kind in type(item).__mro__:
            for name, slot in vars(kind).items() if "__slots__" in vars(kind) else ():
                if isinstance(slot, types.MemberDescriptorType) and hasattr(item, name):
                    yield functools.partial(_reset, item, name, getattr(item, name))


def _elements(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


def _refill(container: Any, then: list[Any]) -> None:
    now = _elements(container)
    if len(now) == len(then) and all(map(operator.is_, now, then)):
        return
    container.clear()
    if isinstance(container, list):
        container.extend(then)
    else:
        container.update(dict(zip(then[::2], then[1::2])) if isinstance(container, dict) else then)


def _reset(item: Any, name: str, value: Any) -> None:
    if getattr(item, name, _UNSET) is not value:
        setattr(item, name, value)
