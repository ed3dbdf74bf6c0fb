"""Stores the values that replays start from, when an operator first needs one."""

import math
import weakref
from typing import TYPE_CHECKING

from torch import Tensor

from .._storage import Tier
from .._tensors import SMALL
from .._torch.objects import base_of
from . import reasons
from .blocks import Blocks
from .budget import Budget
from .snapshots import InputCopies, Snapshot, Snapshots
from .stored import StoredValue
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Value


class Storer:
    """`base` is always the whole storage of the program's `tensor`."""

    def __init__(self, usage: Usage, budget: Budget, blocks: Blocks, tier: Tier) -> None:
        self._usage, self._budget, self._blocks, self._tier = usage, budget, blocks, tier
        self._input_copies, self._snapshots = InputCopies(budget), Snapshots(usage, budget)
        self._replays_nothing = budget.limit == math.inf
        self._latest_snapshot: Snapshot | None = None
        self._stored: weakref.WeakSet[StoredValue] = weakref.WeakSet()

    def snapshot(self, tensor: Tensor) -> Tensor | None:
        snapshot = self._latest_snapshot = self._snapshots.take(tensor)
        return None if snapshot is None else snapshot.get()

    def store(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        snapshot, self._latest_snapshot = self._latest_snapshot, None
        if snapshot is not None and snapshot.is_copy(tensor):
            value.stored = snapshot
            self._pin(snapshot)
        elif value.why_kept is None:
            self._store_state(value, tensor, base)
        else:
            self._store_input(value, tensor, base)

    def share(self, value: "Value", tensor: Tensor, base: Tensor) -> StoredValue:
        stored = value.stored = StoredValue(value, tensor, base, self._usage)
        self._stored.add(stored)
        return stored

    def insert_cut(
        self, position: int, running_total: int, state: list[tuple["Value", Tensor]]
    ) -> None:
        """A replay has computed that state again."""
        for value, base in state:
            if value.stored is None or not value.stored.is_held:
                value.stored = StoredValue(value, base, base, self._usage)
                value.stored.offload(self._tier)
        self._blocks.insert(position, running_total, [value.stored for value, _ in state])

    def close(self) -> None:
        """The region ends, so later writes go unseen. What the program may write to is copied."""
        self._snapshots.clear()
        if self._replays_nothing:
            return
        for stored in [stored for stored in self._stored if stored.is_in_use]:
            if stored.why_kept is None:
                stored.copy_in_case()
            elif stored.nbytes <= SMALL:
                self._input_copies.consider(stored, is_read_whole=True)

    def _store_input(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        stored, is_read_whole = self.share(value, tensor, base), tensor.nbytes >= value.nbytes
        if stored.is_weight:
            leaf = base_of(tensor)
            if leaf.requires_grad and leaf.is_leaf and leaf.grad is None:
                self._budget.note_new_gradient(leaf.nbytes)
        else:
            self._pin(stored, is_new=is_read_whole or value.why_kept != reasons.INPUT)
        if value.why_kept == reasons.INPUT:
            self._input_copies.consider(stored, is_read_whole=is_read_whole)

    def _pin(self, stored: StoredValue | Snapshot, *, is_new: bool = True) -> None:
        """A data set that is read in parts is not new, and does not hasten the block's end."""
        self._blocks.cuts[-1].pinned.append(weakref.ref(stored))
        self._blocks.note_needed(stored.nbytes * is_new, is_state=False)

    def _store_state(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        blocks, stored = self._blocks, value.stored
        if self._replays_nothing:
            return
        if stored is None or not stored.is_held:
            stored = self.share(value, tensor, base)
            blocks.note_needed(value.nbytes, is_state=True)
            stored.offload(self._tier)
        elif not stored.is_on_device and stored.last_cut < blocks.cuts[-1].position:
            stored.share(tensor, base)  # It is loop-invariant, and would cross the bus every block.
        blocks.add_to_cuts(value, stored)
