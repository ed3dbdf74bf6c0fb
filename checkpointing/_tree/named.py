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
from .code import Mentions, defining_classes, mentions_of
from .objects import SKIPPED, WIDEST_CONTAINER, is_library, is_wider, parts

# What lies beyond this limit is not restored. If a replay depends on it, verification refuses.
MOST_OBJECTS = 1000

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
        self, roots: Iterable[Any], called: nn.Module | None = None, limit: int = MOST_OBJECTS
    ) -> None:
        self.names: set[str] = set()
        self.variables: list[Variable] = []
        self.assigned: set[str] = set()
        self.everything = False  # Whether the code can reach attributes without naming them.
        self._met: dict[int, Any] = {}
        self._owners: list[Any] = []  # The objects that are opened by name.
        self._whole: set[int] = set()  # The ids of those of them that have been opened whole.
        self._skipped: list[nn.Module] = []  # Elements that have no attribute of a known name.
        self._read_names = 0  # How many names there were when the owners were last opened.
        self._opened = self._checked = 0  # How many owners and elements there were then.
        self._walk([*roots, *([] if called is None else _code_of_call(called))], limit)
        self.items = list(self._met.values())

    def _walk(self, pending: list[Any], limit: int) -> None:
        """Goes on until it has met that many objects in all, or nothing is new."""
        met, count = self._met, self._read_names
        while pending or count != len(self.names) + self.everything:
            for item in pending:
                if type(item) not in SKIPPED and id(item) not in met:
                    met[id(item)] = item
                    if len(met) >= limit:
                        return
                    pending += self._open(item)
            count, pending = len(self.names) + self.everything, self._newly_named()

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
        items = list(itertools.islice(items, 2 * WIDEST_CONTAINER))  # A dict has keys too.
        are_modules = {issubclass(kind, nn.Module) for kind in set(map(type, items))}
        if True not in are_modules:
            return items
        if False not in are_modules:
            self._skipped += items
            return []
        self._skipped += [item for item in items if issubclass(type(item), nn.Module)]
        return [item for item in items if not issubclass(type(item), nn.Module)]

    def _read(self, function: types.FunctionType) -> list[Any]:
        if (original := compiled_original(function)) is not None:
            self.everything = True  # No hook sees the modules that compiled code calls.
            return [original]
        code, cells = function.__code__, function.__closure__ or ()
        found = [function.__defaults__, function.__kwdefaults__, *function.__dict__.values()]
        found += gc.get_referents(*cells)
        if not is_library(function.__globals__.get("__name__")):
            self.variables += map(Variable, code.co_freevars, cells)
            found += self._read_code(code, function.__globals__)
        elif code.co_varnames[:1] == ("self",):
            self._note(mentions_of(code))
        return found

    def _read_code(self, code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
        """Learns the names that it mentions, and returns the globals among them."""
        self._note(mentions := mentions_of(code))
        self.assigned |= mentions.assigned
        names = [name for name in mentions.globals if name in namespace]
        self.variables += [Variable(name, namespace) for name in names]
        return [namespace[name] for name in names]

    def _note(self, mentions: Mentions) -> None:
        self.names |= mentions.attributes
        self.everything |= mentions.names_everything

    def _named_parts(self, owner: Any) -> list[Any]:
        if issubclass(kind := type(owner), type):
            return self._members(owner, None)
        if self.everything and not issubclass(kind, types.ModuleType):
            is_new = id(owner) not in self._whole
            self._whole.add(id(owner))
            return (parts(owner) if is_new else []) + self._members(kind, owner)
        found: list[Any] = []
        for table in filter(None, _tables(owner)):
            found += map(table.__getitem__, table.keys() & self.names)
        return found + self._members(kind, owner)

    def _members(self, kind: type, instance: Any) -> list[Any]:
        """The named methods and other members of a class. Without an instance it may be called."""
        found = []
        for namespace, implicit in defining_classes(kind):
            unnamed = _OF_A_CLASS if instance is None else implicit
            for name in (*(namespace.keys() & self.names), *unnamed):
                if (member := namespace.get(name)) is not None:
                    found.append(_behind(member, instance))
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
    return [own, *module_tables(owner)] if issubclass(type(owner), nn.Module) else [own]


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
