"""Snapshots of what Python objects hold, to see whether a step changes any of them."""

import functools
import operator
import types
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._restore.generators import generator_saver
from .._torch.compiler import is_operator
from .._torch.objects import raw_fields
from .._tree import SCALARS
from .._tree.objects import Found, is_library, parts, reachable
from .symbols import Symbol


class Held(NamedTuple):
    """What an object held when the snapshot was taken, and how to read that again."""

    found: Found
    read: Callable[[], list[Any]]
    then: list[Any]

    @classmethod
    def of(cls, found: Found, read: Callable[[], list[Any]]) -> "Held":
        return cls(found, read, read())


class Change(NamedTuple):
    """`pairs` has each old value with its successor. It is None if their number has changed."""

    found: Found
    pairs: list[tuple[Any, Any]] | None

    @property
    def only_replaces_results(self) -> bool:
        """Whether attributes or entries that held tensors were given like tensors, and no more.

        They must be alike, since the tracer does not see a step read the old one's shape.
        """
        kinds = [[_kinds(value) for value in pair] for pair in self.pairs or ()]
        return bool(kinds) and self._table is not None and all(a and a == b for a, b in kinds)

    @property
    def _table(self) -> Any:
        item = self.found.item
        table = item if isinstance(item, (dict, list)) else getattr(item, "__dict__", None)
        return table if isinstance(table, (dict, list)) else None

    def names(self) -> list[str]:
        """The attributes or keys that were given new values."""
        table, new = self._table, [new for _, new in self.pairs or ()]
        entries = table.items() if isinstance(table, dict) else ()
        return [k for k, v in entries if isinstance(k, str) and any(v is one for one in new)]

    def undo(self) -> None:
        """Only for a change that `only_replaces_results`."""
        table = self._table
        for old, new in self.pairs or ():
            keys = table if isinstance(table, dict) else range(len(table))
            for key in [key for key in keys if table[key] is new][:1]:
                table[key] = old


def tensors_of(value: Any) -> list[Tensor]:
    """The tensors of `value`, if it is a tensor or a tuple of nothing else."""
    items = value if isinstance(value, tuple) else (value,)
    return list(items) if all(isinstance(item, Tensor) for item in items) else []


def _kinds(value: Any) -> list[tuple[Any, ...]]:
    return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors_of(value)]


def changes(snapshot: Iterable[Held]) -> list[Change]:
    found = []
    for held in snapshot:
        if len(now := held.read()) != len(held.then):
            found.append(Change(held.found, None))
        elif not all(map(operator.is_, held.then, now)):
            pairs = [pair for pair in zip(held.then, now) if not _same(*pair)]
            found += [Change(held.found, pairs)] if pairs else []
    return found


def contents_under(roots: Iterable[Any], codes: Collection[types.CodeType] = ()) -> Iterator[Held]:
    """Every object within reach. `codes` have run: their names and their methods are followed."""
    names = frozenset(name for code in codes for name in code.co_names)
    contents = functools.partial(_contents, codes=codes, names=names)
    for found in reachable(roots, open_up=contents):
        yield Held.of(found, functools.partial(held_by, found.item, codes, names))


def held_by(
    item: Any, codes: Collection[types.CodeType] = (), names: Collection[str] = ()
) -> list[Any]:
    return [*_contents(item, codes, names), *_hidden_contents(item)]


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in SCALARS and type(one) is type(other) and one == other)


def _contents(item: Any, codes: Collection[types.CodeType], names: Collection[str]) -> list[Any]:
    kind = type(item)
    if issubclass(kind, type):
        return [] if is_library(item.__module__) else [*item.__bases__, *_members(item, codes)]
    if issubclass(kind, nn.Module):  # This includes its hooks, whose tables are mostly empty.
        return [kind, *(v for v in vars(item).values() if not isinstance(v, dict) or v)]
    if issubclass(kind, Tensor):
        return list(vars(item).values())
    if issubclass(kind, types.ModuleType):
        table = {} if is_library(item.__name__) else vars(item)
        return [table[name] for name in names if name in table]
    if kind is types.GeneratorType:  # In Python 3.10 it refers only to its frame.
        return list(item.gi_frame.f_locals.values()) if item.gi_frame else []
    if kind is Symbol or is_operator(item):
        return []
    if kind is types.FunctionType and is_library(item.__globals__.get("__name__")):
        return [*(item.__closure__ or ()), vars(item).get("__wrapped__")]  # The rest are caches.
    # An instance dict is made on first use, which changes what the instance refers to.
    if kind.__dictoffset__:
        getattr(item, "__dict__", None)
    return parts(item)


def _members(kind: type, codes: Collection[types.CodeType]) -> Iterator[Any]:
    """The values of a class, and those of its methods that have run."""
    for name, member in vars(kind).items():
        if name.startswith("_abc"):
            continue
        if not hasattr(type(member), "__get__"):
            yield member
            continue
        wrapped = [getattr(member, at, None) for at in ("__func__", "fget", "fset", "__wrapped__")]
        if any(getattr(function, "__code__", None) in codes for function in (member, *wrapped)):
            yield member


def _hidden_contents(item: Any) -> list[Any]:
    """A digest of the contents that can change while all references stay the same."""
    kind = type(item)
    if issubclass(kind, (Tensor, torch.Generator, type)):
        return []
    if kind is types.GeneratorType:
        return [item.gi_frame and item.gi_frame.f_lasti]
    if hasattr(kind, "__next__"):  # A native iterator keeps its position in fields of its own.
        native = next(base for base in kind.__mro__ if is_library(base.__module__))
        return [raw_fields(item, native).raw]
    if kind is bytearray or hasattr(kind, "tobytes"):
        return [zlib.crc32(item if kind is bytearray else item.tobytes())]
    if kind.__module__.startswith(("random", "numpy.random")):
        return [hash(saver.mark())] if (saver := generator_saver(item)) is not None else []
    return []
