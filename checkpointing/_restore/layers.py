"""Saves simple modules for one call, at a fraction of the cost of a `ModuleSaver`."""

import functools
import itertools
import operator
import sys
from typing import Any

from torch import nn

from .._torch.modes import HOOK_TABLES
from .._torch.objects import INNER_TABLES
from .._tree import SCALARS
from .._tree.objects import MODULE_PLUMBING

_hook_tables = operator.itemgetter(*HOOK_TABLES)
_inner_tables = operator.itemgetter(*INNER_TABLES)
_TABLES = 1 + len(INNER_TABLES)  # Each module has its attributes first, and then its parameters.
_WEIGHTS = frozenset({nn.Parameter, type(None)})
_OF_A_LAYER = SCALARS.union([tuple, list], map(type, vars(nn.Module()).values()))

Bindings = list[tuple[dict[Any, Any], dict[Any, Any]]]  # Each live table comes with a copy.


@functools.cache
def _own_layers() -> frozenset[type]:
    """PyTorch's layers whose code assigns to nothing, and reads only their own attributes."""
    files = [file for name, file in list(sys.modules.items()) if "torch.nn.modules." in name]
    return frozenset(
        kind
        for file in files
        for kind in vars(file).values()
        if isinstance(kind, type)
        and kind.__module__.startswith("torch.nn.modules.")
        and not issubclass(kind, (nn.RNNBase, nn.modules.lazy.LazyModuleMixin))
    )


class Layers:
    """Keeps a copy of the tables of each module that has no hook, no buffer and no other object."""

    def __init__(self) -> None:
        self.weights: list[nn.Parameter | None] = []
        self._tables: list[dict[Any, Any]] = []
        self._copies: list[dict[Any, Any]] = []
        self._hooks: list[dict[int, Any]] = []  # These tables were all empty.
        self._taken: set[int] = set()  # These are the ids of the modules' attributes.

    def covers(self, module: nn.Module) -> bool:
        """Saves it if it is one of PyTorch's own simple layers, whose code needs no scan."""
        return type(module) in _own_layers() and self.take(module)

    def take(self, module: nn.Module) -> bool:
        """Saves it if it is simple, and returns whether it is."""
        if id(own := module.__dict__) in self._taken:
            return True
        if type(module) in _own_layers():
            is_simple = _OF_A_LAYER.issuperset(map(type, own.values()))
        else:  # A list of the user's may hold the graph of an earlier call, which would stay alive.
            attributes = map(own.__getitem__, own.keys() - MODULE_PLUMBING)
            is_simple = SCALARS.issuperset(map(type, attributes))
        if not is_simple or own["_buffers"] or any(hooks := _hook_tables(own)):
            return False
        if not _WEIGHTS.issuperset(map(type, weights := own["_parameters"].values())):
            return False
        self._taken.add(id(own))
        self.weights += weights
        self._tables += (tables := (own, *_inner_tables(own)))
        self._copies += map(dict, tables)
        self._hooks += hooks
        return True

    def finish(self) -> None:
        """Forgets the borrowed weights of a module that was met inside a `functional_call`."""
        tables, copies = self._tables[1::_TABLES], self._copies[1::_TABLES]
        for table, then in () if _are_same(tables, copies) else zip(tables, copies):
            then |= {name: table[name] for name in table if then.get(name) is not None}

    def changed(self) -> Bindings:
        """The tables that differ from what they were, each with its contents from then."""
        if not any(self._hooks) and _are_same(self._tables, self._copies):
            return []
        pairs = zip(self._tables, self._copies)
        found = [(table, then) for table, then in pairs if not _are_same([table], [then])]
        return found + [(table, {}) for table in filter(None, self._hooks)]


def _are_same(tables: list[dict[Any, Any]], copies: list[dict[Any, Any]]) -> bool:
    if list(map(len, tables)) != list(map(len, copies)):
        return False
    chain = itertools.chain.from_iterable
    return all(map(operator.is_, chain(map(dict.values, tables)), chain(map(dict.values, copies))))


def refill(bindings: Bindings) -> None:
    """Another thread may be calling the layer, so no table is emptied on the way."""
    for table, contents in bindings:
        table.update(contents)
        for key in table.keys() - contents.keys():
            del table[key]
