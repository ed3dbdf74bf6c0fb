"""Saves a tensor that a body may update in place."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import SMALL, checksum, is_freed, may_repeat_elements
from .._torch.objects import set_version, version


class _Value(NamedTuple):
    version: int
    copy: Tensor | None
    grad: Tensor | None = None


class TensorSaver:
    """Holds a plain tensor weakly, and at first follows only its version and its `.grad`.

    That is enough to keep a replay from leaving the tensor changed. After `keep_copy`, snapshots
    hold its values, so a replay also finds what the forward pass found. Equal values share a copy.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.size = weakref.ref(tensor), tensor.nbytes
        self.baseline = self._last = _Value(version(tensor), None)
        self._grad = _grad_mark(tensor)
        self._checksum: Tensor | None = None
        self._silent = self._written = self._accumulates = False
        self.lasting = False  # Whether a large copy is kept although no step has written yet.

    @property
    def copied(self) -> bool:
        return self._last.copy is not None

    @property
    def nbytes(self) -> int:
        return self.size * (self.copied and self._written)

    @property
    def idle(self) -> bool:
        return not (self.copied or self._written or self._accumulates)

    def keep_copy(self, *, silent: bool, lasting: bool = False) -> "TensorSaver":
        """`silent` says that a write may bypass the version counter, as batch norm's do."""
        self._silent |= silent
        self.lasting |= lasting
        tensor = self._readable()
        if not (tensor is None or self.copied or self.notice() or may_repeat_elements(tensor)):
            self.baseline = self._last = _Value(version(tensor), tensor.detach().clone())
        return self

    def keep_checksum(self) -> None:
        """For a tensor that is too large to copy: finds out whether it was written to silently."""
        if self._checksum is None and not self.copied and (tensor := self._readable()) is not None:
            self._checksum = checksum(tensor)

    def settle(self) -> None:
        """Drops the copy of a large tensor that no step has written to, unless it is `lasting`."""
        if self.copied and self.size > SMALL and not self.lasting:
            self.save()
            if not self._written:
                self.baseline = self._last = _Value(self._last.version, None)

    def finish(self, *, insist: bool) -> None:
        """Ends the forward pass. With `insist`, even a large copy of a constant is kept."""
        self.lasting = insist
        self.settle()
        if self._checksum is not None and (tensor := self._readable()) is not None:
            self._written |= not torch.equal(self._checksum, checksum(tensor))
        self.notice()

    def notice(self) -> bool:
        """Whether the forward pass is known to have written to the tensor."""
        if (tensor := self._tensor()) is not None:
            self._written |= version(tensor) != self.baseline.version
            self._accumulates |= _grad_mark(tensor) != self._grad
        return self._written

    def save(self, live: bool = False) -> _Value:
        if (tensor := self._readable()) is None:
            return self._last
        now = version(tensor)
        if not self.copied:
            value = _Value(now, tensor.detach().clone() if live and self._written else None)
        elif self._holds(tensor, self._last):
            value = self._last
        else:
            value = self._last = _Value(now, tensor.detach().clone())
            self._written |= not live
        return value._replace(grad=tensor.grad) if live and self._accumulates else value

    def load(self, saved: _Value) -> None:
        if (tensor := self._readable()) is None:
            return
        if self._accumulates:  # The body calls `backward`, and that must count only once.
            tensor.grad = saved.grad
        # Versions are rewound, so an equal one proves nothing about a tensor that is written to.
        if saved.copy is not None and (self._written or not self._holds(tensor, saved)):
            if tensor.shape == saved.copy.shape:
                tensor.data.copy_(saved.copy)
            else:
                tensor.data = saved.copy.clone()
            # Restore the version too, so that autograd's check of saved tensors is unaffected.
            set_version(tensor, saved.version)
            if self.copied:
                self._last = _Value(saved.version, saved.copy)

    def _holds(self, tensor: Tensor, value: _Value) -> bool:
        if value.copy is None or version(tensor) != value.version:
            return False
        if tensor.is_cpu or (self._silent and self.size > SMALL):
            return _same(tensor.detach(), value.copy)
        return not self._silent  # A copy costs less than a comparison that stalls an accelerator.

    def _readable(self) -> Tensor | None:
        tensor = self._tensor()
        return None if tensor is None or is_freed(tensor) else tensor


def _same(one: Tensor, other: Tensor) -> bool:
    if one.device != other.device or one.dtype != other.dtype or one.shape != other.shape:
        return False
    # A constant that holds a NaN is equal to no copy, yet a large one must not be copied again.
    return torch.equal(one, other) or (
        one.nbytes > SMALL and bool(one.ne(other).eq(one.isnan() & other.isnan()).all())
    )


def _grad_mark(tensor: Tensor) -> tuple[int, int] | None:
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else (id(grad), version(grad))
