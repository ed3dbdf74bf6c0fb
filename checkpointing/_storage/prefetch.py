"""The limit of one prefetched state per device."""

import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch

T = TypeVar("T")


class Slot(Generic[T]):
    """A stored state's prefetch, if any. The state owns it, so dropping the state frees it."""

    def __init__(self) -> None:
        self.value: T | None = None

    def take(self) -> T | None:
        value, self.value = self.value, None
        return value


class Prefetches(Generic[T]):
    def __init__(self) -> None:
        self._latest: dict[torch.device, list[weakref.ref[Slot[T]]]] = {}

    def fill(
        self, device: torch.device, slot: Slot[T], start: Callable[[], T], together: bool
    ) -> None:
        """Start a prefetch into `slot`, unless it has one: beside the device's last, or instead."""
        if slot.value is None:
            if not together:
                self._evict(device)
            self._latest.setdefault(device, []).append(weakref.ref(slot))
            slot.value = start()

    def clear(self) -> None:
        for device in list(self._latest):
            self._evict(device)

    def _evict(self, device: torch.device) -> None:
        for latest in self._latest.pop(device, []):
            if (slot := latest()) is not None:
                slot.take()
