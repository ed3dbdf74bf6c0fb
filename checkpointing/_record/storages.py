"""Follows each storage from version to version, and stores the values that replays will need."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .._storage import duplicate
from .._tensors import SMALL
from .._torch.objects import base_of, version, version_witness_below_autograd
from .placement import Placement
from .values import BEHIND_THE_DISPATCHER, INPUT, Memory, StoredValue, Value, nothing, whole

_MOST_COPIED_AT_THE_END = 1 << 20
_CLOSED = Value(0)  # The value of a memory that is no longer followed.


class Storages:
    """The `Memory` of every live storage that the recorder has met, keyed by the storage's id."""

    def __init__(self, placement: Placement) -> None:
        self.memories: dict[int, Memory] = {}
        self.stored_bytes = 0  # The bytes that have been stored or kept since the latest cut.
        self._placement = placement
        self._recent: list[Memory] = []  # Those whose values may refer to an operation.
        self._compact_at = 1024
        memories = self.memories

        def forget(memory: Any) -> None:
            memory.value, memory.snapshot = _CLOSED, None
            memories.pop(memory.key, None)

        self._forget = forget

    def meet(
        self, storage: torch.UntypedStorage, value: Value, writes: int | None = None
    ) -> Memory:
        memory = self.memories[id(storage)] = Memory(storage, self._forget)
        memory.key, memory.value, memory.writes = id(storage), value, writes
        memory.saved = memory.owner = nothing
        memory.snapshot = None
        memory.unwritten, memory.was_read = 0, False
        if value.operation is not None:
            self._recent.append(memory)
        return memory

    def of(self, storage: torch.UntypedStorage) -> Memory:
        return self.memories.get(id(storage)) or self.meet(
            storage, Value(storage.nbytes(), why_kept=INPUT)
        )

    def check(self, tensor: Tensor, memory: Memory) -> None:
        """Gives `memory` a new value if something may have written to it without an operator."""
        if memory.writes is not None and version(tensor) > memory.writes:
            memory.writes = version(tensor)
        elif not memory.unwritten and (
            memory.value.why_kept or tensor.untyped_storage().resizable()
        ):
            return
        self.before_write(memory)
        self.replace(memory, Value(memory.value.nbytes, why_kept=BEHIND_THE_DISPATCHER))
        memory.unwritten = 0

    def replace(self, memory: Memory, value: Value) -> None:
        """`memory` has been written to. What autograd has saved follows, as it would plainly."""
        memory.value = value
        if value.operation is not None:
            self._recent.append(memory)
        if (saved := memory.saved()) is not None and (storage := memory()) is not None:
            saved.value, saved.sketch, saved.stored, saved.own_stored = value, None, nothing, None
            if value.why_kept is not None:
                saved.keep(whole(storage, torch.uint8), value.why_kept)

    def before_write(self, memory: Memory) -> None:
        if (stored := memory.value.held()) is not None:
            stored.copy()

    def store(self, tensor: Tensor, memory: Memory) -> StoredValue:
        """Stores the present value of `memory`, which was made before the latest cut or outside."""
        value, placement = memory.value, self._placement
        if (stored := value.held()) is None:
            base = whole(tensor.untyped_storage(), tensor.dtype)
            saved = memory.saved()
            is_counted = saved is not None and saved.why_kept is not None
            stored = StoredValue(
                value, base, placement.tier, placement.usage, is_counted=is_counted
            )
            memory.owner = weakref.ref(base_of(tensor))
            if stored.shares_memory:
                stored.witness = version_witness_below_autograd(tensor)
            self.stored_bytes += value.nbytes
            value.last_cut = value.position
            if saved is not None:
                saved.stored = value.stored
        if value.operation is not None and placement.merges:
            for cut in reversed(placement.cuts):  # Every cut that it crosses needs it.
                if cut.position <= value.last_cut:
                    break
                cut.add(stored)
            value.last_cut = placement.cuts[-1].position
        return stored

    def snapshot(self, tensor: Tensor, memory: Memory) -> Tensor:
        """A copy of a tensor that NumPy can change at any time, unless that would double much."""
        why = memory.value.why_kept
        if why in (INPUT, BEHIND_THE_DISPATCHER) and tensor.nbytes > SMALL:
            return tensor
        if why == BEHIND_THE_DISPATCHER and memory.saved() is not None:
            return tensor
        copy = memory.snapshot
        if copy is None or not _is_copy_of(copy, tensor):
            copy = memory.snapshot = duplicate(tensor.detach())
            storage = copy.untyped_storage()
            self.meet(storage, Value(storage.nbytes(), why_kept=BEHIND_THE_DISPATCHER))
        return copy

    def end_block(self, *, sever: bool) -> None:
        """With `sever`, later operations cannot reach earlier ones, which may then be freed."""
        self.stored_bytes = 0
        if sever:
            recent, self._recent = self._recent, []
            for memory in recent:
                if memory() is not None and memory.value.operation is not None:
                    old = memory.value
                    memory.value = Value(old.nbytes)
                    memory.value.last_read, memory.value.stored = old.last_read, old.stored
        elif len(self._recent) >= self._compact_at:
            self._recent = list({id(m): m for m in self._recent if m() is not None}.values())
            self._compact_at = 1024 + 2 * len(self._recent)

    def close(self) -> None:
        """The region ends, so later writes go unseen. Shared values are copied or watched."""
        room = _MOST_COPIED_AT_THE_END
        for memory in list(self.memories.values()):
            stored = memory.value.held() if memory() is not None else None
            if stored is None or not stored.shares_memory:
                continue
            owner = memory.owner()
            is_weight = owner is not None and owner.requires_grad and owner.is_leaf
            if stored.why_kept is None and owner is not None:  # The program may go on with it.
                stored.copy()
            elif (
                stored.why_kept is not None and stored.nbytes <= min(SMALL, room) and not is_weight
            ):
                room -= stored.nbytes
                stored.copy()
            else:
                stored.watch()
        for memory in list(self.memories.values()):
            memory.value, memory.snapshot = _CLOSED, None
        self.memories.clear()
        self._recent = []


def _is_copy_of(copy: Tensor, tensor: Tensor) -> bool:
    alike = copy.dtype == tensor.dtype and copy.stride() == tensor.stride()
    return alike and tensor.is_cpu and torch.equal(copy, tensor)
