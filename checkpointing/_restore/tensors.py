"""Saves a tensor that a body can name, against the changes that no operator shows."""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from .._tensors import SMALL, is_freed, may_repeat_elements
from .._torch.objects import set_version, storage_address, version
from .savers import Saver


@dataclasses.dataclass
class _Value:
    version: int
    copy: Tensor | None = None
    grad: Tensor | None = None


class TensorSaver(Saver):
    """Holds a plain tensor weakly, and at first follows only its `.grad` and its `.data`.

    After `keep_copy`, or once the body has assigned other values to its `.data`, snapshots hold its
    values. Equal values share a copy.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.size = weakref.ref(tensor), tensor.nbytes
        # Snapshots share this object until there is a copy, so that they all get the first one.
        self.baseline = self._last = _Value(version(tensor))
        self._memory: Tensor | None = tensor.data  # An assignment leaves the old values here.
        self.address = storage_address(tensor)  # That of `_memory`.
        self._grad = _grad_mark(tensor)
        self._is_written = self._accumulates = False

    @property
    def is_copied(self) -> bool:
        return self._last.copy is not None

    @property
    def nbytes(self) -> int:
        return self.size * self._is_written

    def keep_copy(self) -> "TensorSaver":
        tensor = self._readable()
        if not (tensor is None or self.is_copied or may_repeat_elements(tensor)):
            self.baseline.version, self.baseline.copy = version(tensor), tensor.detach().clone()
            self._memory = None
        return self

    def settle(self) -> None:
        if (tensor := self._tensor()) is not None:
            self._notice_assignment(tensor)

    def finish(self) -> bool:
        self.settle()
        self._memory = None
        if (tensor := self._tensor()) is not None:
            self._accumulates |= _grad_mark(tensor) != self._grad
            self._is_written |= self.is_copied and version(tensor) != self.baseline.version
        return self.is_copied or self._accumulates

    def save(self, live: bool = False) -> _Value:
        if self._memory is not None:
            self.settle()
        if not (self.is_copied or self._accumulates) or (tensor := self._readable()) is None:
            return self._last
        if self.is_copied and not _holds(tensor, self._last):
            self._last = _Value(version(tensor), tensor.detach().clone())
            self._is_written |= not live
        is_with_grad = live and self._accumulates
        return dataclasses.replace(self._last, grad=tensor.grad) if is_with_grad else self._last

    def load(self, saved: _Value) -> None:
        if (saved.copy is None and not self._accumulates) or (tensor := self._readable()) is None:
            return
        if self._accumulates:  # The body calls `backward`, and that must count only once.
            tensor.grad = saved.grad
        # Versions are rewound, so an equal one proves nothing about a tensor that is written to.
        if saved.copy is not None and (self._is_written or not _holds(tensor, saved)):
            if _layout(tensor) == _layout(saved.copy):
                tensor.data.copy_(saved.copy)
            else:
                tensor.data = saved.copy.clone()
            # Restore the version too, so that autograd's check of saved tensors is unaffected.
            set_version(tensor, saved.version)
            self._last = _Value(saved.version, saved.copy)

    def _notice_assignment(self, tensor: Tensor) -> None:
        old = self._memory
        if old is None or self.address == storage_address(tensor):
            return
        # A weight that is swapped or partitioned only moves, and the replay's hooks move it again.
        is_away = any(not t.numel() or is_freed(t) for t in (old, tensor))
        if is_away or old.device != tensor.device or _same(old, tensor.detach()):
            self._memory, self.address = tensor.data, storage_address(tensor)
        else:
            self.baseline.copy, self._memory, self._is_written = old, None, True

    def _readable(self) -> Tensor | None:
        tensor = self._tensor()
        return None if tensor is None or is_freed(tensor) else tensor


def _holds(tensor: Tensor, value: _Value) -> bool:
    if value.copy is None or version(tensor) != value.version:
        return False
    # Batch norm raises no version, and a small copy costs less than a wait for an accelerator.
    return (tensor.is_cpu or tensor.nbytes > SMALL) and _same(tensor.detach(), value.copy)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _same(one: Tensor, other: Tensor) -> bool:
    if _layout(one) != _layout(other):
        return False
    # A constant that holds a NaN is equal to no copy, yet a large one must not be copied again.
    return torch.equal(one, other) or (
        one.nbytes > SMALL and bool(one.ne(other).eq(one.isnan() & other.isnan()).all())
    )


def _grad_mark(tensor: Tensor) -> tuple[int, int] | None:
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else (id(grad), version(grad))
