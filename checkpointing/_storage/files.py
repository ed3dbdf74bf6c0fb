"""A loop's private folder, and the files in it.

A file is the tensors' raw bytes and nothing else. Layouts and the checksum stay in memory, so
nothing read from disk is parsed or run, and a swapped file is caught like a damaged one.
"""

import contextlib
import ctypes
import os
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Callable, Sequence
from typing import BinaryIO, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._errors import CheckpointError
from .layout import Layout

T = TypeVar("T")

CPU = torch.device("cpu")


class Failure(NamedTuple):
    """Returned by background work rather than raised.

    An exception kept in a future forms a cycle with the frames that it is raised through, which
    would keep states and their files alive until the cycle collector runs.
    """

    message: str


def unwrap(outcome: T | Failure) -> T:
    if isinstance(outcome, Failure):
        raise CheckpointError(outcome.message)
    return outcome


class Folder:
    """A fresh subfolder of mode 0700, removed by `remove()`, when dropped, or at exit."""

    def __init__(self, parent: str | None) -> None:
        try:
            if parent is not None:
                os.makedirs(parent, exist_ok=True)
            self.path = tempfile.mkdtemp(prefix="checkpointing-", dir=parent)
        except OSError as error:
            raise CheckpointError(_cannot_write(parent or "the temporary folder", error)) from error
        self.remove = weakref.finalize(self, _remove, shutil.rmtree, self.path, os.getpid())


class File:
    """A new file of mode 0600, removed when dropped. `write` closes its `stream`."""

    def __init__(self, folder: Folder) -> None:
        try:
            descriptor, self.path = tempfile.mkstemp(prefix="state-", dir=folder.path)
        except OSError as error:
            raise CheckpointError(_cannot_write(folder.path, error)) from error
        weakref.finalize(self, _remove, os.unlink, self.path, os.getpid())
        self.stream = os.fdopen(descriptor, "wb")


def _remove(remove: Callable[[str], None], path: str, pid: int) -> None:
    # A forked child, such as a DataLoader worker, inherits finalizers but does not own the files.
    if os.getpid() == pid:
        # It may be gone already. Windows keeps a file that is being written until its folder goes.
        with contextlib.suppress(OSError):
            remove(path)


def write(path: str, stream: BinaryIO, tensors: Sequence[Tensor]) -> int | Failure:
    """Write flat host tensors, close the stream and return its checksum."""
    checksum = 0
    try:
        with stream:
            for tensor in tensors:
                memory = _memory(tensor.data_ptr(), tensor.nbytes)
                stream.write(memory)
                checksum = zlib.crc32(memory, checksum)
    except OSError as error:
        return Failure(_cannot_write(path, error))
    return checksum


def read(path: str, layouts: Sequence[Layout], checksum: int) -> list[Tensor] | Failure:
    """Read a file straight into new host tensors."""
    tensors = [layout.empty(CPU) for layout in layouts]
    expected = sum(layout.nbytes for layout in layouts)
    found = 0
    try:
        with open(path, "rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            if size != expected:
                return _cannot_read(path, f"it has {size} bytes, not {expected}")
            for layout, tensor in zip(layouts, tensors):
                memory = _memory(tensor.data_ptr(), layout.nbytes)
                stream.readinto(memory)
                found = zlib.crc32(memory, found)
    except OSError as error:
        return _cannot_read(path, error.strerror)
    return tensors if found == checksum else _cannot_read(path, "its contents have changed")


def _memory(address: int, nbytes: int) -> memoryview:
    # Tensors offer the buffer protocol only through NumPy.
    return memoryview((ctypes.c_char * nbytes).from_address(address))


def _cannot_write(path: str, error: OSError) -> str:
    return (
        f"cannot store a state in {path}: {error.strerror}. Pass offload= a writable folder with "
        "enough free space, or store fewer states with checkpoints=."
    )


def _cannot_read(path: str, cause: str | None) -> Failure:
    return Failure(
        f"cannot read back the state stored in {path}: {cause}. Run the loop again, with offload= "
        "a folder that nothing else changes or cleans before backward ends."
    )
