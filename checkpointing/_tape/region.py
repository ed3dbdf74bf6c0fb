"""Opens and closes one recorded region of this thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from .. import _native
from .._errors import CheckpointError
from .._storage import Tier
from .._torch import modes
from .._torch.modes import Hooks
from .._torch.objects import is_capturing_a_graph, is_under_torch_func
from . import calls, errors, reasons
from .blocks import Blocks, EveryFewOperators
from .budget import Budget, Wish
from .keeping import Keep, KeptModules
from .report import Report
from .usage import Usage
from .waiting import waiting

if TYPE_CHECKING:
    from .._native.extension import Recorder
    from .tape import Tape


class _Region:
    """What an open region has changed on its thread."""

    def __init__(self, recorder: "Recorder", tape: "Tape", usage: Usage, keep: Keep) -> None:
        # These use private names of PyTorch's as they are imported.
        from .._torch.step_patches import watched_pair
        from .hooks import AfterOuterHooks
        from .listening import Listening

        self.recorder, self.usage, self.has_ended = recorder, usage, False
        self._hooks: Hooks = recorder.pack, recorder.unpack
        if (outer := modes.saved_tensor_hooks()) is not None:
            after = AfterOuterHooks(recorder, outer, usage)
            self._hooks = after.pack, after.unpack
        self._hooks = watched_pair(self._hooks) or self._hooks  # A loop around it verifies these.
        recorder.kept_operators = list(keep.operators)
        self._kept_modules = KeptModules(keep, recorder)
        self._was_multithreaded = torch.autograd.is_multithreading_enabled()
        hooks = self._hooks
        self._listening = Listening(
            recorder, tape, usage, lambda: outer is None and modes.saved_tensor_hooks() == hooks
        )

    def is_in_force(self) -> bool:
        """Whether its saved-tensor hooks are, with no others on top of them."""
        return modes.saved_tensor_hooks() == self._hooks

    def open(self) -> None:
        _thread.region = self
        modes.set_multithreading(False)  # Otherwise a backward inside would not be recorded.
        self._listening.start()
        modes.push_saved_tensor_hooks(self._hooks)
        self._kept_modules.watch()
        self.recorder.start()

    def close(self) -> None:
        """Undoes however much of `open` is still in force. Another thread cannot do that."""
        self.has_ended = True
        self._kept_modules.stop()
        if _thread.region is self:
            self.recorder.stop()
            modes.remove_saved_tensor_hooks(self._hooks)
            self._listening.stop()
            modes.set_multithreading(self._was_multithreaded)
            _thread.region = None


class _Thread(threading.local):
    region: _Region | None = None


_thread = _Thread()


@contextlib.contextmanager
def recording(
    budget: Wish, block_size: int | None, keep: Keep, tier: Tier, *, verify: bool
) -> Iterator[Report]:
    from .tape import Tape  # It uses private names of PyTorch's as it is imported.

    if block_size == 0 or torch.is_inference_mode_enabled():
        yield Report(Usage.of_nothing())
        return
    if _thread.region is not None and _thread.region.has_ended:
        _thread.region.close()  # A generator that held it was finished on another thread.
    if _thread.region is not None:
        yield Report(_thread.region.usage)
        return
    _require_that_it_can_start()
    native = _native.implementation()
    usage = Usage(native.Counts(), native.NAME)
    is_free = block_size is None or budget is not None
    blocks = Blocks(usage) if is_free else EveryFewOperators(usage, block_size or 0)
    tape = Tape(usage, Budget(budget, usage), blocks, tier)
    recorder = native.Recorder(tape, usage.counts, verify)
    tape.attach(recorder)
    waiting.make_way_for(tape)
    region = _Region(recorder, tape, usage, keep)
    try:
        region.open()
        yield Report(usage)
    finally:
        try:
            region.close()
        finally:
            region.close()  # An interrupt may have cut the call above short.
            tape.close()
    tape.finish()
    waiting.add(tape)


def open_region() -> _Region | None:
    """This thread's region, if it is recording the caller."""
    region = _thread.region
    if region is None or region.recorder.why_paused or not region.is_in_force():
        return None
    return region if calls.can_record(region.recorder) else None


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """A checkpointed loop drops and replays its own graphs, so only its writes are followed."""
    if (region := _thread.region) is None:
        yield
        return
    why = region.recorder.why_paused
    try:
        region.recorder.why_paused = reasons.LOOPS
        is_lifted = region.is_in_force()
        with modes.without_top_saved_tensor_hooks() if is_lifted else contextlib.nullcontext():
            yield
    finally:
        region.recorder.why_paused = why


def _require_that_it_can_start() -> None:
    if is_under_torch_func() and not modes.allows_saved_tensor_hooks():
        raise CheckpointError(
            "rematerialize cannot start under torch.func.grad, vjp or jacrev, which keep their own "
            "graph. Put the with statement around the transform, or use torch.autograd.grad."
        )
    if is_capturing_a_graph():
        raise errors.capturing()
