"""Follows each live storage from version to version."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import UntypedStorage

from ..._operators import Contents
from .record import Value, nothing


class Memory:
    """What is known of one storage."""

    def __init__(self) -> None:
        self.value: Callable[[], Value | None] = nothing
        # The value, while it can be computed and is not stored, which would keep the storage.
        self.owned: Value | None = None
        self.saved: Callable[[], Any] = nothing
        self.why_kept: str | None = None  # The reason that `current` gives to a new value.
        self.contents: Contents | None = None
        self.version = -1  # A tensor with a higher version has had a write that was not seen.
        # The latest operation that made it, or that read it and will make a gradient for it.
        self.gradient_since = -1
        self.last_whole_use = self.last_partial_write = -1
        self.partial_writes = 0  # The writes to small parts of it since its last whole use.
        self.is_buffer = (
            False  # Such writes are not recorded, and small parts are copied when read.
        )
        self.is_input = False
        self.is_read = False  # An operator has read it without grad.
        self.gathers = 0  # The times that an operator has joined it to other tensors.
        self.is_from_function = (
            False  # A custom Function has made it, whose node is yet to be seen.
        )
        self.is_trusted = False  # NumPy may share it, but the policy takes no snapshots of it.

    def current(self, storage: UntypedStorage) -> Value:
        """Its present version. A new value stands for one that nothing has needed so far."""
        if (value := self.value()) is None:
            value = Value(storage.nbytes(), why_kept=self.why_kept)
            self.value = weakref.ref(value)
        return value

    def set_value(self, value: Value) -> None:
        """An operation has made it or written to it."""
        value.is_incomplete = self.contents is not None
        self.value, self.owned = weakref.ref(value), value
        if not self.is_input:
            self.why_kept = None
        if (saved := self.saved()) is not None:
            saved.follow(value)

    def set_unknown(self, storage: UntypedStorage, why: str) -> None:
        """It has been written to in a way that no replay will repeat."""
        self.value, self.owned, self.contents = nothing, None, None
        if not self.is_input:
            self.why_kept = why
        if (saved := self.saved()) is not None:
            saved.follow(self.current(storage))


class Storages:
    def __init__(self, input_reason: str) -> None:
        self._input_reason = input_reason
        self._memories: weakref.WeakKeyDictionary[UntypedStorage, Memory]
        self._memories = weakref.WeakKeyDictionary()

    def find(self, storage: UntypedStorage) -> Memory | None:
        return self._memories.get(storage)

    def meet(self, storage: UntypedStorage) -> Memory:
        memory = self._memories[storage] = Memory()
        return memory

    def of(self, storage: UntypedStorage) -> Memory:
        """A storage that has not been met so far comes from outside the region."""
        if (memory := self.find(storage)) is None:
            memory = self.meet(storage)
            memory.is_input, memory.why_kept = True, self._input_reason
        return memory

    def take(self, storage: UntypedStorage) -> Memory | None:
        return self._memories.pop(storage, None)

    def sever(self, position: int) -> None:
        """Later operations cannot reach the earlier values that nothing has needed so far."""
        for memory in list(self._memories.values()):
            if memory.owned is not None and memory.owned.position < position:
                memory.owned = None

    def clear(self) -> None:
        self._memories.clear()
