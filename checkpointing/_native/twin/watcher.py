"""Looks at the calls that an opaque operator's kernel makes."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._operators import describe, flat_results
from ..._tensors import storage_behind
from ..._torch import modes
from ..._torch.dispatch import DispatchMode, as_without_a_mode, call_kernel, hidden_from_dynamo
from .record import Counts

_SMALL = 256  # A small result after the first is often a seed, which is not always filled.


class Watcher(DispatchMode):
    """An opaque call is repeated as a whole, which is wrong if its kernel has an effect."""

    supports_higher_order_operators = True

    def __init__(self, counts: Counts) -> None:
        super().__init__()
        self._counts, self.has_seen_effects = counts, False
        self._workspaces: list[weakref.ref[UntypedStorage]] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def call(
        self, op: Any, tensors: Sequence[Tensor], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if not tensors:  # No dispatch key then leads to its kernel, so it cannot be watched.
            self._note_effect()
            return op(*args, **kwargs)
        with modes.pushed_dispatch_mode(self):
            return call_kernel(op, tensors, args, kwargs)

    def may_have_gaps(self, result: Tensor, index: int) -> bool:
        """Whether the kernel may have left some bytes of that result unwritten."""
        storage = result.untyped_storage()
        if result.nbytes < storage.nbytes() or (index > 0 and result.nbytes <= _SMALL):
            return True
        return any(workspace() is storage for workspace in self._workspaces)

    @hidden_from_dynamo
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = describe(op), kwargs or {}
        if operator.has_effects or isinstance(kwargs.get("generator"), torch.Generator):
            self._note_effect()
        with as_without_a_mode(op):
            returned = operator.call(*args, **kwargs)
        for result in flat_results(returned)[1:] if operator.has_workspace else ():
            if isinstance(result, Tensor) and (storage := storage_behind(result)) is not None:
                self._workspaces.append(weakref.ref(storage))
        return returned

    def _note_effect(self) -> None:
        self.has_seen_effects = True
        self._counts.effects += 1
