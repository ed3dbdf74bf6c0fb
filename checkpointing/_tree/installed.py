"""Remembers where an installed package's own code leads, since every region would walk that again.

From one layer of Transformers, names lead to hundreds of functions and constants of the package.
Reading them takes several times as long as checking that they are still the same.
"""

import collections
import gc
import operator
import sys
import types
import weakref
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._tensors import SMALL, is_plain
from .._torch.objects import module_tables
from .code import defining_classes, mentions_of
from .kinds import is_stateful
from .named import MOST_OBJECTS, NamedObjects, Variable
from .objects import SKIPPED, WIDEST_CONTAINER, is_installed, is_library, is_wider, parts

_MOST_REMEMBERED = 256


class Bindings:
    """Some variables, with the `values` that they had when this was made."""

    def __init__(self, variables: Collection[Variable]) -> None:
        in_tables = [v for v in variables if type(v.home) is not types.CellType]
        in_cells = [v for v in variables if type(v.home) is types.CellType and parts(v.home)]
        self._names, self._tables = [v.name for v in in_tables], [v.home for v in in_tables]
        self._cells = [v.home for v in in_cells]
        self.variables, self.values = in_tables + in_cells, self._now()

    def are_current(self) -> bool:
        now = self._now()
        return len(now) == len(self.values) and all(map(operator.is_, now, self.values))

    def _now(self) -> list[Any]:
        return [*map(dict.get, self._tables, self._names), *gc.get_referents(*self._cells)]


class _Code(NamedTuple):
    code: types.CodeType
    namespace: dict[str, Any]


class _Instance(NamedTuple):
    """Stands for any instance of that class."""

    kind: type


class ProgramObjects(NamedObjects):
    """Like `NamedObjects`, but `items` lacks the functions and the constants of packages.

    Their variables are in `of_packages` and not in `variables`.
    """

    def __init__(self, roots: Sequence[Any], called: nn.Module | None) -> None:
        self._entries: dict[int, Any] = {}  # These are for the package's walk, by id.
        self._package: _PackageObjects | None = None
        self._shared = 0, False  # How many names it has been given, and `everything` then.
        self._start = roots[0] if called is None else called
        super().__init__(roots, called)
        self.of_packages: Bindings | None = None
        if (package := self._package) is not None:
            package.finish()
            self.assigned |= package.assigned
            self.of_packages = package.bindings
            if package.is_light:
                _remembered[_key_of(self._start)] = package
            if len(_remembered) > _MOST_REMEMBERED:
                _remembered.popitem(last=False)

    def _open(self, item: Any) -> Sequence[Any]:
        if issubclass(type(item), (type, types.ModuleType)) and _is_fixed(item):
            self._entries[id(item)] = item
            return ()
        return super()._open(item)

    def _read_code(self, code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
        if not is_installed(namespace.get("__name__")):
            return super()._read_code(code, namespace)
        self._entries[id(code)] = _Code(code, namespace)
        return []

    def _members(self, kind: type, instance: Any) -> list[Any]:
        if instance is None or not _is_fixed(kind):
            return super()._members(kind, instance)
        self._entries[-id(kind)] = _Instance(kind)
        return []

    def _newly_named(self) -> list[Any]:
        found = self._from_packages() + super()._newly_named()
        return found + self._from_packages() if self._entries else found

    def _from_packages(self) -> list[Any]:
        """Hands the new entries and names over, and returns the objects that come back."""
        if (package := self._package) is None:
            if not self._entries:
                return []
            # It is taken out while it is in use, since other threads may start from the same code.
            package = _remembered.pop(_key_of(self._start), None)
            if package is None or not package.is_current():
                package = _PackageObjects()
            self._package = package.begin()
        elif not self._entries and self._shared == (len(self.names), self.everything):
            return []
        package.extend(self._entries, self.names, everything=self.everything)
        self.names |= package.names
        self.everything |= package.everything
        self._entries, self._shared = {}, (len(self.names), self.everything)
        back = [item for item in package.handed_back() if type(item) not in SKIPPED]
        return [item for item in back if id(item) not in self._met]


class _PackageObjects(NamedObjects):
    """A walk through packages, which later scans go on with. It opens nothing of the program's."""

    def __init__(self) -> None:
        self.bindings = Bindings(())
        self.is_light = True  # Whether it can be kept without keeping much memory alive.
        self._limit, self._has_grown = 0, False  # These two are of the scan that is under way.
        self._entered: dict[int, Any] = {}
        self._foreign: list[Any] = []  # The program's objects, and those that need a saver.
        self._changing: list[Variable] = []  # The package's code assigns to these globals.
        self._tables: list[Any] = []  # The walk would change with their contents.
        self._contents: list[int] = []
        super().__init__(())

    def is_current(self) -> bool:
        return self._contents_now() == self._contents and self.bindings.are_current()

    def handed_back(self) -> list[Any]:
        return self._foreign + [home.get(name) for name, home in self._changing]

    def begin(self) -> "_PackageObjects":
        self._limit, self._has_grown = len(self._met) + MOST_OBJECTS, False
        return self

    def extend(self, entries: dict[int, Any], names: set[str], *, everything: bool) -> None:
        new = [entry for key, entry in entries.items() if key not in self._entered]
        if not new and names <= self.names and self.everything >= everything:
            return
        self._entered |= entries
        self.names |= names
        self.everything |= everything
        self._has_grown = True
        # At the limit it still reads the code that the program's objects lead to directly.
        self._walk(new, max(self._limit, len(self._met) + len(new)) + 1)
        self._changing = [
            v for v in self.variables if v.name in self.assigned and type(v.home) is dict
        ]

    def finish(self) -> None:
        if not self._has_grown:
            return
        self.variables = list({(id(v.home), v.name): v for v in self.variables}.values())
        self.bindings = Bindings([v for v in self.variables if v.name not in self.assigned])
        self.is_light = all(map(_is_light, self._foreign + self._skipped))
        self._contents = self._contents_now()

    def _contents_now(self) -> list[int]:
        return list(map(id, gc.get_referents(*self._tables)))

    def _open(self, item: Any) -> Sequence[Any]:
        if type(item) is _Code:
            return self._read_code(*item)
        if type(item) is _Instance:
            self._owners.append(item)
            self._tables += _tables_of(item.kind)
            return ()
        if _is_foreign(item):
            self._foreign.append(item)
            return ()
        self._tables += _tables_of(item)
        return super()._open(item)

    def _named_parts(self, owner: Any) -> list[Any]:
        if type(owner) is _Instance:
            return self._members(owner.kind, owner)
        return super()._named_parts(owner)


_remembered: collections.OrderedDict[Any, _PackageObjects] = collections.OrderedDict()
_fixed: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def _key_of(start: Any) -> Any:
    """Scans with one key share a walk. That only has to be right often, and holds no object."""
    owner, function = start, start
    if type(start) is types.MethodType:
        owner, function = start.__self__, start.__func__
    code = function.__code__ if type(function) is types.FunctionType else None
    return type(owner).__qualname__, code and (code.co_filename, code.co_firstlineno)


def _is_fixed(item: Any) -> bool:
    """Whether it is a package's module, or a class that one defines once, without slots."""
    if not issubclass(type(item), type):
        return is_installed(item.__name__)
    if (is_fixed := _fixed.get(item)) is None:
        bases = [base for base in item.__mro__ if not is_library(base.__module__)]
        is_fixed = _fixed[item] = bool(bases) and all(
            is_installed(base.__module__)
            and vars(sys.modules[base.__module__]).get(base.__qualname__) is base
            and not vars(base).get("__slots__")
            for base in bases
        )
    return is_fixed


def _home_of(item: Any) -> str | None:
    """The name of the module that defines it, or else its class."""
    kind = type(item)
    if kind is types.FunctionType:
        return item.__globals__.get("__name__")
    if issubclass(kind, types.ModuleType):
        return item.__name__
    return (item if issubclass(kind, type) else kind).__module__


def _is_the_programs(item: Any) -> bool:
    """Code that is generated or native names a module that was never imported."""
    return (home := _home_of(item)) in sys.modules and not (is_library(home) or is_installed(home))


def _is_foreign(item: Any) -> bool:
    if _has_numbers(item) or is_stateful(item) or _is_the_programs(item):
        return True
    code = item.__code__ if type(item) is types.FunctionType else None
    return code is not None and not mentions_of(code).assigned.isdisjoint(code.co_freevars)


def _has_numbers(item: Any) -> bool:
    return issubclass(type(item), (Tensor, getattr(sys.modules.get("numpy"), "ndarray", ())))


def _is_light(item: Any) -> bool:
    if _has_numbers(item):
        is_constant = not isinstance(item, Tensor) or (is_plain(item) and not item.requires_grad)
        return is_constant and item.nbytes <= SMALL
    if _is_the_programs(item):
        return False
    if isinstance(item, nn.Module):
        return not any(module_tables(item))
    return not hasattr(type(item), "state_dict")


def _tables_of(item: Any) -> list[Any]:
    """The containers in which the walk looks for the parts of `item`."""
    kind = type(item)
    if issubclass(kind, type):  # The one referent of a class's `vars` is its real namespace.
        return gc.get_referents(*(namespace for namespace, _ in defining_classes(item)))
    is_container = issubclass(kind, (dict, list, set, collections.deque))
    tables = [item] if is_container and not is_wider(item, WIDEST_CONTAINER) else []
    if kind is not types.FunctionType and not is_library(_home_of(item)):
        tables.append(getattr(item, "__dict__", ()))
    return tables
