"""What autograd has saved, and how its memory is dropped.

The invariant that makes this exact: the tape holds the very tensor that autograd would hold, and
drops a storage only when nothing else refers to it.
"""

import ctypes
import dataclasses
import enum
import math
import sys
import weakref
from typing import Any

from torch import Tensor, UntypedStorage

from ..._operators import Operator
from ..._tensors import storage_behind, whole
from ..._torch.objects import owners_of, version, version_alias_below_autograd
from .ledger import COPY_SITE
from .record import Counts, Value, nothing
from .views import View, view_of

Span = tuple[int, int]  # The first and the last of some positions.

_BYTES_BETWEEN_TRIMS = 1 << 25
_SMALLEST_OFFLOADED = 1 << 16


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
        counts.running_total += self.nbytes
        counts.saved += self.nbytes
        counts.most_saved = max(counts.most_saved, counts.saved)
        counts.largest = max(counts.largest, self.nbytes)
        self.storage: UntypedStorage | None = tensor.untyped_storage()
        self.dtype, self.position, self.running_total = tensor.dtype, position, counts.running_total
        self.tensors: weakref.WeakSet[SavedTensor] = weakref.WeakSet()  # Those that hold a tensor.
        self.sketch: Any = None  # The contents when they were last looked at.
        self.is_exposed = False  # Something other than an operator has had the chance to write.
        self.site, self.value = COPY_SITE, value
        self.follow(value)

    @property
    def price(self) -> int:
        """The cost of computing it again for each byte, as twice its binary logarithm."""
        operation, nbytes = self.value.operation, self.nbytes
        if operation is not None and operation.operator.is_opaque:
            nbytes = max(nbytes, operation.estimate.results)  # They are dropped together.
        cost = 0 if operation is None else operation.cost_now(3)
        return math.floor(2 * math.log2(cost / (nbytes + 1) + 1e-9))

    @property
    def is_source(self) -> bool:
        """Whether a replay may read it in place of computing its value."""
        storage, value = self.storage, self.value
        if storage is None or self.is_exposed or value.is_incomplete:
            return False
        return storage.resizable() and storage.nbytes() == value.nbytes

    def is_in(self, span: Span) -> bool:
        return span[0] <= self.position <= span[1]

    def follow(self, value: Value) -> None:
        self.value.saved = nothing
        self.value, self.sketch, value.saved = value, None, weakref.ref(self)

    def set_state(self, state: State) -> None:
        """While it is in memory, a storage is counted either as resident or in the ledger."""
        change = (state is State.RESIDENT) - (self.state is State.RESIDENT)
        ledger = self._counts.ledger
        if self.storage is not None and change > 0:
            self.site = ledger.remove(self.storage, self.site)
        elif self.storage is not None and change < 0:
            ledger.add(self.storage, self.site)
        ledger.by_site[self.site] += change * self.nbytes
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
    view: View | None = None  # This and the version counter of `version_alias` then take its place.
    version_alias: Tensor | None = None

    def version(self) -> int:
        return version(self.version_alias if self.tensor is None else self.tensor)  # type: ignore[arg-type]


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
        self._shared: weakref.WeakSet[Saved] = weakref.WeakSet()
        self._bytes_since_trim = 0

    def add(self, tensor: Tensor, value: Value, position: int) -> Saved:
        saved = Saved(self._counts, tensor, value, position)
        self.all.add(saved)
        saved.set_state(State.RESIDENT)
        return saved

    def droppable(self) -> list[Saved]:
        return [saved for saved in self.all if saved.state is not State.KEPT]

    def drop(self, allowance: int, spared: Span) -> None:
        self._retry_shared()
        if self._counts.in_memory > allowance:
            for saved in sorted(self._resident(spared), key=lambda s: (s.price, s.running_total)):
                if self._counts.in_memory > allowance and saved.state is State.RESIDENT:
                    self._try_to_drop(saved)
                    self._drop_siblings(saved)

    def _drop_siblings(self, dropped: Saved) -> None:
        """A replay gives all the results of an opaque call, so none of them is worth holding."""
        operation = dropped.value.operation
        if dropped.state is State.DROPPED and operation and operation.operator.is_opaque:
            for saved in list(self.all):
                if saved.state is State.RESIDENT and saved.value.operation is operation:
                    self._try_to_drop(saved)

    def offload(self, nbytes: int, least_price: int, spared: Span) -> None:
        for saved in sorted(self._resident(spared), key=lambda s: (-s.price, s.running_total)):
            is_on_device = saved.storage is not None and saved.storage.device.type != "cpu"
            is_worthwhile = saved.price >= least_price and saved.nbytes >= _SMALLEST_OFFLOADED
            if nbytes > 0 and is_on_device and is_worthwhile:
                self._try_to_drop(saved, offloads=True)
                nbytes -= saved.nbytes * (saved.state is State.DROPPED)

    def keep_within(self, span: Span, why: str) -> None:
        for saved in self.droppable():
            if saved.is_in(span) and saved.storage is not None:
                self._keep(saved, why)

    def settle(self) -> None:
        """Lets go of the tensors that the program has let go of, and reports what is kept."""
        self._retry_shared()
        for saved in [saved for saved in self.all if saved.state is State.RESIDENT]:
            self._release_tensors(saved)
            self._keep_if_not_recomputable(saved)
        for saved in list(self.all):
            if saved.storage is not None and owners_of(saved.storage):
                self.expect_unseen_writes(saved)

    def exempt(self, saved: Saved) -> None:
        """It has turned out to be a weight, so it stays as it is and is no longer counted."""
        saved.set_state(State.KEPT)
        self._release_tensors(saved)
        self._counts.saved -= saved.nbytes
        saved.nbytes = 0

    def expect_unseen_writes(self, saved: Saved) -> None:
        """Sketches a CPU storage before someone else can write to it, so a change is noticed."""
        saved.is_exposed = True
        storage, is_needed = saved.storage, saved.sketch is None and saved.state is not State.KEPT
        if is_needed and storage is not None and storage.device.type == "cpu":
            self._take_sketch(saved, storage)

    def restore(self, saved: Saved, storage: UntypedStorage, made_by: Operator | None) -> None:
        """Verifies what a replay has made, and puts it in place."""
        if saved.sketch is not None:
            actual = self._policy.sketch(whole(storage, saved.dtype))
            self._policy.verify(saved.sketch, actual, saved.dtype, made_by)
            saved.sketch = actual
        saved.storage, saved.is_exposed = storage, False
        saved.set_state(State.RESIDENT)
        self._note_turnover(saved.nbytes)

    def _resident(self, spared: Span) -> list[Saved]:
        return [s for s in self.all if s.state is State.RESIDENT and not s.is_in(spared)]

    def _retry_shared(self) -> None:
        shared, self._shared = self._shared, weakref.WeakSet()
        for saved in sorted(shared, key=lambda saved: saved.running_total):
            self._try_to_drop(saved)

    def _try_to_drop(self, saved: Saved, *, offloads: bool = False) -> None:
        if saved.storage is None or saved.state is State.KEPT:
            return
        saved.set_state(State.SHARED)
        self._release_tensors(saved)
        if self._keep_if_not_recomputable(saved):
            return
        if not _is_last_owner(saved):
            self._shared.add(saved)
        elif self._take_sketch(saved, saved.storage):
            if offloads and not saved.value.is_stored:
                self._policy.offload(saved.value, whole(saved.storage), saved.position)
            else:
                self._counts.ledger.remove(saved.storage, 0)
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
            if entry.version_alias is None:
                entry.version_alias = version_alias_below_autograd(tensor)
        return weakref.ref(tensor)

    def _take_sketch(self, saved: Saved, storage: UntypedStorage) -> bool:
        """Returns False if the storage has visibly changed since its last sketch."""
        if not self._verify or saved.value.is_workspace:
            return True
        before, saved.sketch = saved.sketch, self._policy.sketch(whole(storage, saved.dtype))
        return not isinstance(before, list) or before == saved.sketch

    def _note_turnover(self, nbytes: int) -> None:
        """Without the extension's pool, glibc has to be told to return the holes in its heap."""
        self._bytes_since_trim += nbytes
        if self._bytes_since_trim >= _BYTES_BETWEEN_TRIMS and sys.platform == "linux":
            self._bytes_since_trim = 0
            getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
