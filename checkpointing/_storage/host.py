"""States that wait in pinned host memory, copied while the accelerator computes."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import is_plain
from . import buffers, streams
from .device import put_by_device
from .interface import Held
from .layout import Layout
from .prefetch import Prefetches, Slot

# The widest element, complex128, and the widest vector load.
_ALIGNMENT = 16


class _Reload(NamedTuple):
    tensors: list[Tensor]
    transfer: streams.Transfer


class HostCopy:
    """One device's tensors, in or on their way to one host buffer."""

    def __init__(self, device: torch.device, tensors: Sequence[Tensor]) -> None:
        self.device = device
        self._layouts = [Layout.of(tensor) for tensor in tensors]
        sizes = (layout.nbytes + -layout.nbytes % _ALIGNMENT for layout in self._layouts)
        *self._offsets, nbytes = itertools.accumulate(sizes, initial=0)
        self._lease = buffers.pool.lease(device, nbytes)
        # The next step may update its state in place. A copy on the device is far quicker than
        # making that step wait for the copy to the host.
        staged = torch.empty(nbytes, dtype=torch.uint8, device=device)
        for layout, tensor, flat in zip(self._layouts, tensors, self._carve(staged)):
            layout.pack(tensor, flat)
        self.offload = streams.Transfer(device, [self._lease.buffer[:nbytes]], [staged])

    def read(self) -> list[Tensor]:
        """Return each tensor's flat run on the host, valid while this object lives."""
        self.offload.block_host()
        return self._carve(self._lease.buffer)

    def reload(self) -> _Reload:
        tensors = [layout.empty(self.device) for layout in self._layouts]
        targets = [layout.flat(tensor) for layout, tensor in zip(self._layouts, tensors)]
        sources = self._carve(self._lease.buffer)
        return _Reload(tensors, streams.Transfer(self.device, targets, sources))

    def _carve(self, buffer: Tensor) -> list[Tensor]:
        return [
            buffer[offset : offset + layout.nbytes].view(layout.dtype)
            for offset, layout in zip(self._offsets, self._layouts)
        ]


class Staging:
    """The limit of one state per device on its way to the host."""

    def __init__(self) -> None:
        self._latest: dict[torch.device, streams.Transfer] = {}

    def offload(self, device: torch.device, tensors: Sequence[Tensor]) -> HostCopy:
        if device in self._latest:
            self._latest.pop(device).finish()
        copy = HostCopy(device, tensors)
        self._latest[device] = copy.offload
        return copy

    def finish(self) -> None:
        while self._latest:
            self._latest.popitem()[1].finish()


class HostTier:
    in_flight = 2  # One staged, one prefetched.

    def __init__(self) -> None:
        self._staging = Staging()
        self._prefetches: Prefetches[_Reload] = Prefetches()

    def put(self, tensors: Sequence[Tensor]) -> Held:
        return put_by_device(tensors, self.offloads, self._offload)

    def offloads(self, tensor: Tensor) -> bool:
        return streams.serves(tensor.device) and is_plain(tensor)

    def flush(self) -> None:
        self._staging.finish()

    def close(self) -> None:
        self._staging.finish()
        self._prefetches.clear()

    def _offload(self, device: torch.device, tensors: list[Tensor]) -> Held:
        return _OnHost(self._staging.offload(device, tensors), self._prefetches)


class _OnHost:
    def __init__(self, copy: HostCopy, prefetches: Prefetches[_Reload]) -> None:
        self._copy = copy
        self._prefetches = prefetches
        self._slot: Slot[_Reload] = Slot()

    def prefetch(self, *, together: bool = False) -> None:
        self._prefetches.fill(self._copy.device, self._slot, self._copy.reload, together)

    def get(self) -> list[Tensor]:
        reload = self._slot.take()
        if reload is None or not reload.transfer.began_on_current_stream():
            reload = self._copy.reload()
        reload.transfer.finish()
        return reload.tensors
