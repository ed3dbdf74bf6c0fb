"""Lists the Python objects that a function can get at: closure, globals, attributes, elements."""

import collections
import gc
import logging
import sys
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ._internals.objects import module_tables
from ._state import SCALARS

_CLOSED = (Tensor, type, types.ModuleType, types.CodeType, types.FrameType, logging.Logger)
_LIBRARIES = frozenset(
    {"torch", "numpy", "tree", "checkpointing", "_pytest", *sys.stdlib_module_names}
)
_MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"training"}


def is_library(module_name: str | None) -> bool:
    """Whether code of that module is trusted to keep no state that a body depends on."""
    return (module_name or "").partition(".")[0] in _LIBRARIES


def named_globals(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The globals that `code`, or a function defined in it, names."""
    found = [namespace[name] for name in code.co_names if name in namespace]
    for module in [value for value in found if isinstance(value, types.ModuleType)]:
        if not is_library(module.__name__):
            found += [vars(module)[name] for name in code.co_names if name in vars(module)]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found += named_globals(constant, namespace)
    return found


def parts(item: Any) -> list[Any]:
    """What `item` refers to directly."""
    if isinstance(item, _CLOSED):
        return []
    if isinstance(item, types.FunctionType):
        found = [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
        found += vars(item).values()
        if not is_library(item.__module__):
            found += named_globals(item.__code__, item.__globals__)
        return found
    if isinstance(item, nn.Module):
        found = [value for table in module_tables(item) for value in table.values()]
        return found + [value for name, value in vars(item).items() if name not in _MODULE_PLUMBING]
    if str(type(item).__module__).startswith("torch.distributed"):
        return []  # its buffers are freed, and written by collectives, at times of its own
    return gc.get_referents(item)


def reachable(
    roots: Iterable[Any], widest: int = sys.maxsize, open_up: Callable[[Any], list[Any]] = parts
) -> Iterator[Any]:
    """`roots` and all under them, nearest first. Skips the inside of what is over `widest` wide."""
    queue, seen = collections.deque(roots), {}
    while queue:
        item = queue.popleft()
        # A weak proxy passes for its target in `isinstance`, or raises if that is gone.
        if type(item) in SCALARS or type(item) in weakref.ProxyTypes or id(item) in seen:
            continue
        seen[id(item)] = item
        yield item
        if type(item) not in (list, tuple, dict, set) or len(item) <= widest:
            queue.extend(open_up(item))
