"""What can be read off a function's bytecode: the names that it uses and assigns to."""

import dis
import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import nn

from .objects import MODULE_PLUMBING, is_library

# Code that uses one of these can reach any attribute without naming it.
_NAMES_EVERYTHING = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "state_dict", "load_state_dict", "train", "eval"}
    | {"parameters", "buffers", "modules", "children", "_parameters", "_buffers"}
    | {"named_parameters", "named_buffers", "named_modules", "named_children"}
    | {"functional_call"}
)
_EXCEPT_CLAUSE = frozenset({"CHECK_EXC_MATCH", "JUMP_IF_NOT_EXC_MATCH"})
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__iter__", "__next__", "__enter__")


class Mentions(NamedTuple):
    """What a function, with the functions defined in it, mentions."""

    attributes: frozenset[str]  # This includes its strings, which `getattr` may be given.
    globals: frozenset[str]
    assigned: frozenset[str]  # The outer variables and the globals that it assigns to.
    names_everything: bool


@functools.lru_cache(4096)
def _instructions(code: types.CodeType) -> list[tuple[str, Any, int]]:
    """The name, the argument and the offset of each instruction."""
    return [(step.opname, step.argval, step.offset) for step in dis.get_instructions(code)]


@functools.lru_cache(4096)
def mentions_of(code: types.CodeType) -> Mentions:
    attributes, named, assigned, everything = set(), set(), set(), False
    for opname, argument, _ in _instructions(code):
        if opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            named.add(argument)
        elif opname in ("STORE_DEREF", "STORE_GLOBAL"):
            assigned.add(argument)
        elif dis.opmap[opname] in dis.hasname:
            attributes.add(argument)
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            attributes.add(constant)
        elif isinstance(constant, tuple):
            attributes.update(item for item in constant if isinstance(item, str))
        elif isinstance(constant, types.CodeType):
            inner = mentions_of(constant)
            attributes |= inner.attributes
            named |= inner.globals
            assigned |= inner.assigned
            everything |= inner.names_everything
    return Mentions(
        attributes=frozenset(attributes - MODULE_PLUMBING),
        globals=frozenset(named),
        assigned=frozenset(assigned.difference(code.co_cellvars)),
        names_everything=everything or not _NAMES_EVERYTHING.isdisjoint(attributes | named),
    )


@functools.lru_cache(1024)
def opcodes_of(code: types.CodeType) -> frozenset[str]:
    return frozenset(opname for opname, _, _ in _instructions(code))


def has_an_except_clause(code: types.CodeType) -> bool:
    return not _EXCEPT_CLAUSE.isdisjoint(opcodes_of(code))


@functools.lru_cache(1024)
def imports_of(code: types.CodeType) -> list[str]:
    """The modules that it imports, and their packages."""
    names = [name for opname, name, _ in _instructions(code) if opname == "IMPORT_NAME"]
    return [*names, *(name.partition(".")[0] for name in names)]


@functools.lru_cache(1024)
def assigned_outside(code: types.CodeType) -> str | None:
    """An outer variable or a global that this very function assigns to."""
    for opname, name, _ in _instructions(code):
        if opname == "STORE_GLOBAL" or (opname == "STORE_DEREF" and name in code.co_freevars):
            return str(name)
    return None


@functools.lru_cache(1024)
def assigned_variables(code: types.CodeType) -> frozenset[str]:
    """The closure variables that this very function assigns to."""
    return frozenset(name for opname, name, _ in _instructions(code) if opname == "STORE_DEREF")


def line_with(name: str, codes: Iterable[types.CodeType]) -> str | None:
    """A line that assigns to that name, or else one that mentions it."""
    found = []
    for code in codes:
        lines = {at: line for start, end, line in code.co_lines() for at in range(start, end)}
        for opname, argument, offset in _instructions(code):
            if isinstance(argument, str) and argument == name and lines.get(offset):
                is_read = not opname.startswith("STORE")
                found.append((is_read, f"{code.co_filename}:{lines[offset]}"))
    return min(found, key=lambda pair: pair[0])[1] if found else None


# For each class, the bases by their index. A class that is made for one module must die with it.
_bases: weakref.WeakKeyDictionary[type, list[tuple[int, list[str]]]] = weakref.WeakKeyDictionary()


def defining_classes(kind: type) -> list[tuple[Any, list[str]]]:
    """The live namespaces of the bases of `kind` whose code may use an instance's attributes.

    Those are the user's classes and PyTorch's layers, but not `nn.Module` itself. Each comes with
    the names of its methods that Python calls without the code naming them.
    """
    if (found := _bases.get(kind)) is None:
        found = _bases[kind] = []
        for index, base in enumerate(kind.__mro__):
            if not is_library(base.__module__):
                found.append((index, [name for name in _IMPLICIT if name in vars(base)]))
            elif issubclass(base, nn.Module) and base is not nn.Module:
                found.append((index, []))
    return [(vars(kind.__mro__[index]), implicit) for index, implicit in found]
