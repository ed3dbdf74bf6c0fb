"""Indexing by a counter, which may be a symbol or an integer tensor without dimensions.

Eager PyTorch reads such an index and takes a view. A kernel gathers a copy instead.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._tensors import is_plain
from .symbols import Symbol

Key = tuple[Any, ...]

_INDEX_TYPES = (torch.int64, torch.int32, torch.int16, torch.int8)


def as_key(key: Any) -> Key:
    return key if type(key) is tuple else (key,)


def is_tensor_counter(entry: Any) -> bool:
    return is_plain(entry) and entry.dim() == 0 and entry.dtype in _INDEX_TYPES


def has_counter(key: Key) -> bool:
    return any(_symbol_in(entry) is not None or is_tensor_counter(entry) for entry in key)


def gather(tensor: Tensor, key: Key) -> Tensor:
    """A copy of `tensor[key]`."""
    while has_counter(key):
        dim, index, key = _resolve_first(tensor, key)
        tensor = tensor.index_select(dim, index)
    return tensor[key]


def scatter(tensor: Tensor, key: Key, value: Any) -> None:
    """Does `tensor[key] = value`."""
    if not has_counter(key):
        tensor[key] = value.like(tensor) if type(value) is Symbol else value
        return
    dim, index, key = _resolve_first(tensor, key)
    part = tensor.index_select(dim, index)
    scatter(part, key, value)
    tensor.index_copy_(dim, index, part)


def _symbol_in(entry: Any) -> Symbol | None:
    parts = (entry.start, entry.stop, entry.step) if type(entry) is slice else (entry,)
    return next((part for part in parts if type(part) is Symbol), None)


def _resolve_first(tensor: Tensor, key: Key) -> tuple[int, Tensor, Key]:
    """The dimension and the indices that the first counter selects, and the key for the result."""
    place = next(place for place, entry in enumerate(key) if has_counter((entry,)))
    if any(entry is Ellipsis for entry in key[:place]):
        dim = tensor.dim() - sum(map(_dimensions, key[place:]))
    else:
        dim = sum(map(_dimensions, key[:place]))
    entry, size, device = key[place], tensor.shape[dim], tensor.device
    if (symbol := _symbol_in(entry)) is None:
        index = entry.to(device, torch.int64).reshape(1)
    elif type(entry) is slice:
        apply: Callable[..., Symbol] = symbol.formulas.apply
        chosen = apply(_range, size, entry.start, entry.stop, entry.step)
        count, step = apply(_extent, chosen).fixed("in a slice whose length changes")
        first = symbol.formulas.feed(
            apply(operator.attrgetter("start"), chosen), torch.int64, device
        )
        index = torch.arange(count, device=device) * step + first
    else:
        checked = symbol.formulas.apply(_in_bounds, symbol, size)
        index = symbol.formulas.feed(checked, torch.int64, device).reshape(1)
    rest = (*key[:place], slice(None) if type(entry) is slice else 0, *key[place + 1 :])
    return dim, torch.where(index < 0, index + size, index), rest


def _in_bounds(index: int, size: int) -> int:
    if not -size <= operator.index(index) < size:
        raise IndexError(f"index {index} is out of bounds for a dimension with size {size}")
    return operator.index(index)


def _range(size: int, *bounds: int | None) -> range:
    return range(size)[slice(*bounds)]


def _extent(chosen: range) -> tuple[int, int]:
    return len(chosen), chosen.step


def _dimensions(entry: Any) -> int:
    """How many dimensions of a tensor that entry of a key stands for."""
    if entry is None or entry is Ellipsis or type(entry) is bool:
        return 0
    is_mask = isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)
    return entry.dim() if is_mask else 1


class Gathered:
    """Finds out whether it matters that a gathered tensor is a copy and not a view.

    It does if one of the two is written to, and the other is read afterwards.
    """

    def __init__(self) -> None:
        # For the storage of each copy: that of its source, the copy itself, and its key.
        self._sources: dict[Any, tuple[Any, Tensor, Key]] = {}
        self._stale: set[Any] = set()  # The copies that have missed a write.
        self._written: set[Any] = set()  # The copies with a write that their source has missed.

    def add(self, copy: Tensor, source: Tensor, key: Key) -> None:
        self._sources[_storage(copy)] = _storage(source), copy, key

    def note_write(self, tensor: Tensor) -> None:
        """Any two copies of one tensor may be of the same elements in some step."""
        line = self._with_sources(_storage(tensor))
        for copy in self._sources:
            if copy is line[0]:
                self._written.add(copy)
            elif copy not in line and self._with_sources(copy)[-1] is line[-1]:
                self._stale.add(copy)

    def note_assignment(self, tensor: Tensor, key: Key, value: Any) -> None:
        """`tensor[key] += ...` writes to the copy, and then puts it back where it came from."""
        for storage, (source, copy, its_key) in self._sources.items():
            is_same_key = len(key) == len(its_key) and all(map(operator.is_, key, its_key))
            if value is copy and is_same_key and source is _storage(tensor):
                self._written.discard(storage)

    def is_stale(self, tensor: Tensor) -> bool:
        if not (self._stale or self._written) or not is_plain(tensor):
            return False
        storage = _storage(tensor)
        behind = (self._with_sources(copy)[1:] for copy in self._written)
        return storage in self._stale or any(storage in sources for sources in behind)

    @property
    def misses_a_write(self) -> bool:
        return bool(self._written)

    def _with_sources(self, storage: Any) -> list[Any]:
        line = [storage]
        while line[-1] in self._sources:
            line.append(self._sources[line[-1]][0])
        return line


def _storage(tensor: Tensor) -> Any:
    return torch.func.debug_unwrap(tensor).untyped_storage()
