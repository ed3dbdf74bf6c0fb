"""States that wait in files, written and read by a background thread."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

import torch
from torch import Tensor

from .._tensors import is_plain
from . import files, streams
from .device import put_by_device
from .files import CPU, Failure, File, Folder, unwrap
from .host import Staging
from .interface import Held
from .layout import Layout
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
        self.raise_failed_write()
        return put_by_device(tensors, self.offloads, self._offload)

    def offloads(self, tensor: Tensor) -> bool:
        return is_plain(tensor) and not tensor.is_meta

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

    def raise_failed_write(self) -> None:
        for write in self._writes.values():
            if write.done():
                unwrap(write.result())

    def prefetch(
        self,
        device: torch.device,
        slot: Slot[_Read],
        read: Callable[[], list[Tensor] | Failure],
        together: bool,
    ) -> None:
        self._prefetches.fill(device, slot, lambda: self._worker().submit(read), together)

    def _offload(self, device: torch.device, tensors: list[Tensor]) -> Held:
        if device in self._writes:
            # Or snapshots would pile up in memory behind a slow disk.
            unwrap(self._writes[device].result())
        if self._folder is None:
            self._folder = Folder(self._parent)
        layouts = [Layout.of(tensor) for tensor in tensors]
        snapshot = self._snapshot(device, layouts, tensors)
        file = File(self._folder)
        write = self._worker().submit(_write, file.path, file.stream, [snapshot])
        self._writes[device] = write
        return _InFile(self, file, layouts, write)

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


class _InFile:
    def __init__(self, tier: DiskTier, file: File, layouts: list[Layout], write: _Write) -> None:
        self._tier = tier
        self._file = file
        self._layouts = layouts
        self._device = layouts[0].device
        # Not a method: a queued read must not keep the file from being removed.
        self._read = functools.partial(_read, file.path, layouts, write)
        self._slot: Slot[_Read] = Slot()

    def prefetch(self, *, together: bool = False) -> None:
        self._tier.prefetch(self._device, self._slot, self._read, together)

    def get(self) -> list[Tensor]:
        self._tier.raise_failed_write()
        prefetched = self._slot.take()
        tensors = unwrap(self._read() if prefetched is None else prefetched.result())
        if self._device == CPU:
            return tensors
        return [layout.copy(tensor, self._device) for layout, tensor in zip(self._layouts, tensors)]


def _write(path: str, stream: BinaryIO, handover: list[_Snapshot]) -> int | Failure:
    # The executor keeps a job's arguments until after it reports the job done, by when the next
    # snapshot may have been taken.
    snapshot = handover.pop()
    return files.write(path, stream, snapshot())


def _read(path: str, layouts: list[Layout], write: _Write) -> list[Tensor] | Failure:
    checksum = write.result()
    return checksum if isinstance(checksum, Failure) else files.read(path, layouts, checksum)
