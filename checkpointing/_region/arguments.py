"""Keeps the tensors that a region was given, for its replay."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._storage import Held, Tier, duplicate
from .._tensors import SMALL, is_plain, is_weight
from .._torch.modes import Hooks
from .._torch.objects import alias, storage_address, version
from .._tree import SCALARS, Structure, flatten

_SIMPLE, _TENSOR = SCALARS | {Tensor}, object()

# The copies that regions hold, by the id of the tensor. Many regions may be given the same one.
_copies: weakref.WeakValueDictionary[int, "Argument"] = weakref.WeakValueDictionary()


class Inputs:
    """What a call was given, without its tensors. A replay gets new containers around those."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._structure: Structure | None = None
        self.values: list[Any] = []  # The leaves that may be generators or modules.
        self._tensors = [item for item in args if type(item) is Tensor]
        are_distinct = len(set(map(id, self._tensors))) == len(self._tensors)
        # Most calls have only distinct tensors and numbers, which are not worth flattening.
        if are_distinct and not kwargs and _SIMPLE.issuperset(map(type, args)):
            self._args = [_TENSOR if type(item) is Tensor else item for item in args]
        else:
            self._tensors, self._structure, _ = flatten((args, kwargs), open_modules=False)
            self.values = self._structure.values()

    def take_arguments(self) -> list["Argument"]:
        tensors, self._tensors = self._tensors, []
        return list(map(Argument, tensors))

    def build(self, tensors: list[Tensor]) -> tuple[Any, dict[str, Any]]:
        if self._structure is not None:
            return self._structure.build(tensors)
        rest = iter(tensors)
        return [next(rest) if item is _TENSOR else item for item in self._args], {}


class Argument:
    """Holds the memory of a tensor, or a copy. A replay gets the caller's own object if it can.

    That object is held weakly. After `h += checkpoint(f)(h)` it would otherwise hold the region.
    """

    _held: Held | None = None
    _packed: tuple[Callable[[Any], Tensor], Any] | None = None  # An unpack hook and its argument.
    is_copy = False
    is_rewound = False  # The function writes to it, so `Writes` restores it for the replay.

    def __init__(self, tensor: Tensor) -> None:
        self.original, self._version = weakref.ref(tensor), version(tensor)
        self._values: Tensor | None = tensor.detach()
        self._flags = tensor.requires_grad, tensor.is_leaf
        self._identity = type(tensor), vars(tensor)
        self.address = storage_address(tensor)

    def settle(
        self, tier: Tier, outer: Hooks | None, *, may_be_updated: Callable[[Tensor], bool]
    ) -> "Argument":
        """The call has returned. Gives what to keep, which other regions may share."""
        values, original = self._values, self.original()
        assert values is not None
        if self.is_rewound or (original is not None and is_weight(original)):
            return self
        if outer is not None:  # The enclosing checkpoint drops it, and computes it again.
            copy = duplicate(values) if may_be_updated(values) else values
            self._packed, self._values = (outer[1], outer[0](copy)), None
            return self
        if not ((is_leaving := tier.offloads(values)) or may_be_updated(values)):
            return self
        shared = _copies.get(id(original))
        if shared is not None and original is not None and shared._stands_for(original, self):
            return shared
        self._held = tier.put([values]) if is_leaving else None
        self._values, self.is_copy = None if is_leaving else duplicate(values), True
        _copies[id(original)] = self
        return self

    @property
    def is_leaf(self) -> bool:
        return self._flags[1]

    @property
    def holds_the_memory(self) -> bool:
        return self._values is not None and not self.is_copy

    def check_unchanged(self) -> None:
        values = self._values
        if values is None or self.is_copy or self.is_rewound or version(values) == self._version:
            return
        raise CheckpointError(
            f"an argument of a checkpoint, of shape {tuple(values.shape)}, has been modified by an "
            "inplace operation, so the call cannot be replayed. Update it out of place or after "
            "backward, or pass a clone."
        )

    def get(self) -> Tensor:
        original = self.original()
        if original is not None and self._is_intact(original):
            if self.is_copy:  # Backward has begun, and needs the room.
                self._values, self._held, self.is_copy = original.detach(), None, False
                _copies.pop(id(original), None)
            return original
        if self._packed is not None:
            values: Tensor | None = self._packed[0](self._packed[1])
        else:
            values = self._held.get()[0] if self._held is not None else self._values
        assert values is not None
        (requires_grad, is_leaf), (kind, attributes) = self._flags, self._identity
        tensor = values.detach().requires_grad_(requires_grad)
        if not is_leaf:  # It may be updated in place.
            tensor = alias(tensor) if is_plain(tensor) else tensor.clone()
        if kind is nn.Parameter:
            tensor.__class__ = kind
        if type(tensor) is kind:  # A wrapper, such as a collective's result, may detach to another.
            vars(tensor).update(attributes | vars(tensor))
        return tensor

    def _is_intact(self, original: Tensor) -> bool:
        """Whether the caller's object is still as the function was given it."""
        flags = original.requires_grad, original.is_leaf
        if version(original) != self._version or flags != self._flags:
            return False
        if storage_address(original) != self.address:
            return is_weight(original)  # Hooks may move a weight, and put it back for backward.
        copy = self._values if self.is_copy else None
        # A write through NumPy or `.data` raises no version. Verification finds one that is missed.
        is_cheap = copy is not None and is_plain(copy) and copy.is_cpu and copy.nbytes <= SMALL
        return not is_cheap or torch.equal(original, copy)  # type: ignore[arg-type]

    def _stands_for(self, original: Tensor, other: "Argument") -> bool:
        is_same = self.original() is original and self._version == other._version
        return is_same and self.is_copy and self._is_intact(original)
