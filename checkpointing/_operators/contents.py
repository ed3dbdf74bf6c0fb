"""Which parts of a new buffer operators have written. A foreign kernel may have filled the rest."""

import functools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._torch.modes import without_dispatch_modes, without_function_modes

_MOST_WINDOWS = 64  # A buffer that is filled in more parts is kept.


class Contents(Protocol):
    """The state of a buffer that a replay could give only in part."""

    def allows_read(self, tensor: Tensor) -> bool:
        """Whether a replay would give all the elements of that view of the buffer."""

    def allows_write(self, tensor: Tensor, overwrites: bool) -> bool:
        """Whether a write to that view can be replayed. `overwrites` says that it is not read."""

    def after_write(self, tensor: Tensor) -> "Contents | None":
        """The state after that write, or None if a replay would now give the whole buffer."""


class _Window(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    itemsize: int

    @classmethod
    def of(cls, tensor: Tensor) -> "_Window":
        offset = int(tensor.storage_offset())
        return cls(tuple(tensor.shape), tensor.stride(), offset, tensor.element_size())


class Uninitialised(NamedTuple):
    """A result of `torch.empty`, with the windows that operators have written since."""

    written: tuple[_Window, ...] = ()

    def allows_read(self, tensor: Tensor) -> bool:
        return _covers(self.written, _Window.of(tensor), tensor.untyped_storage().nbytes())

    def allows_write(self, tensor: Tensor, overwrites: bool) -> bool:
        return len(self.written) < _MOST_WINDOWS and (overwrites or self.allows_read(tensor))

    def after_write(self, tensor: Tensor) -> "Uninitialised | None":
        window, nbytes = _Window.of(tensor), tensor.untyped_storage().nbytes()
        written = self.written if window in self.written else (*self.written, window)
        whole = _Window((nbytes // window.itemsize,), (1,), 0, window.itemsize)
        return None if _covers(written, whole, nbytes) else Uninitialised(written)


class KernelBuffer:
    """Zeros or a clone that a custom Function has made, often for its own kernel to add to.

    If an operator writes to it first, it was not meant for that.
    """

    def allows_read(self, tensor: Tensor) -> bool:
        return False

    def allows_write(self, tensor: Tensor, overwrites: bool) -> bool:
        return True

    def after_write(self, tensor: Tensor) -> None:
        return None


@functools.lru_cache(1024)
def _covers(written: tuple[_Window, ...], window: _Window, nbytes: int) -> bool:
    """Whether every element of `window` is in one of `written`. A loop asks this at each step."""
    if window in written:
        return True
    written = tuple(other for other in written if other.itemsize == window.itemsize)
    if not written:
        return 0 in window.shape
    with without_function_modes(), without_dispatch_modes():
        marks = torch.zeros(nbytes // window.itemsize, dtype=torch.bool, device="cpu")
        for other in written:
            marks.as_strided(other.shape, other.strides, other.offset).fill_(True)
        return bool(marks.as_strided(window.shape, window.strides, window.offset).all())
