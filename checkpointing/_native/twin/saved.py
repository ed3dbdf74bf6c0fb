"""What autograd has saved, and how its memory is dropped.

The invariant that makes this exact: the tape holds the very tensor that autograd would hold, and
drops a storage only when nothing else refers to it.
"""

import collections
import ctypes
import dataclasses
import enum
import sys
import weakref
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._operators import Operator
from ..._tensors import storage_behind, whole
from ..._torch.objects import owners_of, version, version_witness_below_autograd
from .record import Counts, Value, nothing
from .views import View, view_of

_BYTES_BETWEEN_TRIMS = 1 << 25


class State(enum.Enum):
    RESIDENT = enum.auto()  # It waits for its turn to be dropped.
    SHARED = enum.auto()  # Its turn has come, but the program or a stored value holds the memory.
    DROPPED = enum.auto()
    KEPT = enum.auto()  # It cannot be computed again.


class Saved:
    """One storage that autograd has saved, perhaps several times.

    As in plain autograd it stands for the storage and not for one version of it, so `value`
    follows later writes.
    """

    def __init__(self, counts: Counts, tensor: Tensor, value: Value, position: int) -> None:
        self._counts, self.nbytes, self.state = counts, value.nbytes, State.DROPPED
        counts.storages += 1
        counts.mass += self.nbytes
        counts.saved += self.nbytes
        counts.most_saved = max(counts.most_saved, counts.saved)
        counts.largest = max(counts.largest, self.nbytes)
        self.storage: UntypedStorage | None = tensor.untyped_storage()
        self.dtype, self.position, self.mass = tensor.dtype, position, counts.mass
        self.tensors: weakref.WeakSet[SavedTensor] = weakref.WeakSet()  # Those that hold a tensor.
        self.sketch: Any = None  # The contents when they were last looked at.
        self.value = value
        self.follow(value)

    def follow(self, value: Value) -> None:
        self.value.saved = nothing
        self.value, self.sketch, value.saved = value, None, weakref.ref(self)

    def set_state(self, state: State) -> None:
        change = (state is State.RESIDENT) - (self.state is State.RESIDENT)
        self._counts.resident += change * self.nbytes
        self.state = state

    def __del__(self) -> None:
        self.set_state(State.DROPPED)
        self._counts.saved -= self.nbytes
        self._counts.storages -= 1
        self._counts.has_emptied |= not self._counts.storages


@dataclasses.dataclass(eq=False)
class SavedTensor:
    """One tensor that autograd has saved."""

    saved: Saved | None  # This is None for a tensor from outside the region.
    tensor: Tensor | None  # This is None once the program has let go of it.
    identity: Any  # Its class and its attributes, unless it is an output of the node.
    view: View | None = None  # This and the version counter of `witness` then take its place.
    witness: Tensor | None = None

    def version(self) -> int:
        return version(self.witness if self.tensor is None else self.tensor)  # type: ignore[arg-type]


def _is_last_owner(saved: Saved) -> bool:
    """Whether no tensor lies on its storage, and the program does not hold the storage itself."""
    assert saved.storage is not None
    # The other reference is the argument's.
    return not owners_of(saved.storage) and sys.getrefcount(saved.storage) <= 2


class SavedStorages:
    """All the storages that autograd has saved in one region."""

    def __init__(self, policy: Any, counts: Counts, verify: bool) -> None:
        self._policy, self._counts, self._verify = policy, counts, verify
        self.all: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._resident: collections.deque[weakref.ref[Saved]] = collections.deque()
        self._shared: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._bytes_since_trim = 0

    def add(self, tensor: Tensor, value: Value, position: int) -> Saved:
        saved = Saved(self._counts, tensor, value, position)
        self.all.add(saved)
        self._make_resident(saved)
        return saved

    def drop(self, allowance: int) -> None:
        self._retry_shared()
        while self._counts.resident > allowance and self._resident:
            self._try_to_drop(self._resident.popleft()())

    def drop_all_but(self, spared: Collection[Saved]) -> None:
        self._retry_shared()
        resident, self._resident = self._resident, collections.deque()
        for weak in resident:
            if weak() in spared:
                self._resident.append(weak)
            else:
                self._try_to_drop(weak())

    def settle(self) -> None:
        """Lets go of the tensors that the program has let go of, and reports what is kept."""
        self._retry_shared()
        for saved in [saved for saved in self.all if saved.state is State.RESIDENT]:
            self._release_tensors(saved)
            self._keep_if_not_recomputable(saved)
        for saved in list(self.all):
            if saved.storage is not None and owners_of(saved.storage):
                self.expect_unseen_writes(saved)

    def expect_unseen_writes(self, saved: Saved) -> None:
        """Sketches a CPU storage before someone else can write to it, so a change is noticed."""
        storage, is_needed = saved.storage, saved.sketch is None and saved.state is not State.KEPT
        if is_needed and storage is not None and storage.device.type == "cpu":
            self._take_sketch(saved, storage)

    def restore(self, saved: Saved, storage: UntypedStorage, made_by: Operator | None) -> None:
        """Verifies what a replay has made, and puts it in place."""
        if saved.sketch is not None:
            actual = self._policy.sketch(whole(storage, saved.dtype))
            self._policy.verify(saved.sketch, actual, saved.dtype, made_by)
            saved.sketch = actual
        saved.storage = storage
        self._make_resident(saved)
        self._note_turnover(saved.nbytes)

    def _make_resident(self, saved: Saved) -> None:
        while self._resident and self._resident[0]() is None:
            self._resident.popleft()
        saved.set_state(State.RESIDENT)
        self._resident.append(weakref.ref(saved))

    def _retry_shared(self) -> None:
        shared, self._shared = self._shared, weakref.WeakSet()
        for saved in sorted(shared, key=lambda saved: saved.mass):
            self._try_to_drop(saved)

    def _try_to_drop(self, saved: Saved | None) -> None:
        if saved is None or saved.storage is None or saved.state is State.KEPT:
            return
        saved.set_state(State.SHARED)
        self._release_tensors(saved)
        if self._keep_if_not_recomputable(saved):
            return
        if not _is_last_owner(saved):
            self._shared.add(saved)
        elif self._take_sketch(saved, saved.storage):
            saved.set_state(State.DROPPED)
            saved.storage = None
            self._note_turnover(saved.nbytes)
        else:
            self._keep(saved, self._policy.FOREIGN)

    def _keep_if_not_recomputable(self, saved: Saved) -> bool:
        value, storage = saved.value, saved.storage
        assert storage is not None
        if value.why_kept is not None or (value.operation is None and not value.is_stored):
            self._keep(saved, value.why_kept)
        elif value.is_incomplete or not storage.resizable() or storage.nbytes() != value.nbytes:
            self._keep(saved, self._policy.FOREIGN)
        return saved.state is State.KEPT

    def _keep(self, saved: Saved, why: str | None) -> None:
        assert saved.storage is not None
        saved.set_state(State.KEPT)
        if saved.value.why_kept is None:
            saved.follow(Value(saved.storage.nbytes(), why_kept=why))
        if saved.value.stored is None:
            self._policy.keep(saved.value, whole(saved.storage))

    def _release_tensors(self, saved: Saved) -> None:
        survivors = {entry: self._prepare_release(entry) for entry in list(saved.tensors)}
        # A view holds its base, so all are released before any is looked for again.
        for entry in survivors:
            if entry.saved is not None:
                entry.tensor = None
        for entry, survivor in survivors.items():
            entry.tensor = survivor()
            if entry.tensor is None or entry.saved is None:
                saved.tensors.discard(entry)

    def _prepare_release(self, entry: SavedTensor) -> weakref.ref[Tensor]:
        tensor = entry.tensor
        assert tensor is not None and entry.saved is not None
        if storage_behind(tensor) is not entry.saved.storage:  # Its `.data` has been assigned to.
            entry.saved, entry.identity = None, self._policy.keep_reassigned(tensor)
        else:
            entry.view = view_of(tensor)
            if entry.witness is None:
                entry.witness = version_witness_below_autograd(tensor)
        return weakref.ref(tensor)

    def _take_sketch(self, saved: Saved, storage: UntypedStorage) -> bool:
        """Returns False if the storage has visibly changed since its last sketch."""
        if not self._verify or saved.value.is_workspace:
            return True
        before, saved.sketch = saved.sketch, self._policy.sketch(whole(storage, saved.dtype))
        is_on_host = isinstance(before, Tensor)
        return not is_on_host or torch.allclose(before, saved.sketch, 0, 0, equal_nan=True)

    def _note_turnover(self, nbytes: int) -> None:
        """Without the extension's pool, glibc has to be told to return the holes in its heap."""
        self._bytes_since_trim += nbytes
        if self._bytes_since_trim >= _BYTES_BETWEEN_TRIMS and sys.platform == "linux":
            self._bytes_since_trim = 0
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
