"""Copies of what the region reads from memory that can change without an operator of its own.

NumPy can write at any time to memory that it shares, another thread can update an input, and the
program can update one after the region. Copying everything would double the inputs, so the copies
are limited, and what has none is checked by its version and by verification.
"""

import collections
import weakref
from collections.abc import Hashable

import torch
from torch import Tensor

from .._storage import duplicate
from .._tensors import SMALL, is_weight
from .._torch.objects import owners_of, version, version_alias_below_autograd
from . import errors, reasons
from .budget import Budget
from .stored import StoredValue
from .usage import Counted, Usage

_ROOM_FOR_INPUTS = 1 << 20  # Small inputs have this much, and other inputs as much again.
_LARGEST_SNAPSHOT = 1 << 24
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class InputCopies:
    """Copies the inputs that are read first, while there is room."""

    def __init__(self, budget: Budget) -> None:
        # The keys say whether the inputs are small.
        self._used = {True: 0, False: 0}
        self._room = {True: _ROOM_FOR_INPUTS, False: budget.allowance(_ROOM_FOR_INPUTS)}

    def consider(self, stored: StoredValue, *, is_read_whole: bool) -> None:
        is_small = stored.nbytes <= SMALL and not stored.is_weight
        # Autograd itself refuses the update of a weight matrix, and a data set is read in parts.
        is_worthwhile = stored.nbytes <= SMALL or (is_read_whole and not stored.is_weight)
        if is_worthwhile and self._used[is_small] + stored.nbytes <= self._room[is_small]:
            stored.copy_in_case()
            self._add(is_small, stored.nbytes)
            weakref.finalize(stored, self._add, is_small, -stored.nbytes)

    def _add(self, is_small: bool, nbytes: int) -> None:
        self._used[is_small] += nbytes


class Snapshot:
    """Stands in the record for one window on shared memory, as it was when it was read."""

    is_held = True

    def __init__(self, source: Tensor, usage: Usage) -> None:
        self._usage = usage
        self._source: Tensor | None = source.detach()
        self._version_alias, self._version = version_alias_below_autograd(source), version(source)
        self._copy: Tensor | None = duplicate(self._source)
        self._counted: Counted | None = None
        self.nbytes = self._copy.untyped_storage().nbytes()
        usage.counts.count(self._copy)

    def is_copy(self, tensor: Tensor) -> bool:
        return tensor is self._copy

    def is_current(self) -> bool:
        assert self._source is not None and self._copy is not None
        return torch.equal(_bits(self._copy), _bits(self._source))

    def is_only_for_replay(self) -> bool:
        """Whether it has changed, or no other tensor is on its memory. An array may still be."""
        return self._source is None or owners_of(self._source.untyped_storage()) == 1

    def retire(self) -> None:
        """Keeps only the source if that is unchanged, and otherwise only the copy."""
        if self.is_current():
            self._copy, self._version = None, version(self._version_alias)
        else:
            self._source, self._counted = None, Counted(self._usage, self.nbytes, reasons.FOREIGN)

    def get(self) -> Tensor:
        if self._copy is not None:
            return self._copy
        if version(self._version_alias) != self._version:
            raise errors.updated(self.nbytes)
        assert self._source is not None
        return duplicate(self._source)

    def copy(self) -> None:
        """The program never sees the copy, so it writes to none."""


class Snapshots:
    """The snapshots that were used last, which are compared with their sources at each read."""

    def __init__(self, usage: Usage, budget: Budget) -> None:
        self._usage, self._nbytes, self._room = usage, 0, budget.allowance(_ROOM_FOR_INPUTS)
        self._recent: collections.OrderedDict[Hashable, Snapshot] = collections.OrderedDict()

    def take(self, tensor: Tensor) -> Snapshot | None:
        if not tensor.is_cpu or tensor.nbytes > (SMALL if is_weight(tensor) else _LARGEST_SNAPSHOT):
            return None
        place = id(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape, tensor.stride()
        key = *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
        if key in self._recent and not self._recent[key].is_current():
            self._retire(key)
        if key not in self._recent:
            self._recent[key] = Snapshot(tensor, self._usage)
            self._nbytes += self._recent[key].nbytes
        self._recent.move_to_end(key)
        # There is room for a few buffers of the largest size, such as a batch and its targets.
        self._room = max(self._room, 3 * self._recent[key].nbytes)
        while self._nbytes > self._room:
            self._retire(next(iter(self._recent)))
        return self._recent[key]

    def clear(self) -> None:
        self._recent.clear()

    def _retire(self, key: Hashable) -> None:
        snapshot = self._recent.pop(key)
        self._nbytes -= snapshot.nbytes
        snapshot.retire()


def _bits(tensor: Tensor) -> Tensor:
    """A NaN does not equal itself, but its bits do."""
    is_real = tensor.is_floating_point() and not tensor.is_neg()
    return tensor.view(_BITS[tensor.element_size()]) if is_real else tensor
