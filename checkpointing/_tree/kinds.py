"""Decides which objects in a nest are opened, and which are passed on as they are."""

import enum
import numbers
import random
import sys
import types
import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from .._torch.objects import is_tensor_container

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
ATOMS = (
    *(numbers.Number, enum.Enum, type, range, slice, frozenset, types.ModuleType),
    *(types.FunctionType, types.BuiltinFunctionType, types.MethodType),
    *(torch.Size, torch.dtype, torch.device, torch.Generator, random.Random),
)

_whole: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class Recipe(NamedTuple):
    """How to make an object, as `__reduce_ex__` describes it."""

    make: Any
    arguments: tuple[Any, ...]
    attributes: Any
    elements: tuple[Any, ...]
    entries: dict[Any, Any]


def is_stateful(value: Any) -> bool:
    """Whether `value` is a generator or has a state dict: preserved in place, never copied."""
    kind = type(value)
    if issubclass(kind, (torch.Generator, random.Random)):
        return True
    if hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict"):
        return True
    numpy = sys.modules.get("numpy.random")
    return bool(numpy) and issubclass(
        kind,
        (numpy.Generator, numpy.RandomState, numpy.BitGenerator),  # type: ignore[union-attr]
    )


def keep_whole(module: nn.Module) -> None:
    """Marks a module that a loop was given, which the body may also know by another name."""
    _whole[id(module)] = module


def recipe_of(item: Any, *, open_modules: bool) -> Recipe | None:
    """None for an object that is not opened.

    With `open_modules`, a module that a step has built around fast weights is opened. It would
    otherwise keep that step's graph.
    """
    if isinstance(item, nn.Module):
        if not open_modules or id(item) in _whole or all(p.is_leaf for p in item.parameters()):
            return None
    elif type(item) is object or (is_stateful(item) and not is_tensor_container(type(item))):
        return None
    try:
        recipe = item.__reduce_ex__(4)
    except Exception:  # Files, locks and generators refuse, each in its own way.
        return None
    if isinstance(recipe, str):
        return None
    fields: tuple[Any, ...] = (*recipe, None, None, None)
    make, arguments, attributes, elements, entries = fields[:5]
    return Recipe(make, arguments, attributes, tuple(elements or ()), dict(entries or ()))
