"""Tells a loop which storages from outside its steps those steps read and write."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..._operators import Operator, describe, tensors_among
from ..._tensors import is_plain, storage_behind
from ..._torch.dispatch import DispatchMode, as_without_a_mode, call_kernel, hidden_from_dynamo
from ..._torch.modes import (
    autocast_state_without_a_mode,
    autocasting,
    push_dispatch_mode,
    pushed_dispatch_mode,
    remove_dispatch_mode,
    without_function_modes,
)
from ..._torch.objects import dispatches_in_python, storage_address
from .blanks import copies_a_blank, mark_blank, mark_filled

_READ, _WRITTEN = 1, 2
_LITERAL_BYTES = 64  # `torch.tensor` fills its result with no operator.
_SIMPLE = frozenset({"mm", "addmm", "sum", "mean", "cat", "stack"})


class AccessObserver(DispatchMode):
    supports_higher_order_operators = True
    is_neutral = False  # Under a dispatch mode, some composite operators build other graphs.

    def __init__(self) -> None:
        super().__init__()
        self._listener: Any = None
        self.blanks, self._latest_blank = 0, -1
        self._seen: dict[int | None, int] = {}  # This is keyed by the storage's address.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self, listener: Callable[[Tensor, bool, bool], bool]) -> None:
        self._listener = listener
        push_dispatch_mode(self)

    def stop(self) -> None:
        remove_dispatch_mode(self)
        self._listener = None

    def forget(self) -> None:
        self._seen.clear()

    def ignore(self, tensor: Tensor) -> None:
        with without_function_modes():
            storage = storage_behind(tensor)
            if storage is not None and tensor.nbytes >= storage.nbytes():
                self._seen[storage_address(tensor)] = _READ | _WRITTEN

    def note_result(self, tensor: Tensor) -> None:
        self._seen.setdefault(storage_address(tensor), _READ | _WRITTEN)

    def note(self, tensor: Tensor, reads: bool, writes: bool) -> None:
        access = reads * _READ | writes * _WRITTEN
        seen = self._seen.get(address := storage_address(tensor), 0)
        if seen & access != access:
            is_wanted_again = self._listener(tensor, reads, writes)
            self._seen[address] = seen if is_wanted_again else seen | access

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(op), kwargs or {}
        if operator.is_view and not (operator.written or operator.reads_a_number):
            return operator.call(*args, **kwargs)
        if operator.names and any(map(dispatches_in_python, types)):
            return NotImplemented  # The subclass runs first, and its own calls come back here.
        given = tensors_among((*args, *kwargs.values()) if kwargs else args)
        if operator.written or operator.statistics:
            self._note_writing_call(operator, given, list(operator.written_tensors(args, kwargs)))
        else:
            for tensor in given:
                self.note(tensor, True, False)
        if _is_elementary(op):
            returned = operator.call(*args, **kwargs)
        else:
            is_custom = operator.names and not operator.is_builtin
            autocast = autocast_state_without_a_mode(op) if is_custom else []
            with autocasting(autocast), as_without_a_mode(op):
                if is_custom and given and not operator.has_effects and all(map(is_plain, given)):
                    # Its kernel may write to a tensor that it was not given.
                    with pushed_dispatch_mode(self):
                        returned = call_kernel(op, given, args, kwargs)
                else:
                    returned = operator.call(*args, **kwargs)
        for result in [returned] if type(returned) is Tensor else tensors_among(returned):
            self.note_result(result)
            if operator.is_blank or copies_a_blank(operator.name, args):
                mark_blank(result)
            if operator.is_blank and is_plain(result) and result.nbytes > _LITERAL_BYTES:
                self.blanks, self._latest_blank = self.blanks + 1, storage_address(result) or -1
        return returned

    def _note_writing_call(
        self, operator: Operator, given: list[Tensor], written: list[Tensor]
    ) -> None:
        """Reads come first, since one call may read the storage that it overwrites."""
        uses = collections.Counter(map(id, given)) - collections.Counter(map(id, written))
        for tensor in given:
            if id(tensor) in uses:
                self.note(tensor, True, False)
        for tensor in written:
            self.note(tensor, not operator.overwrites, True)
            if operator.overwrites:
                mark_filled(tensor)
            is_latest = operator.overwrites and storage_address(tensor) == self._latest_blank
            if is_latest and tensor.nbytes >= tensor.untyped_storage().nbytes():
                self.blanks, self._latest_blank = self.blanks - 1, -1


@functools.cache
def _is_elementary(op: Any) -> bool:
    """Whether its kernel is too simple to miss the dispatch keys that a mode takes from it."""
    operator = describe(op)
    is_simple = operator.is_builtin and (torch.Tag.pointwise in op.tags or operator.name in _SIMPLE)
    return is_simple and not operator.written
