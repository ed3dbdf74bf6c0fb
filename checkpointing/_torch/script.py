"""Swaps the tensors that TorchScript is given, or finds in a module. No function mode sees those.

The patch is installed only while it is needed, and passes other threads' calls on unchanged. It can
go once TorchScript consults function modes.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from .step_patches import script_calls

Swap = Callable[[Any], Any]
Module = Any  # This is the C++ object behind a `torch.jit.ScriptModule`.

_native: Any = torch._C


def _swapped(table: Mapping[int, Tensor], item: Any) -> Any:
    """Returns `item` itself if nothing in it is swapped."""
    if isinstance(item, (tuple, list)):
        parts = [_swapped(table, part) for part in item]
        if all(new is old for new, old in zip(parts, item)):
            return item
        return getattr(type(item), "_make", type(item))(parts)
    if isinstance(item, dict):
        values = list(item.values())
        parts = _swapped(table, values)
        return item if parts is values else dict(zip(item, parts))
    return table.get(id(item), item)


class _Copies:
    """Shallow copies of the modules that hold a swapped tensor, and of the modules around those.

    The modules themselves stay as they are, since another thread may be running them.
    """

    def __init__(self, swap: Swap) -> None:
        self._swap = swap
        self._made: list[tuple[Module, Module, dict[str, Any]]] = []

    def of(self, module: Module) -> Module:
        children, attributes = dict(_native.ModuleDict(module).items()), _attributes(module)
        changes = {name: self.of(child) for name, child in children.items()}
        changes |= {name: self._swap(value) for name, value in attributes.items()}
        before = children | attributes
        changes = {name: value for name, value in changes.items() if value is not before[name]}
        if not changes:
            return module
        made = copy.copy(module)
        for name, value in changes.items():
            made.setattr(name, value)
        self._made.append((module, made, attributes | changes))
        return made

    def write_back(self) -> None:
        """Gives each module the attributes that the script has assigned in its copy."""
        for module, made, before in self._made:
            for name, value in _attributes(made).items():
                if not _is_same(value, before[name]):
                    module.setattr(name, value)


def _is_module(owner: Module) -> bool:
    """The owner of a method may be any object of a C++ class. Only a module lists attributes."""
    try:
        _attributes(owner)
    except RuntimeError:
        return False
    return True


def _attributes(module: Module) -> dict[str, Any]:
    """Its own parameters, buffers and other attributes, without its submodules."""
    pairs = _native._jit_debug_module_iterators(module)["named_attributes"]
    return {name: value for name, value in pairs if not isinstance(value, _native.ScriptObject)}


def _is_same(one: Any, other: Any) -> bool:
    """TorchScript makes a new Python object for each value that is not a tensor."""
    if isinstance(one, dict) and isinstance(other, dict):
        return _is_same(list(one.items()), list(other.items()))
    if isinstance(one, (tuple, list)) and isinstance(other, (tuple, list)):
        return len(one) == len(other) and all(map(_is_same, one, other))
    if isinstance(one, Tensor) or isinstance(other, Tensor):
        return one is other
    return bool(one == other)


def _call(swap: Swap, native: Callable[..., Any], callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    copies = _Copies(swap)
    if isinstance(callee, _native.ScriptMethod) and _is_module(callee.owner):
        callee = copies.of(callee.owner)._get_method(callee.name)
    try:
        return native(callee, *swap(args), **swap(kwargs))
    finally:
        copies.write_back()


def rewriting_script_calls(table: Mapping[int, Tensor]) -> contextlib.AbstractContextManager[None]:
    """Has this thread's TorchScript use the tensors of `table`, which is keyed by others' ids."""
    from .dispatch import hidden_from_dynamo

    hidden_from_dynamo(_call)
    return script_calls.listening(functools.partial(_call, functools.partial(_swapped, table)))
