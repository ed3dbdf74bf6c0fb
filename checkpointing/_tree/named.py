"""Finds the objects that a body can name, so that the cost follows the body and not the program."""

import gc
import itertools
import types
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from .._torch.modes import BACKWARD_HOOKS, FORWARD_HOOKS
from .._torch.objects import (
    any_has_attribute,
    compiled_original,
    has_attribute,
    hides_its_calls,
    module_tables,
)
from .code import defining_classes, mentions_of
from .objects import SKIPPED, WIDEST_CONTAINER, is_library, is_wider, parts

# What lies beyond this limit is not restored. If a replay depends on it, verification refuses.
_MOST_OBJECTS = 1000

# PyTorch calls these methods of a class without the code naming them.
_OF_A_CLASS = ("__init__", "forward", "setup_context")
_MODULE_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


class Variable(NamedTuple):
    """A closure cell, or a name in a table of globals."""

    name: str
    home: Any


class NamedObjects:
    """Walks from `roots`, and follows only the attributes whose names the code on the way mentions.

    `called` is a module that is about to run. Other modules contribute only the methods that are
    named, since each is scanned when it is called. `items` are nearest first.
    """

    def __init__(
        self, roots: Iterable[Any], called: nn.Module | None = None, limit: int = _MOST_OBJECTS
    ) -> None:
        self.names: set[str] = set()
        self.variables: list[Variable] = []
        self.assigned: set[str] = set()
        self.everything = False  # Whether the code can reach attributes without naming them.
        self._owners: list[Any] = []  # The objects that are opened by name.
        self._skipped: list[nn.Module] = []  # Elements that have no attribute of a known name.
        self._read_names = 0  # How many names there were when the owners were last opened.
        self._opened = self._checked = 0  # How many owners and elements there were then.
        self.items = self._walk([*roots, *([] if called is None else _code_of_call(called))], limit)

    def _walk(self, pending: list[Any], limit: int) -> list[Any]:
        met: dict[int, Any] = {}
        count = -1
        while len(met) > count:
            count = len(met)
            for item in pending:
                if type(item) not in SKIPPED and id(item) not in met:
                    met[id(item)] = item
                    if len(met) == limit:
                        return list(met.values())
                    pending += self._open(item)
            pending = self._newly_named() if len(met) > count else []
        return list(met.values())

    def _newly_named(self) -> list[Any]:
        """Names accumulate, so objects are opened by name once all code in sight has been read."""
        if (count := len(self.names) + self.everything) != self._read_names:
            self._read_names, self._opened, self._checked = count, 0, 0
        owners, self._opened = self._owners[self._opened :], len(self._owners)
        skipped, self._checked = self._skipped[self._checked :], len(self._skipped)
        named = itertools.chain.from_iterable(map(self._named_parts, owners))
        return [*named, *self._with_named_attributes(skipped)]

    def _open(self, item: Any) -> Sequence[Any]:
        kind = type(item)
        if kind is types.FunctionType:
            return self._read(item)
        if kind is types.MethodType:
            return item.__self__, item.__func__
        if issubclass(kind, nn.Module):
            self.everything |= hides_its_calls(item)
            self._owners.append(item)
            is_list = issubclass(kind, _MODULE_LISTS)
            return self._elements(module_tables(item)[2].values()) if is_list else ()
        if issubclass(kind, Tensor):
            return ()
        if issubclass(kind, (types.ModuleType, type)):
            if not is_library(item.__module__ if issubclass(kind, type) else item.__name__):
                self._owners.append(item)
            return ()
        if not is_library(kind.__module__):
            self._owners.append(item)
            if not any(is_library(base.__module__) for base in kind.__mro__[:-1]):
                return ()  # Only a library's base class, such as `list`, holds unnamed contents.
        return () if is_wider(item, WIDEST_CONTAINER) else self._elements(parts(item))

    def _elements(self, items: Collection[Any]) -> list[Any]:
        """Sets aside the modules in a container, since a step mostly uses only a few of them."""
        others: list[Any] = []
        if len(items) > 4 and all(issubclass(kind, nn.Module) for kind in set(map(type, items))):
            self._skipped += itertools.islice(items, 2 * WIDEST_CONTAINER)
            return others
        for item in itertools.islice(items, 2 * WIDEST_CONTAINER):  # A dict has keys too.
            (self._skipped if issubclass(type(item), nn.Module) else others).append(item)
        return others

    def _read(self, function: types.FunctionType) -> list[Any]:
        if (original := compiled_original(function)) is not None:
            self.everything = True  # No hook sees the modules that compiled code calls.
            return [original]
        code, namespace = function.__code__, function.__globals__
        module, cells = namespace.get("__name__"), function.__closure__ or ()
        found = [function.__defaults__, function.__kwdefaults__, *function.__dict__.values()]
        found += gc.get_referents(*cells)
        is_users = not is_library(module)
        if is_users or code.co_varnames[:1] == ("self",):
            mentions = mentions_of(code)
            self.names |= mentions.attributes
            self.everything |= mentions.names_everything
        if is_users:
            names = [name for name in mentions.globals if name in namespace]
            self.assigned |= mentions.assigned
            self.variables += map(Variable, code.co_freevars, cells)
            self.variables += [Variable(name, namespace) for name in names]
            found += [namespace[name] for name in names]
        return found

    def _named_parts(self, owner: Any) -> list[Any]:
        is_class, names = isinstance(owner, type), self.names
        if is_class:
            found = []
        elif self.everything and not isinstance(owner, types.ModuleType):
            found = parts(owner)
        else:
            found = []
            for table in filter(None, _tables(owner)):
                found += map(table.__getitem__, table.keys() & names)
        for namespace, implicit in defining_classes(owner if is_class else type(owner)):
            for name in (*(namespace.keys() & names), *(_OF_A_CLASS if is_class else implicit)):
                if (member := namespace.get(name)) is not None:
                    found.append(_behind(member, None if is_class else owner))
        return found

    def _with_named_attributes(self, modules: list[nn.Module]) -> list[nn.Module]:
        if self.everything or not modules:
            return modules
        names = self.names
        of_class = {
            kind: any(not table.keys().isdisjoint(names) for table, _ in defining_classes(kind))
            for kind in set(map(type, modules))
        }
        if not (any(of_class.values()) or any_has_attribute(modules, names)):
            return []
        return [m for m in modules if of_class[type(m)] or has_attribute(m, names)]


def _tables(owner: Any) -> list[Any]:
    own = getattr(owner, "__dict__", {})
    return [own, *module_tables(owner)] if isinstance(owner, nn.Module) else [own]


def _code_of_call(module: nn.Module) -> list[Any]:
    """The module, its `forward` and its hooks."""
    tables = [vars(module), *(table for table, _ in defining_classes(type(module)))]
    forward = [table["forward"] for table in tables if "forward" in table]
    hooks = [
        hook
        for name in (*FORWARD_HOOKS, *BACKWARD_HOOKS)
        for hook in getattr(module, name).values()
    ]
    return [module, *forward, *hooks]


def _behind(member: Any, instance: Any) -> Any:
    """The function or value that a member of a class stands for."""
    if isinstance(member, property):
        return member.fget
    if isinstance(member, (staticmethod, classmethod)):
        return member.__func__
    if isinstance(member, types.MemberDescriptorType):  # This is a slot, which may be empty.
        return getattr(instance, member.__name__, None)
    return member
