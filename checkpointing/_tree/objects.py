"""Walks the Python objects that a function can reach: closure, globals, attributes, elements."""

import collections
import contextlib
import functools
import gc
import inspect
import itertools
import logging
import sys
import sysconfig
import types
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch.objects import module_tables
from . import SCALARS

_NOT_OPENED = (
    *(Tensor, type, types.ModuleType, types.CodeType, types.FrameType),
    *(logging.Logger, inspect.Signature),
)
_PACKAGES = frozenset({"torch", "numpy", "tree", "_pytest", __name__.partition(".")[0]})
_SIZED = (list, tuple, dict, set, frozenset, collections.deque)
_MOST_OBJECTS, WIDEST_CONTAINER = 20_000, 256
MODULE_PLUMBING = frozenset(vars(nn.Module())) - {"training"}
# A weak proxy passes for its target in `isinstance`, or raises if the target is gone.
SKIPPED = SCALARS.union(weakref.ProxyTypes)


class Found(NamedTuple):
    """An object that the walk has met, and the object through which it was met."""

    item: Any
    parent: "Found | None" = None

    @property
    def path(self) -> str | None:
        """How code at the root would write it, such as `net.layers[1]`. None if it has no name."""
        chain, link = [self.item], self.parent
        while link is not None:
            chain.append(link.item)
            link = link.parent
        path = ""
        while len(chain) > 1:
            # A name may skip links: an attribute skips the instance's dict, a variable its cell.
            depths = {id(item): depth for depth, item in enumerate(chain[:-1], 1)}
            named = (pair for pair in _named_parts(path, chain[-1]) if id(pair[1]) in depths)
            if (pair := next(named, None)) is None:
                return None
            path, chain = pair[0], chain[: depths[id(pair[1])]]
        return path.lstrip(".")


@functools.cache
def is_library(module_name: str | None) -> bool:
    """Whether that module belongs to PyTorch, NumPy or Python itself, and so not to the user."""
    package = str(module_name).partition(".")[0]
    if package not in sys.stdlib_module_names:
        return package in _PACKAGES
    # A user's `wave.py` or `signal.py` has the name of a standard module, but not its place.
    file = getattr(sys.modules.get(package), "__file__", None)
    roots = [
        sysconfig.get_path("stdlib"),
        sysconfig.get_config_var("DESTSHARED") or sys.base_prefix,
    ]
    return file is None or (file.startswith(tuple(roots)) and "-packages" not in file)


@functools.cache
def is_installed(module_name: str | None) -> bool:
    """Whether that module belongs to a third party's package."""
    file = getattr(sys.modules.get(str(module_name)), "__file__", None) or ""
    return ("site-packages" in file or "dist-packages" in file) and not is_library(module_name)


def named_globals(code: types.CodeType, namespace: dict[str, Any]) -> list[tuple[str, Any]]:
    """The globals that `code`, or a function defined in it, names."""
    found = [(name, namespace[name]) for name in code.co_names if name in namespace]
    for prefix, module in [pair for pair in found if isinstance(pair[1], types.ModuleType)]:
        if not is_library(module.__name__):
            table = vars(module)
            found += [(f"{prefix}.{name}", table[name]) for name in code.co_names if name in table]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            found += named_globals(constant, namespace)
    return found


def parts(item: Any) -> list[Any]:
    """What `item` refers to directly."""
    if isinstance(item, _NOT_OPENED):
        return []
    if isinstance(item, types.FunctionType):
        found = [*(item.__closure__ or ()), item.__defaults__, item.__kwdefaults__]
        found += vars(item).values()
        if not is_library(item.__globals__.get("__name__")):
            found += [value for _, value in named_globals(item.__code__, item.__globals__)]
        return found
    if isinstance(item, nn.Module):
        (parameters, buffers, children), own = module_tables(item), vars(item)
        attributes = map(own.get, itertools.filterfalse(MODULE_PLUMBING.__contains__, own))
        return [*parameters.values(), *buffers.values(), *children.values(), *attributes]
    if str(type(item).__module__).startswith("torch.distributed"):
        return []  # Collectives write to these objects' buffers, and free them, at any time.
    return gc.get_referents(item)


def is_wider(item: Any, widest: int) -> bool:
    """Whether `item` is a container of more than `widest` elements."""
    return issubclass(type(item), _SIZED) and len(item) > widest


def reachable(
    roots: Iterable[Any],
    widest: int | None = None,
    open_up: Callable[[Any], Iterable[Any]] = parts,
) -> Iterator[Found]:
    """Yields `roots` and all that they lead to, nearest first.

    A container of more than `widest` elements is yielded but not opened.
    """
    queue: collections.deque[tuple[Found | None, Iterable[Any]]] = collections.deque()
    queue.append((None, roots))
    seen: dict[int, Any] = {}  # This holds each object, so that its id is not reused.
    while queue:
        parent, items = queue.popleft()
        for item in items:
            if type(item) in SKIPPED or id(item) in seen:
                continue
            seen[id(item)] = item
            yield (found := Found(item, parent))
            if not (widest and is_wider(item, widest)) and (inside := open_up(item)):
                queue.append((found, inside))


def nearest(roots: Iterable[Any]) -> Iterator[Found]:
    """`reachable` within limits, for a search that is quick and may give up."""
    return itertools.islice(reachable(roots, WIDEST_CONTAINER), _MOST_OBJECTS)


def _named_parts(path: str, item: Any) -> Iterator[tuple[str, Any]]:
    """The path of each part of `item` that has a name, given the path of `item`."""
    if inspect.ismethod(item):
        yield from (("self", item.__self__), ("", item.__func__))
    elif inspect.isfunction(item):
        yield from _variables(item)
    elif isinstance(item, functools.partial):
        with contextlib.suppress(TypeError, ValueError):  # A builtin has no signature.
            yield from zip(inspect.signature(item.func).parameters, item.args)
        yield from (*item.keywords.items(), ("", item.func))
    elif isinstance(item, Mapping):
        yield from ((f"{path}[{key!r}]", value) for key, value in item.items())
    elif isinstance(item, (list, tuple)):
        yield from ((f"{path}[{index}]", value) for index, value in enumerate(item))
    else:
        tables = module_tables(item) if isinstance(item, nn.Module) else ()
        for table in (*tables, getattr(item, "__dict__", {})):
            yield from ((f"{path}.{name}", value) for name, value in table.items())


def _variables(function: Any) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            yield name, cell.cell_contents
    yield from zip(code.co_varnames[: code.co_argcount][::-1], (function.__defaults__ or ())[::-1])
    yield from (function.__kwdefaults__ or {}).items()
    yield from named_globals(code, function.__globals__)
