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
        self._latest: dict[torch.device, weakref.ref[Slot[T]]] = {}

    def fill(self, device: torch.device, slot: Slot[T], start: Callable[[], T]) -> None:
        """Start a prefetch into `slot`, unless it has one, in place of the device's last."""
        if slot.value is None:
            self._evict(device)
            self._latest[device] = weakref.ref(slot)
            slot.value = start()

    def clear(self) -> None:
        for device in list(self._latest):
            self._evict(device)

    def _evict(self, device: torch.device) -> None:
        latest = self._latest.pop(device, None)
        if latest is not None and (slot := latest()) is not None:
            slot.take()
