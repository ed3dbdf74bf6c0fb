"""Saves a tensor that a body can name: its `.grad`, its `.data`, and its values if it is small."""

import dataclasses
import weakref
from typing import Any

import torch
from torch import Tensor

from .._storage import duplicate
from .._tensors import SMALL, is_freed, may_repeat_elements
from .._torch.objects import grad_mark, set_version, storage_address, version
from .savers import Saver


@dataclasses.dataclass
class _Value:
    version: int
    memory: Tensor | None = None  # What its `.data` was, if the body assigns to that.
    copy: Tensor | None = None
    grad: Tensor | None = None


class TensorSaver(Saver):
    """Holds a plain tensor weakly, and follows its `.grad` and which memory its `.data` is.

    `Writes` looks after the values in that memory. After `keep_copy`, snapshots hold the values
    instead, and equal ones share a copy.
    """

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self.size = weakref.ref(tensor), tensor.nbytes
        # Snapshots share this object until something changes, so a copy serves earlier ones too.
        self.baseline = self._last = _Value(version(tensor), tensor.data)
        self._place = _place(tensor)  # It is empty if the next snapshot has to be a new one.
        self._grad = grad_mark(tensor)
        self._is_changed = self._accumulates = self._expects_writes = self._is_finished = False

    @property
    def is_copied(self) -> bool:
        return self._last.copy is not None and self._last.memory is None

    @property
    def nbytes(self) -> int:
        return self.size * self._is_changed

    def expect_writes(self) -> None:
        """The observer has seen a write to its storage."""
        self._expects_writes = True

    def has_any_of(self, pointers: list[int]) -> bool:
        """Whether its storage holds one of those addresses of the host."""
        if (tensor := self._tensor()) is None or not tensor.is_cpu:
            return False
        start, size = (storage := tensor.untyped_storage()).data_ptr(), storage.nbytes()
        return any(start <= pointer < start + size for pointer in pointers)

    def keep_copy(self) -> "TensorSaver":
        self.settle()
        tensor = self._readable()
        if not (
            tensor is None or self.is_copied or self._is_changed or may_repeat_elements(tensor)
        ):
            last = self._last
            last.version, last.copy, last.memory = version(tensor), tensor.detach().clone(), None
        return self

    def settle(self) -> None:
        """Notices that its `.data` has been assigned to, or its shape changed in place."""
        if (old := self._last.memory) is None or (tensor := self._tensor()) is None:
            return
        if (place := _place(tensor)) == self._place:
            return
        self._place = place
        # A weight that is swapped or partitioned only moves, and the replay's hooks move it again.
        is_away = any(not t.numel() or is_freed(t) for t in (old, tensor))
        may_move = not (self._is_changed or self._expects_writes)
        if may_move and (is_away or old.device != tensor.device or _same(old, tensor)):
            self._last.memory = tensor.data
        else:
            self._last, self._is_changed = _Value(version(tensor), tensor.data), True
            if self._is_finished:  # `Writes` does not follow the memory that a replay has made.
                self._last.copy, self._place = duplicate(tensor.detach()), ()

    def check_gradient(self) -> None:
        if (tensor := self._readable()) is not None:
            self._accumulates |= grad_mark(tensor) != self._grad

    def finish(self) -> bool:
        self.settle()
        self._is_finished = True
        if (tensor := self._readable()) is None:
            self._last = self.baseline = _Value(0)
            return False
        if version(tensor) != self.baseline.version and (
            self.is_copied or not self._expects_writes
        ):
            # Without a copy, another thread has written to it. That cannot be rewound, but with a
            # copy from now on, what a replay writes is undone.
            self.keep_copy()
            self._is_changed = True
        if not self._is_changed:
            self.baseline.memory = None
        return self.is_copied or self._is_changed or self._accumulates

    def save(self, live: bool = False) -> _Value:
        if live and self._last.memory is not None and (tensor := self._tensor()) is not None:
            return _Value(version(tensor), tensor.data, grad=tensor.grad)
        self.settle()
        if not (self.is_copied or self._accumulates) or (tensor := self._tensor()) is None:
            return self._last
        if is_freed(tensor):  # It is a weight that is released between its uses.
            self._last.copy = None
        elif self.is_copied and not _holds(tensor, self._last):
            self._last = _Value(version(tensor), copy=tensor.detach().clone())
            self._is_changed |= not live
        is_with_grad = live and self._accumulates
        return dataclasses.replace(self._last, grad=tensor.grad) if is_with_grad else self._last

    def load(self, saved: _Value) -> None:
        is_idle = saved.copy is None and not (self._is_changed or self._accumulates)
        if is_idle or (tensor := self._readable()) is None:
            return
        if self._accumulates:  # The body calls `backward`, and that must count only once.
            tensor.grad = saved.grad
        if saved.memory is not None and self._is_changed:
            tensor.data = saved.memory if saved.copy is None else duplicate(saved.copy)
            self._place = _place(tensor) if saved.copy is None else ()
        # Versions are rewound, so an equal one proves nothing about a tensor that is written to.
        elif saved.copy is None or (not self._is_changed and _holds(tensor, saved)):
            return
        elif _is_alike(tensor, saved.copy):
            tensor.data.copy_(saved.copy)
        else:
            tensor.data = saved.copy.clone()
        # Restore the version too, so that autograd's check of saved tensors is unaffected.
        set_version(tensor, saved.version)
        self._last = _Value(saved.version, saved.memory, saved.copy)

    def _readable(self) -> Tensor | None:
        tensor = self._tensor()
        return None if tensor is None or is_freed(tensor) else tensor


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return storage_address(tensor), tensor.storage_offset(), tensor.shape, tensor.stride()


def _holds(tensor: Tensor, value: _Value) -> bool:
    if value.copy is None or version(tensor) != value.version:
        return False
    # Batch norm raises no version, and a small copy costs less than a wait for an accelerator.
    return (tensor.is_cpu or tensor.nbytes > SMALL) and _same(tensor, value.copy)


def _is_alike(one: Tensor, other: Tensor) -> bool:
    return one.shape == other.shape and one.dtype is other.dtype and one.device == other.device


def _same(one: Tensor, other: Tensor) -> bool:
    if not _is_alike(one, other):
        return False
    # A constant that holds a NaN is equal to no copy, yet a large one must not be copied again.
    return torch.equal(one, other) or (
        one.nbytes > SMALL and bool(one.ne(other).eq(one.isnan() & other.isnan()).all())
    )
