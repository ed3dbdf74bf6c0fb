"""What can be read off a function's bytecode: which names it uses, and whether it may write."""

import dis
import functools
import types
import weakref
from typing import Any, NamedTuple

from torch import nn

from .objects import MODULE_PLUMBING, is_library

# Through these, a write to a tensor does not raise its version.
_SILENT = frozenset({"data", "numpy", "data_ptr"})
_WRITING_OPCODES = ("STORE_SUBSCR", "STORE_SLICE", "INPLACE_")
_WRITING_KEYWORDS = frozenset({"out", "inplace"})
# Code that uses one of these can reach any attribute without naming it.
_NAMES_EVERYTHING = frozenset(
    {"getattr", "setattr", "vars", "__dict__", "state_dict", "load_state_dict", "train", "eval"}
    | {"parameters", "buffers", "modules", "children", "_parameters", "_buffers"}
    | {"named_parameters", "named_buffers", "named_modules", "named_children"}
    | {"functional_call"}
)
_IMPLICIT = ("__call__", "__getitem__", "__getattr__", "__iter__", "__next__", "__enter__")


class Mentions(NamedTuple):
    """What a function, with the functions defined in it, mentions."""

    attributes: frozenset[str]  # This includes its strings, which `getattr` may be given.
    globals: frozenset[str]
    assigned: frozenset[str]  # The outer variables and the globals that it assigns to.
    may_write: bool  # Whether it has anything that could be an in-place update.
    may_write_silently: bool
    names_everything: bool


@functools.lru_cache(4096)
def mentions_of(code: types.CodeType) -> Mentions:
    attributes, named, assigned, writes = set(), set(), set(), False
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            named.add(step.argval)
        elif step.opname in ("STORE_DEREF", "STORE_GLOBAL"):
            assigned.add(step.argval)
        elif step.opcode in dis.hasname:
            attributes.add(step.argval)
        augmented = step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        writes |= augmented or step.opname.startswith(_WRITING_OPCODES)
    silently = not _SILENT.isdisjoint(attributes)
    writes |= silently or any(
        name.endswith("_") and not name.startswith("_") for name in attributes
    )
    everything = False
    for constant in code.co_consts:
        if isinstance(constant, str) and constant.isidentifier():
            attributes.add(constant)
        elif isinstance(constant, tuple):
            strings = {item for item in constant if isinstance(item, str)}
            attributes |= strings
            writes |= not _WRITING_KEYWORDS.isdisjoint(strings)
        elif isinstance(constant, types.CodeType):
            inner = mentions_of(constant)
            attributes |= inner.attributes
            named |= inner.globals
            assigned |= inner.assigned
            everything |= inner.names_everything
            writes, silently = writes | inner.may_write, silently | inner.may_write_silently
    everything |= not _NAMES_EVERYTHING.isdisjoint(attributes | named)
    names = frozenset(attributes - MODULE_PLUMBING), frozenset(named)
    return Mentions(
        *names, frozenset(assigned.difference(code.co_cellvars)), writes, silently, everything
    )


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
