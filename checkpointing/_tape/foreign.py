"""Finds the writes that no operator shows: those of NumPy, and of kernels that take a pointer.

What such a write has changed is kept from then on. Verification refuses a replay after one that
was not found.
"""

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._tensors import is_taken_for_constant, is_weight, storage_behind, whole
from .._torch import foreign_patches
from .._torch.dispatch import methods_hidden_from_dynamo
from .._torch.patching import Listener
from . import reasons
from .calls import unobserved_by
from .verification import sketch_on_host

if TYPE_CHECKING:
    from .._native.extension import Recorder, Value


class _Unchanged:
    """The `Contents` of a CPU storage whose pointer a kernel has. It compares them at each use."""

    def __init__(self, tensor: Tensor) -> None:
        self._dtype = tensor.dtype
        self._sketch = sketch_on_host(tensor, self._dtype)

    def allows_read(self, tensor: Tensor) -> bool:
        return sketch_on_host(tensor, self._dtype) == self._sketch

    def allows_write(self, tensor: Tensor, overwrites: bool) -> bool:
        return self.allows_read(tensor)

    def after_write(self, tensor: Tensor) -> None:
        return None


@dataclasses.dataclass
class _Habits:
    """What the calls of one Function, with the same flags, have shown."""

    calls: int = 0
    written: set[int] = dataclasses.field(default_factory=set)  # These are positions.


_habits: weakref.WeakKeyDictionary[type, dict[tuple[bool, ...], _Habits]]
_habits = weakref.WeakKeyDictionary()


def declares_its_writes(function: type) -> bool:
    return function.__module__.startswith(("torch.", "checkpointing."))


@methods_hidden_from_dynamo
class ForeignWrites:
    def __init__(self, recorder: "Recorder") -> None:
        self._recorder = recorder

    def listeners(self) -> list[Listener]:
        return [
            (foreign_patches.numpy_calls, self._share_with_numpy),
            (foreign_patches.pointer_calls, self._give_pointer),
        ]

    def call_function(self, run: Callable[..., Any], function: type, args: Sequence[Any]) -> Any:
        """An extension in C++ takes its pointers unseen, so a Function's arguments are compared.

        That costs a copy, and a wait on an accelerator, so it is done at the first call, the
        second, the fourth and so on. An argument that has changed once is taken to always change.
        """
        if declares_its_writes(function):
            return run()
        if (by_flags := _habits.get(function)) is None:
            by_flags = _habits[function] = {}
        flags = tuple([item for item in args if item is True or item is False])
        habits = by_flags.get(flags) or by_flags.setdefault(flags, _Habits())
        is_checked = not habits.calls & (habits.calls + 1)
        if not (is_checked or habits.written) or not self._is_recording():
            habits.calls += not is_checked
            return run()
        habits.calls += 1
        positions = range(len(args)) if is_checked else habits.written & set(range(len(args)))
        with unobserved_by(self._recorder):
            before = {p: found for p in positions if (found := self._copy_of(args[p])) is not None}
        try:
            return run()
        finally:
            with unobserved_by(self._recorder):
                for position, (value, copy) in before.items():
                    if self._note_a_change(args[position], value, copy, position in habits.written):
                        habits.written.add(position)

    def _copy_of(self, argument: Any) -> tuple["Value", Tensor] | None:
        value = self._recorder.value_of(argument) if isinstance(argument, Tensor) else None
        if value is None or _is_trusted(argument, value):
            return None
        return value, whole(argument.untyped_storage()).clone()

    def _note_a_change(self, tensor: Tensor, value: "Value", copy: Tensor, is_known: bool) -> bool:
        if self._recorder.value_of(tensor) is not value:  # An operator has written to it.
            return False
        if not is_known and torch.equal(copy, whole(tensor.untyped_storage())):
            return False
        if value.stored is not None:
            value.stored.use_copy(copy)
        self._recorder.set_unknown(tensor, reasons.FOREIGN)
        return True

    def _share_with_numpy(self, run: Callable[..., Any], tensor: Tensor, /, **options: Any) -> Any:
        """Weights are often handed to NumPy for a log, and seldom to be written to."""
        if self._recorder.is_observing():
            with unobserved_by(self._recorder):
                value = self._recorder.value_of(tensor)
                if value is not None and value.stored is not None and not value.stored.is_weight:
                    value.stored.copy_in_case()
        return run(tensor, **options)

    def _give_pointer(self, run: Callable[..., int], tensor: Tensor, /) -> int:
        if self._is_recording():
            with unobserved_by(self._recorder):
                self._expect_a_write(tensor)
        return run(tensor)

    def _expect_a_write(self, tensor: Tensor) -> None:
        recorder = self._recorder
        if (value := recorder.value_of(tensor)) is None or _is_trusted(tensor, value):
            return
        if value.stored is not None:
            value.stored.copy_in_case()
        elif value.why_kept is not None:  # Nothing depends on what it holds now.
            return
        if isinstance(contents := recorder.contents_of(tensor), _Unchanged):
            return
        if contents is None and tensor.is_cpu:
            recorder.set_contents(tensor, _Unchanged(tensor))
        else:  # It is a buffer for the kernel to fill, or comparing it would mean a wait.
            recorder.set_unknown(tensor, reasons.FOREIGN)

    def _is_recording(self) -> bool:
        return self._recorder.is_observing() and self._recorder.why_paused != reasons.LOOPS


def _is_trusted(tensor: Tensor, value: "Value") -> bool:
    """Whether it is a weight or a data set that is too large to copy, or is not in memory."""
    storage = storage_behind(tensor)
    if storage is None or storage.nbytes() < tensor.element_size():
        return True
    is_old = value.why_kept is not None if is_weight(tensor) else value.why_kept == reasons.INPUT
    return is_old and is_taken_for_constant(tensor)
