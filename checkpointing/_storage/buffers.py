"""Pinned host buffers, kept from one loop to the next because pinning is slow."""

import threading
import warnings
import weakref

import torch
from torch import Tensor

from . import streams

_unpinned: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()


class Lease:
    """The use of `buffer`, which goes back to its pool when this is dropped."""

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer


class Pool:
    def __init__(self, max_idle_bytes: int) -> None:
        self._max_idle_bytes = max_idle_bytes
        self._idle_bytes = 0
        # By device, because only one device's side stream orders a buffer's successive uses.
        self._idle: dict[tuple[torch.device, int], list[Tensor]] = {}
        # Reentrant, because the cycle collector can end a lease while the lock is held.
        self._lock = threading.RLock()

    def lease(self, device: torch.device, nbytes: int) -> Lease:
        """Lend at least `nbytes` of host memory, to be written only by `device`'s side stream."""
        # Torch pins powers of two anyway, so states of similar sizes may as well share.
        size = 1 << max(nbytes - 1, 0).bit_length()
        buffer = self._take(device, size)
        lease = Lease(_allocate(size) if buffer is None else buffer)
        weakref.finalize(lease, self._give_back, device, lease.buffer)
        return lease

    def _take(self, device: torch.device, size: int) -> Tensor | None:
        with self._lock:
            idle = self._idle.get((device, size))
            if not idle:
                return None
            self._idle_bytes -= size
            return idle.pop()

    def _give_back(self, device: torch.device, buffer: Tensor) -> None:
        size = buffer.nbytes
        if size > self._max_idle_bytes:
            return
        with self._lock:
            if self._idle_bytes + size > self._max_idle_bytes:
                # Start afresh, or sizes that are no longer asked for would fill the pool for good.
                # PyTorch's own cache keeps the dropped buffers pinned, and hands them out again.
                self._idle, self._idle_bytes = {}, 0
            self._idle.setdefault((device, size), []).append(buffer)
            self._idle_bytes += size


def _allocate(size: int) -> Tensor:
    # A buffer made under inference mode could not be written by a later training loop.
    with torch.inference_mode(False):
        try:
            return streams.pinned(size)
        except RuntimeError as error:
            warnings.warn(
                f"Could not pin host memory ({error}). Offloading goes on, but its copies will not "
                "overlap with compute. Store fewer states, or pass offload='disk'.",
                RuntimeWarning,
                stacklevel=1,
            )
            buffer = torch.empty(size, dtype=torch.uint8, device="cpu")
            _unpinned.add(buffer.untyped_storage())
            return buffer


def is_for_transfers(tensor: Tensor) -> bool:
    """Whether it is host memory that a device may be copying to or from at any time."""
    if not tensor.is_cpu or streams.accelerator_in_use() is None:
        return False
    return tensor.untyped_storage() in _unpinned or tensor.is_pinned()


pool = Pool(max_idle_bytes=1 << 30)
