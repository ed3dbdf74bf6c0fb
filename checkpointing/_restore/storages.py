"""The contents of one storage from outside the loop that its steps write to, at each snapshot.

A copy is made only when a step is about to read what a snapshot would have to restore. So memory
that is overwritten before each use, such as the slot of a swapped weight, is never copied.
"""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._tensors import (
    SMALL,
    byte_span,
    covers_its_storage,
    dense_span,
    is_freed,
    may_repeat_elements,
    resolved,
    whole,
)
from .._torch.objects import set_version, version, version_alias_below_autograd
from .savers import Saver


class StoredContents:
    """What the storage held at one or more snapshots.

    It is *pending* until a step reads bytes that no step has overwritten since the latest snapshot.
    A replay repeats the overwrites that came before that read, so a copy from then is as good.
    """

    def __init__(self) -> None:
        self.is_pending = True
        self._copy: Tensor | None = None
        # In place of the copy: later contents, and the indices and values at which these differ.
        self._difference: tuple[StoredContents, Tensor, Tensor] | None = None

    def take(self, storage: UntypedStorage) -> None:
        self.is_pending, self._copy = False, _words(storage).clone()

    def compress(self, later: "StoredContents") -> int | None:
        """Keeps only what differs from `later`, if that is little, and then returns its size."""
        old, new = self._copy, later._copy
        if old is None or new is None or (old.shape, old.dtype) != (new.shape, new.dtype):
            return None
        differs = old != new
        if 32 * int(differs.count_nonzero()) > old.nbytes:
            return None
        indices = differs.nonzero().view(-1)
        self._copy, self._difference = None, (later, indices, old[indices])
        return 16 * len(indices)

    def put(self, storage: UntypedStorage) -> None:
        """A storage that has grown since gets its first bytes back, and a released one none."""
        contents, differences = self, []
        while contents._difference is not None:
            contents, *difference = contents._difference
            differences.append(difference)
        if (copy := contents._copy) is not None and copy.nbytes <= storage.nbytes():
            words = whole(storage, copy.dtype)[: len(copy)]
            _assign(words, copy)
            for indices, values in reversed(differences):
                words[indices] = values


class SavedStorage(NamedTuple):
    contents: StoredContents
    version: int


class StorageSaver(Saver):
    """Holds the storage weakly. It is made just before the first write, which is to `tensor`."""

    def __init__(self, tensor: Tensor) -> None:
        self.storage = weakref.ref(tensor.untyped_storage())
        self.is_read = False
        self.counter = version_alias_below_autograd(tensor)
        self.contents, self._is_changed = StoredContents(), False
        self._overwritten: list[range] = []  # The bytes overwritten since the latest snapshot.
        self._most_overwritten = 0
        self._earlier: StoredContents | None = None  # The contents that were copied last.
        self._copies, self._nbytes, self._was_sparse = 0, 0, True
        self.baseline = SavedStorage(self.contents, version(tensor))

    @property
    def nbytes(self) -> int:
        return self._nbytes

    @property
    def working_bytes(self) -> int:
        """What it takes beside the snapshots: one whole copy, and what an `Undo` holds."""
        if self._copies and (storage := self.storage()) is not None:
            return 2 * storage.nbytes()
        return max(self._most_overwritten, sum(map(len, self._overwritten)))

    def before_read(self, tensor: Tensor) -> None:
        self.is_read = True
        if self.contents.is_pending:
            span = byte_span(tensor)
            if not any(a.start <= span.start and span.stop <= a.stop for a in self._overwritten):
                self.copy()

    def before_write(self, tensor: Tensor) -> None:
        self._is_changed = True
        if self.contents.is_pending and (span := dense_span(tensor)) is not None:
            touching = [
                a for a in self._overwritten if a.start <= span.stop and span.start <= a.stop
            ]
            merged = range(
                min(a.start for a in (span, *touching)), max(a.stop for a in (span, *touching))
            )
            self._overwritten = [*(a for a in self._overwritten if a not in touching), merged]
        # The earlier counter may have been that of a `.data` alias, which counts on its own.
        if version(tensor) > version(self.counter):
            self.counter = version_alias_below_autograd(tensor)

    def copy(self) -> None:
        """Gives the pending contents their copy."""
        if not self.contents.is_pending or (storage := self.storage()) is None:
            return
        self.contents.take(storage)
        earlier, self._earlier, size = self._earlier, self.contents, None
        self._copies += 1
        # A cache or a history changes in few places between snapshots, and may be very large.
        # Finding that out makes an accelerator wait, so after a failure it is tried less often.
        is_due = self._was_sparse or self._copies.bit_count() == 1
        if earlier is not None and storage.nbytes() > SMALL and is_due:
            self._was_sparse = (size := earlier.compress(self.contents)) is not None
        self._nbytes = storage.nbytes() if size is None else size

    def save(self, live: bool = False) -> SavedStorage:
        self._most_overwritten = max(self._most_overwritten, sum(map(len, self._overwritten)))
        self._overwritten = []
        if self._is_changed and not self.contents.is_pending:
            self.contents, self._is_changed = StoredContents(), False
        return SavedStorage(self.contents, version(self.counter))

    def load(self, saved: SavedStorage) -> None:
        if (storage := self.storage()) is not None:
            saved.contents.put(storage)
        set_version(self.counter, saved.version)
        self.contents, self._is_changed = saved.contents, False
        self._earlier, self._overwritten = None, []

    def finish(self) -> bool:
        self._earlier = None
        return (storage := self.storage()) is not None and storage.nbytes() > 0


class Undo:
    """The caller's own values in the parts of one storage that a replay writes to."""

    def __init__(self, saver: StorageSaver) -> None:
        self.is_whole = False
        self._counter, self._version = saver.counter, version(saver.counter)
        self._parts: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}  # Each has its old values.
        self._replayed: list[Tensor] = []

    def before_write(self, tensor: Tensor) -> None:
        key = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
        if not (self.is_whole or key in self._parts):
            if may_repeat_elements(tensor):
                tensor = whole(tensor.untyped_storage(), tensor.dtype)
            self.is_whole = covers_its_storage(tensor)
            self._parts[key] = tensor.data, tensor.data.clone()

    def end_replay(self) -> None:
        """From now on `apply` leaves alone the elements that something else writes to."""
        set_version(self._counter, self._version)
        self._replayed = [_bytes(part).clone() for part, _ in self._parts.values()]

    def apply(self) -> None:
        parts = [pair for pair in self._parts.values() if not is_freed(pair[0])]
        if self._replayed and len(parts) == len(self._parts):
            for index, ((part, old), then) in enumerate(zip(parts, self._replayed)):
                is_same = (_bytes(part) == then).view(*part.shape, part.element_size()).all(-1)
                parts[index] = part, torch.where(is_same, old, part)
        else:
            set_version(self._counter, self._version)
        for part, values in reversed(parts):
            _assign(part, values)


def _assign(target: Tensor, values: Tensor) -> None:
    """Leaves NumPy's memory alone if it is equal, since it may be a read-only mapped file."""
    if target.untyped_storage().resizable() or not torch.equal(_bytes(target), _bytes(values)):
        target.copy_(values)


def _words(storage: UntypedStorage) -> Tensor:
    return whole(storage, torch.uint8 if storage.nbytes() % 8 else torch.int64)


def _bytes(tensor: Tensor) -> Tensor:
    return resolved(tensor).contiguous().view(-1).view(torch.uint8)
