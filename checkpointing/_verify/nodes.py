"""What verification reads of an autograd node: its kind, and the constants for its backward.

A constant is a Python value, or a tensor that does not require grad. One that cannot be read safely
is given as `UNKNOWN`, and a step's constants are compared only if both passes could read the same.
"""

import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _native
from .._torch import addresses, node_names
from .._torch.graph import Node, function_of, saved_argument_names, saved_scalar_names, saved_slots
from .._torch.modes import without_function_modes
from .._torch.step_patches import Packed, Unpacking
from .._tree.code import assigned_variables

PACKAGE = __name__.partition(".")[0] + "."
UNKNOWN = ...
_SIMPLE = (int, float, complex, str)
_LONGEST_TUPLE = 16
_HELD_ONCE = [object()]

# The low bits of the word that stands for a kind of node. One of our own nodes sets the first two
# through its attributes `graph_varies` and `inputs_vary`.
GRAPH_VARIES, INPUTS_VARY, UPDATES_A_VIEW, COPIES, CONVOLVES = (1 << bit for bit in range(5))
FLAG_BITS = 5


class Role(enum.IntEnum):
    SAVED = enum.auto()  # Autograd has saved it, so it does not change before backward.
    LIVE = enum.auto()  # Backward reads it as it is by then, in the plain loop too.
    ARGUMENT = enum.auto()  # Compiled code has read it.


@dataclass(slots=True)
class Held:
    """Something to list. If it is a tensor, its holder may use it as a workspace."""

    value: Any
    role: Role
    is_listed = True


NOTHING = Held(None, Role.SAVED)  # It keeps the place of what the other pass may list.


class Kind(NamedTuple):
    word: int
    is_layout: bool  # A trace passes through such a node, since it may be there in one pass only.
    is_cast: bool
    is_function: bool  # If it is a Python Function's, `read_function` gives word and constants.
    updates_a_view: bool
    scalars: Sequence[str]  # The attributes that hold Python values.
    tensors: Sequence[str]  # The attributes that hold saved arguments.


_FUNCTION = Kind(0, False, False, is_function=True, updates_a_view=False, scalars=(), tensors=())
_kinds: dict[Any, Kind] = {}


def kind_of(node: Node) -> Kind:
    if (kind := _kinds.get(type(node))) is not None:
        return kind
    if function_of(node) is not None:
        return _FUNCTION
    if (kind := _kinds.get(node.name())) is None:
        name = node_names.name_of(node)
        kind = _kinds[node.name()] = Kind(
            word_for(name),
            is_layout=node_names.only_changes_layout(name),
            is_cast=node_names.is_cast(name),
            is_function=False,
            updates_a_view=node_names.updates_a_view(name),
            scalars=saved_scalar_names(type(node)),
            tensors=saved_argument_names(type(node)),
        )
        if type(node).__name__ == name:  # Otherwise several C++ classes share one Python class.
            _kinds[type(node)] = kind
    return kind


@functools.lru_cache(1024)
def word_for(name: str) -> int:
    flags = (
        GRAPH_VARIES * node_names.is_compiled(name)
        | UPDATES_A_VIEW * node_names.updates_a_view(name)
        | COPIES * node_names.is_copy(name)
        | CONVOLVES * node_names.is_convolution(name)
    )
    return hash(name) % (1 << 56) << FLAG_BITS | flags


def read_operator(node: Node, kind: Kind) -> list[Any]:
    """The constants of a node of PyTorch's own, or of the one inside a view's update."""
    if kind.updates_a_view:
        if (inner := _native.implementation().node_inside(node)) is None:
            return [UNKNOWN]
        kind = kind_of(node := inner)
        if kind.is_function:
            return read_function(node, True)[1]
    constants = [getattr(node, name) for name in kind.scalars]
    for name in kind.tensors:
        for slot in saved_slots(node, name):
            if slot.unpack_hook is not None:
                constants += in_slot(slot)
            elif (tensor := slot.data) is not None and not getattr(tensor, "requires_grad", False):
                constants.append(tensor)
    return constants


def in_slot(slot: Any) -> list[Any]:
    """What autograd was given to save there, if it may be a constant. This runs no unpack hook."""
    if slot.unpack_hook is None:
        return [slot.data]
    if not isinstance(slot.unpack_hook, Unpacking):
        return [UNKNOWN]
    return [packed.note] if type(packed := slot.data) is Packed else []


def read_function(node: Node, reads_constants: bool) -> tuple[int, list[Any]]:
    """The word and the constants of a Python Function's node."""
    attributes = vars(node)
    word = (
        word_for(type(node).__name__)
        | GRAPH_VARIES * attributes.get("graph_varies", False)
        | INPUTS_VARY * attributes.get("inputs_vary", False)
    )
    if word & (GRAPH_VARIES | INPUTS_VARY) or not reads_constants:
        return word, []
    constants: list[Any] = []
    for slot in saved_slots(node, "_raw_saved_tensors"):
        # Each slot is listed, since a saved result looks like a constant unless a hook has seen it.
        saved = next(iter(in_slot(slot)), None)
        with without_function_modes():
            is_constant = saved is not None and not getattr(saved, "requires_grad", False)
        held = Held(saved, Role.SAVED) if is_constant else NOTHING
        constants.append(UNKNOWN if saved is UNKNOWN else held)
    for value in attributes.values():
        constants += constants_in(value, functools.partial(addresses.is_on, node))
    return word, constants


def constants_in(item: Any, is_address: Callable[[int], bool], depth: int = 3) -> list[Any]:
    """The tensors and the immutable values in an attribute of a node, or in a hook.

    Backward reads a mutable object when it runs, in the plain loop too, so that is no constant.
    Nor is an address, so an integer that may be one is listed, where either pass can leave it out.
    """
    if type(item) is int and item >= addresses.LOWEST:
        return [NOTHING if is_address(item) else Held(item, Role.SAVED)]
    if isinstance(item, _SIMPLE):
        return [item]
    if isinstance(item, Tensor):
        return [Held(item, Role.LIVE)]
    if isinstance(item, enum.Enum):
        return [item.name]
    parts: Iterable[Any] = ()
    if type(item) in (tuple, torch.Size) and len(item) <= _LONGEST_TUPLE:
        parts = item
    elif isinstance(item, functools.partial):
        parts = item.func, *item.args, *item.keywords.values()
    elif isinstance(item, types.BuiltinFunctionType):
        parts = [item.__name__]
    elif isinstance(item, (types.FunctionType, types.MethodType)):
        parts = _parts_of_function(getattr(item, "__func__", item))
    return [c for part in parts for c in constants_in(part, is_address, depth - 1)] if depth else []


def _parts_of_function(function: Any) -> list[Any]:
    if not isinstance(function, types.FunctionType):
        return []
    code, cells = function.__code__, list(function.__closure__ or ())
    parts = [code.co_name, code.co_firstlineno, *(function.__defaults__ or ())]
    parts += (function.__kwdefaults__ or {}).values()
    # A variable is a constant once no other code can assign it, and if the function does not.
    for name, is_shared, cell in zip(code.co_freevars, _are_shared(cells), cells):
        if not is_shared and name not in assigned_variables(code):
            try:
                parts.append(cell.cell_contents)
            except ValueError:
                continue
    return parts


def _are_shared(items: list[Any]) -> list[bool]:
    """Whether each has more than one holder besides that list."""
    *counts, held_once = map(sys.getrefcount, [*items, _HELD_ONCE[0]])
    return [count - 1 > held_once for count in counts]
