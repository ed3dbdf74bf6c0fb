"""Lets a region work together with the saved-tensor hooks that are in force around it."""

import dataclasses
from typing import TYPE_CHECKING, Any

from torch import Tensor

from .._torch.dispatch import hidden_from_dynamo
from .._torch.modes import Hooks, without_function_modes
from . import reasons
from .usage import Counted, Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder


@dataclasses.dataclass
class _Taken:
    """Stands for a tensor in what an outer pack hook has returned."""

    packed: Any


class AfterOuterHooks:
    """Calls the hooks around the region as autograd would, and drops the tensors they return."""

    def __init__(self, recorder: "Recorder", outer: Hooks, usage: Usage) -> None:
        self._recorder, self._usage = recorder, usage
        self._pack, self._unpack = outer

    @hidden_from_dynamo
    def pack(self, tensor: Tensor) -> tuple[Any, Counted | None]:
        # The recorder may not have seen this result yet, and the hook's operators will read it.
        self._recorder.introduce(tensor)
        returned = self._pack(tensor)
        items = returned if type(returned) in (tuple, list) else [returned]
        taken = [_Taken(self._recorder.pack(x)) if _is_bare(x) else x for x in items]
        if any(isinstance(item, _Taken) for item in taken):
            return type(returned)(taken) if items is returned else taken[0], None
        with without_function_modes():
            nbytes = tensor.numel() * tensor.element_size() * (tensor.grad_fn is not None)
        return returned, Counted(self._usage, nbytes, reasons.OUTER_HOOKS)

    @hidden_from_dynamo
    def unpack(self, packed: tuple[Any, Counted | None]) -> Tensor:
        returned, counted = packed
        if counted is not None:
            return self._unpack(returned)
        if isinstance(returned, _Taken):
            return self._unpack(self._give_back(returned))
        return self._unpack(type(returned)(map(self._give_back, returned)))

    def _give_back(self, item: Any) -> Any:
        """Autograd checks no version under hooks."""
        return self._recorder.unpack_unchecked(item.packed) if isinstance(item, _Taken) else item


def _is_bare(item: Any) -> bool:
    return type(item) is Tensor and not vars(item)
