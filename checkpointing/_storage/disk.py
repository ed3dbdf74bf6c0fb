"""States that wait in files, written and read by a background thread."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import torch
from torch import Tensor

from . import files, streams
from .device import put_by_device
from .files import CPU, Failure, Folder, unwrap
from .host import Staging
from .interface import Held
from .layout import Layout, is_plain
from .prefetch import Prefetches, Slot

# Owns a copy of some tensors, and returns their flat runs once the host may read them.
_Snapshot = Callable[[], list[Tensor]]
_Write = Future[int | Failure]
_Read = Future[list[Tensor] | Failure]


class DiskTier:
    in_flight = 2  # One being written, one prefetched.

    def __init__(self, parent: str | None) -> None:
        self._parent = parent
        self._folder: Folder | None = None
        self._executor: ThreadPoolExecutor | None = None
        self._staging = Staging()
        self._writes: dict[torch.device, _Write] = {}
        self._prefetches: Prefetches[_Read] = Prefetches()

    def put(self, tensors: Sequence[Tensor]) -> Held:
        self._raise_failed_write()
        return put_by_device(tensors, self.offloads, self._offload)

    def offloads(self, tensor: Tensor) -> bool:
        return is_plain(tensor)

    def flush(self) -> None:
        self._staging.finish()
        for write in self._writes.values():
            unwrap(write.result())

    def close(self) -> None:
        self._staging.finish()
        self._prefetches.clear()
        self._writes.clear()
        executor, self._executor = self._executor, None
        folder, self._folder = self._folder, None
        if executor is not None:
            executor.shutdown()
        if folder is not None:
            folder.remove()

    def _offload(self, device: torch.device, tensors: list[Tensor]) -> Held:
        if device in self._writes:
            # Or snapshots would pile up in memory behind a slow disk.
            unwrap(self._writes[device].result())
        if self._folder is None:
            self._folder = Folder(self._parent)
        layouts = [Layout.of(tensor) for tensor in tensors]
        snapshot = self._snapshot(device, layouts, tensors)
        slot: Slot[_Read] = Slot()
        path, file = self._folder.create(owner=slot)
        write = self._writes[device] = self._worker().submit(_write, path, file, [snapshot])
        return _InFile(self, path, layouts, write, slot)

    def _snapshot(
        self, device: torch.device, layouts: list[Layout], tensors: list[Tensor]
    ) -> _Snapshot:
        if streams.serves(device):
            return self._staging.offload(device, tensors).read
        flats = [layout.flat(layout.copy(tensor, CPU)) for layout, tensor in zip(layouts, tensors)]
        return lambda: flats

    def _worker(self) -> ThreadPoolExecutor:
        if self._executor is None:
            # One thread, so that a read follows the write that it needs.
            self._executor = ThreadPoolExecutor(1, thread_name_prefix="checkpointing-disk")
        return self._executor

    def _raise_failed_write(self) -> None:
        for write in self._writes.values():
            if write.done():
                unwrap(write.result())


class _InFile:
    def __init__(
        self, tier: DiskTier, path: str, layouts: list[Layout], write: _Write, slot: Slot[_Read]
    ) -> None:
        self._tier = tier
        self._job = (path, layouts, write)
        self._layouts = layouts
        self._device = layouts[0].device
        self._slot = slot

    def prefetch(self) -> None:
        self._tier._prefetches.fill(
            self._device, self._slot, lambda: self._tier._worker().submit(_read, *self._job)
        )

    def get(self) -> list[Tensor]:
        self._tier._raise_failed_write()
        read = self._slot.take()
        tensors = unwrap(_read(*self._job) if read is None else read.result())
        if self._device == CPU:
            return tensors
        return [layout.copy(tensor, self._device) for layout, tensor in zip(self._layouts, tensors)]


def _write(path: str, file: BinaryIO, handover: list[_Snapshot]) -> int | Failure:
    # The executor keeps a job's arguments until after it reports the job done, by when the next
    # snapshot may have been taken.
    snapshot = handover.pop()
    return files.write(path, file, snapshot())


def _read(path: str, layouts: list[Layout], write: _Write) -> list[Tensor] | Failure:
    checksum = write.result()
    return checksum if isinstance(checksum, Failure) else files.read(path, layouts, checksum)
