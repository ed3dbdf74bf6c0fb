"""Saves what an installed package keeps to itself, where the user cannot carry it in the state.

The user's own variables and containers are left alone: a change to one is a side effect.
"""

import contextlib
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .._tree.code import mentions_of
from .._tree.objects import is_installed
from .savers import ContentsSaver, Saver


class CellSaver(Saver):
    """Saves a flag or a counter in a closure, such as the `first_call` of torchopt's momentum."""

    def __init__(self, cell: types.CellType) -> None:
        self._cell, self.baseline = cell, cell.cell_contents

    def save(self, live: bool = False) -> Any:
        return self._cell.cell_contents

    def load(self, saved: Any) -> None:
        self._cell.cell_contents = saved


class CallersContents(ContentsSaver):
    """Gives an object with a `state_dict` its attributes, a list or a dict back after a replay.

    A body loads the carried state into one of torchopt's `Meta` optimisers. That would otherwise be
    left with the state and the graph of whichever step was replayed last.
    """

    def save(self, live: bool = False) -> Any:
        return super().save() if live else None

    def load(self, saved: Any) -> None:
        if saved is not None:
            super().load(saved)


def package_savers(items: Iterable[Any]) -> list[Saver]:
    """The savers for those of `items` that are an installed package's functions or objects."""
    savers: dict[int, Saver] = {}
    for item in items:
        if (kind := type(item)) is types.FunctionType:
            if item.__closure__ and is_installed(item.__globals__.get("__name__")):
                savers |= {id(cell): CellSaver(cell) for cell in _assigned_numbers(item)}
        elif not issubclass(kind, nn.Module) and _has_installed_state(kind):
            own = getattr(item, "__dict__", {})
            values = own, *own.values()
            savers |= {id(v): CallersContents(v) for v in values if type(v) in (list, dict)}
    return list(savers.values())


def _assigned_numbers(function: types.FunctionType) -> Iterator[types.CellType]:
    assigned = mentions_of(function.__code__).assigned
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # The variable has not been assigned yet.
            if name in assigned and type(cell.cell_contents) in (bool, int, float):
                yield cell


def _has_installed_state(kind: type) -> bool:
    load = getattr(kind, "load_state_dict", None)
    return type(load) is types.FunctionType and is_installed(load.__globals__.get("__name__"))
