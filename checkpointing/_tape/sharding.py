"""Follows weights that are in memory only while their layer runs, as under `fully_shard`.

Hooks release such a weight after the layer's forward, and gather it again before its backward. So
the record holds no copy of it, and a block ends at each release: a replay then needs only the
weights of the layer that backward is in.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, UntypedStorage, nn

from .._tensors import SMALL, storage_behind, whole
from .._torch import foreign_patches
from .._torch.dispatch import methods_hidden_from_dynamo
from .._torch.patching import Listener
from . import errors
from .calls import unobserved_by
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder, Value
    from .tape import Tape


class AwaitedWeight:
    """Stands in the record for a weight that has been released, and is read where it comes back."""

    is_held = True

    def __init__(
        self, storage: UntypedStorage, nbytes: int, parameter: nn.Parameter | None
    ) -> None:
        self._nbytes, self._parameter = nbytes, parameter
        # A parameter that has been given other memory leaves this to any view that autograd saved.
        self._storage = weakref.ref(storage)
        self._held = storage if parameter is None else None

    def get(self) -> Tensor:
        present = None if self._parameter is None else storage_behind(self._parameter)
        for storage in (present, self._storage()):
            if storage is not None and storage.nbytes() == self._nbytes:
                return whole(storage)
        raise errors.not_gathered()

    def copy(self) -> None:
        """A write to its memory is the one that gathers it again."""


@methods_hidden_from_dynamo
class Releases:
    def __init__(self, recorder: "Recorder", tape: "Tape", usage: Usage) -> None:
        self._recorder, self._tape, self._usage = recorder, tape, usage

    def listeners(self) -> list[Listener]:
        return [
            (foreign_patches.storage_resizes, self._resize),
            (foreign_patches.parameter_assignments, self._assign),
        ]

    def _resize(self, run: Callable[..., Any], storage: UntypedStorage, nbytes: int) -> Any:
        if nbytes < storage.nbytes() and self._recorder.is_observing():
            with unobserved_by(self._recorder):
                base = whole(storage).data  # Any version but the first would count as a write.
                if (value := self._recorder.value_of(base)) is not None:
                    self._before_freeing(value, base)
                self._cut_after_loops(storage)
        return run(storage, nbytes)

    def _before_freeing(self, value: "Value", base: Tensor) -> None:
        is_weight = value.stored is not None and value.stored.is_parameter
        # A storage from before the region that is filled and freed in it is a gathered weight too.
        is_gathered = value.position >= 0 and not self._recorder.has_made(base)
        if is_weight or is_gathered:
            self._await(value, base, None)
        elif value.stored is not None:
            value.stored.copy_in_case()

    def _assign(self, run: Callable[..., None], weight: nn.Parameter, data: Any) -> None:
        found = None
        if isinstance(data, Tensor) and self._recorder.is_observing():
            with unobserved_by(self._recorder):
                found = self._released(weight, data)
                if data.numel() < weight.numel():
                    self._cut_after_loops(storage_behind(weight))
        run(weight, data)
        if found is not None:
            with unobserved_by(self._recorder):
                self._await(*found, weight)

    def _await(self, value: "Value", base: Tensor, parameter: nn.Parameter | None) -> None:
        if value.stored is None or not value.stored.is_a_copy:
            value.stored = AwaitedWeight(base.untyped_storage(), value.nbytes, parameter)
            value.sever()
            self._recorder.disown(base)
            self._tape.cut_for_good()

    def _cut_after_loops(self, released: UntypedStorage | None) -> None:
        if self._usage.weights_of_loops.pop(id(released), None) is not None:
            self._tape.cut_for_good()

    def _released(self, weight: nn.Parameter, data: Tensor) -> tuple["Value", Tensor] | None:
        """Its value and its storage, if it is about to get a shard or a placeholder for those."""
        storage = storage_behind(weight)
        if storage is None or data.numel() >= weight.numel() or weight.nbytes <= SMALL:
            return None
        # Holding memory from before the region costs nothing, and other weights may share a buffer.
        if not self._recorder.has_made(weight) or 2 * weight.nbytes <= storage.nbytes():
            return None
        value = self._recorder.value_of(weight)
        return None if value is None else (value, whole(storage))
