"""Tells a loop which storages from outside its steps those steps read and write."""

import contextlib
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..._operators import describe, tensors_among
from ..._torch.dispatch import DispatchMode, as_without_a_mode, hidden_from_dynamo
from ..._torch.modes import (
    autocast_state_without_a_mode,
    autocasting,
    push_dispatch_mode,
    remove_dispatch_mode,
)
from ..._torch.objects import dispatches_in_python, storage_address

_READ, _WRITTEN = 1, 2
_NOTHING = contextlib.nullcontext()


class AccessObserver(DispatchMode):
    supports_higher_order_operators = True
    is_neutral = False  # Under a dispatch mode, some composite operators build other graphs.

    def __init__(self) -> None:
        super().__init__()
        self._listener: Any = None
        self._seen: dict[int | None, int] = {}  # This is keyed by the storage's address.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self, listener: Callable[[Tensor, bool, bool], None]) -> None:
        self._listener = listener
        push_dispatch_mode(self)

    def stop(self) -> None:
        remove_dispatch_mode(self)
        self._listener = None

    def forget(self) -> None:
        self._seen.clear()

    def ignore(self, tensor: Tensor) -> None:
        self._seen[storage_address(tensor)] = _READ | _WRITTEN

    def note(self, tensor: Tensor, reads: bool, writes: bool) -> None:
        access = reads * _READ | writes * _WRITTEN
        seen = self._seen.get(address := storage_address(tensor), 0)
        if seen & access != access:
            self._seen[address] = seen | access
            self._listener(tensor, reads, writes)

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(op), kwargs or {}
        if operator.is_view and not (operator.written or operator.reads_a_number):
            return operator.call(*args, **kwargs)
        if operator.names and any(map(dispatches_in_python, types)):
            return NotImplemented  # The subclass runs first, and its own calls come back here.
        writes = operator.written or operator.statistics
        written = list(operator.written_tensors(args, kwargs)) if writes else []
        for tensor in (given := tensors_among((*args, *kwargs.values()))):
            if not written or sum(t is tensor for t in given) > sum(t is tensor for t in written):
                self.note(tensor, True, False)
        for tensor in written:
            self.note(tensor, not operator.overwrites, True)
        is_custom = operator.names and not operator.is_builtin
        with (
            autocasting(autocast_state_without_a_mode(op)) if is_custom else _NOTHING,
            as_without_a_mode(op),
        ):
            returned = operator.call(*args, **kwargs)
        for result in tensors_among([returned]):
            self._seen.setdefault(storage_address(result), _READ | _WRITTEN)
        return returned
