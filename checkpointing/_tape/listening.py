"""Connects an open region to the patches through which it sees what is no operator."""

import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from .._torch import foreign_patches, patches
from .._torch.dispatch import hidden_from_dynamo
from .._torch.patching import Listener
from .foreign import ForeignWrites
from .kernels import Kernels
from .sharding import Releases
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder
    from .tape import Tape


class Listening:
    def __init__(
        self, recorder: "Recorder", tape: "Tape", usage: Usage, allows_hooks: Callable[[], bool]
    ) -> None:
        foreign_patches.returning_saved_originals(recorder, tape.before_function_backward)
        self._writes, self._modules = ForeignWrites(recorder), 0
        self._active: list[Listener] = []
        self._pending: list[Listener] = [
            (foreign_patches.hook_allowance, allows_hooks),
            (patches.dispatched_operators, allows_hooks),
            *self._writes.listeners(),
            *Kernels(recorder, usage).listeners(),
            *Releases(recorder, tape, usage).listeners(),
        ]

    def start(self) -> None:
        self._pending.append((patches.function_calls, self._call_function))
        self._listen_to_what_is_imported()

    def stop(self) -> None:
        self._pending = []
        for patch, callback in self._active:
            patch.stop_listening(callback)
        self._active = []

    def _listen_to_what_is_imported(self) -> None:
        self._modules = len(sys.modules)
        for listener in [one for one in self._pending if one[0].module in sys.modules]:
            self._pending.remove(listener)
            self._active.append(listener)
            listener[0].listen(listener[1])

    @hidden_from_dynamo
    def _call_function(self, run: Callable[[], Any], function: type, args: Sequence[Any]) -> Any:
        if len(sys.modules) != self._modules:  # Inductor is imported by its first compilation.
            self._listen_to_what_is_imported()
        return self._writes.call_function(run, function, args)
