"""The contents of one storage from outside the loop that its steps write to, at each snapshot.

A copy is made only when a step is about to read what a snapshot would have to restore. So memory
that is overwritten before each use, such as the slot of a swapped weight, is never copied.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._tensors import SMALL, covers_its_storage, whole
from .._torch.objects import set_version, version, version_alias_below_autograd
from .savers import Saver


class StoredContents:
    """What the storage held at one or more snapshots.

    It is *pending* until a step reads the storage or overwrites all of it. Steps that have only
    overwritten parts of it meanwhile will do the same in a replay, so a later copy is as good.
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
        """Does nothing if the storage has another size by now, as after a weight is released."""
        contents, differences, words = self, [], _words(storage)
        while contents._difference is not None:
            contents, *difference = contents._difference
            differences.append(difference)
        if contents._copy is not None and contents._copy.nbytes == words.nbytes:
            words.copy_(contents._copy)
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
        self._counter = version_alias_below_autograd(tensor)
        self._contents, self._is_changed = StoredContents(), False
        self._earlier: StoredContents | None = None  # These were the latest to be copied.
        self._nbytes, self._is_sparse = 0, tensor.untyped_storage().nbytes() > SMALL
        self.baseline = SavedStorage(self._contents, version(tensor))

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def before_read(self) -> None:
        self.is_read = True
        if not self._contents.is_pending or (storage := self.storage()) is None:
            return
        self._contents.take(storage)
        # A cache or a history changes in few places between snapshots, and may be very large.
        earlier, self._earlier, size = self._earlier, self._contents, None
        if earlier is not None and self._is_sparse:
            self._is_sparse = (size := earlier.compress(self._contents)) is not None
        self._nbytes = storage.nbytes() if size is None else size

    def before_write(self, tensor: Tensor) -> None:
        self._is_changed = True
        if self._contents.is_pending and covers_its_storage(tensor):
            self._contents.is_pending, self._nbytes = False, 0
        # The earlier counter may have been that of a `.data` alias, which counts on its own.
        if version(tensor) > version(self._counter):
            self._counter = version_alias_below_autograd(tensor)

    def save(self, live: bool = False) -> SavedStorage:
        if live:
            contents, storage = StoredContents(), self.storage()
            if storage is not None:
                contents.take(storage)
            return SavedStorage(contents, version(self._counter))
        if self._is_changed and not self._contents.is_pending:
            self._contents, self._is_changed = StoredContents(), False
        return SavedStorage(self._contents, version(self._counter))

    def put(self, saved: SavedStorage) -> None:
        """Writes `saved` into the storage, without making it the current snapshot."""
        if (storage := self.storage()) is not None:
            saved.contents.put(storage)
        set_version(self._counter, saved.version)

    def load(self, saved: SavedStorage) -> None:
        self.put(saved)
        self._contents, self._is_changed, self._earlier = saved.contents, False, None

    def finish(self) -> bool:
        self._earlier = None
        return (storage := self.storage()) is not None and storage.nbytes() > 0


def _words(storage: UntypedStorage) -> Tensor:
    return whole(storage, torch.uint8 if storage.nbytes() % 8 else torch.int64)
