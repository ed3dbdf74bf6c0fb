"""Names the tensors that the graph holds without saving them, which no hook can drop."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor, UntypedStorage

from .._torch.objects import tangent_of
from .._tree.objects import parts, reachable
from . import reasons
from .usage import Counted, Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder


class Undroppable:
    """The recorder counts their bytes in any case. This tells the report what they are."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._counted: weakref.WeakKeyDictionary[UntypedStorage, Counted]
        self._counted = weakref.WeakKeyDictionary()

    def note_function(self, result: Tensor, recorder: "Recorder") -> None:
        attributes = getattr(result.grad_fn, "__dict__", None)
        for item, _ in reachable([attributes], open_up=_elements) if attributes else ():
            if isinstance(item, Tensor):
                self._note(item, reasons.ON_CONTEXT, recorder)

    def note_tangent(self, saved: Tensor, recorder: "Recorder") -> None:
        if (tangent := tangent_of(saved)) is not None:
            self._note(tangent, reasons.TANGENTS, recorder)

    def _note(self, tensor: Tensor, why: str, recorder: "Recorder") -> None:
        if recorder.has_made(tensor) and (storage := tensor.untyped_storage()) not in self._counted:
            self._counted[storage] = Counted(self._usage, storage.nbytes(), why)


def _elements(item: object) -> list[object]:
    return parts(item) if isinstance(item, (dict, list, tuple)) else []
