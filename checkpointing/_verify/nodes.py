"""What verification reads of an autograd node: its kind, and the constants for its backward.

A constant is a Python value, or a tensor that does not require grad. One that cannot be read safely
is given as `UNKNOWN`, and a step's constants are compared only if both passes could read the same.
"""

import enum
import functools
import sys
import types
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import node_names
from .._torch.functorch import is_wrapped, layers
from .._torch.graph import (
    Node,
    function_of,
    saved_argument_names,
    saved_scalar_names,
    saved_slots,
    unpacked,
)
from .._torch.modes import without_function_modes
from .._torch.objects import version
from .._tree.code import assigned_variables

UNKNOWN = ...
_SIMPLE = (int, float, complex, str)
_LONGEST_TUPLE = 16
_ADDRESSES = range(1 << 32, 1 << 48, 8)
_HELD_ONCE = [object()]

# The low bits of the word that stands for a kind of node. One of our own nodes sets the first two
# through its attributes `graph_varies` and `inputs_vary`.
GRAPH_VARIES, INPUTS_VARY, UPDATES_A_VIEW, COPIES, CONVOLVES = (1 << bit for bit in range(5))
FLAG_BITS = 5


class Kind(NamedTuple):
    word: int
    is_layout: bool  # A trace passes through such a node, since it may be there in one pass only.
    is_cast: bool
    is_function: bool  # If it is a Python Function's, `read_function` gives word and constants.
    scalars: Sequence[str]  # The attributes that hold Python values.
    tensors: Sequence[str]  # The attributes that hold saved arguments.


_FUNCTION = Kind(0, is_layout=False, is_cast=False, is_function=True, scalars=(), tensors=())
_kinds: dict[str, Kind] = {}


def kind_of(node: Node) -> Kind:
    if function_of(node) is not None:
        return _FUNCTION
    # Several C++ classes may share one Python class, so the key is the name.
    if (kind := _kinds.get(node.name())) is None:
        name = node_names.name_of(node)
        kind = _kinds[node.name()] = Kind(
            word_for(name),
            is_layout=node_names.only_changes_layout(name),
            is_cast=node_names.is_cast(name),
            is_function=False,
            scalars=saved_scalar_names(type(node)),
            tensors=saved_argument_names(type(node)),
        )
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
    """The constants of a node of PyTorch's own, and its saved arguments that require grad."""
    slots = [slot for name in kind.tensors for slot in saved_slots(node, name)]
    return [
        *(unpacked(slot, UNKNOWN) for slot in slots),
        *(getattr(node, name) for name in kind.scalars),
    ]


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
    with without_function_modes():
        for slot in saved_slots(node, "_raw_saved_tensors"):
            constants += _kept_by_a_function([unpacked(slot, UNKNOWN)], is_attribute=False)
        for name in attributes:
            if type(attributes[name]) in _SIMPLE:
                constants.append(_unless_an_address(attributes[name]))
            else:
                constants += _kept_by_a_function([attributes[name]], is_attribute=True)
    return word, constants


def _unless_an_address(value: Any) -> Any:
    """An `id` or a pointer, which libraries keep as a key, differs in every pass."""
    return "an address" if type(value) is int and value in _ADDRESSES else value


def _kept_by_a_function(holder: list[Any], *, is_attribute: bool) -> list[Any]:
    """The constants in the one item of `holder`. The caller has no other reference to it."""
    if not isinstance(holder[0], Tensor):
        return constants_in(holder[0])
    if holder[0].requires_grad:
        return []
    # A tensor that only the node holds may be a workspace with uninitialised parts. Under
    # `torch.func` the node holds a wrapper, and others hold what is inside.
    is_shared = are_shared(holder)[0] or (
        is_wrapped(holder[0]) and are_shared(layers(holder[0])[-1:])[0]
    )
    # An attribute that has been written to may be where the backward collects a gradient.
    is_written = is_attribute and version(holder[0])
    return holder if (is_shared or holder[0].numel() == 1) and not is_written else [UNKNOWN]


def constants_in(item: Any, depth: int = 3) -> list[Any]:
    """The immutable values in an attribute of a node, or in a hook.

    Backward reads a mutable object when it runs, in the plain loop too, so that is no constant.
    """
    if item is UNKNOWN or isinstance(item, _SIMPLE):
        return [_unless_an_address(item)]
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
    return [value for part in parts for value in constants_in(part, depth - 1)] if depth else []


def _parts_of_function(function: Any) -> list[Any]:
    if not isinstance(function, types.FunctionType):
        return []
    code, cells = function.__code__, list(function.__closure__ or ())
    parts = [code.co_name, code.co_firstlineno, *(function.__defaults__ or ())]
    parts += (function.__kwdefaults__ or {}).values()
    # A variable is a constant once no other code can assign it, and if the function does not.
    for name, is_shared, cell in zip(code.co_freevars, are_shared(cells), cells):
        if not is_shared and name not in assigned_variables(code):
            try:
                parts.append(cell.cell_contents)
            except ValueError:
                continue
    return parts


def are_shared(items: list[Any]) -> list[bool]:
    """Whether each has more than one holder besides that list."""
    *counts, held_once = map(sys.getrefcount, [*items, _HELD_ONCE[0]])
    return [count - 1 > held_once for count in counts]
