"""Opens and closes one recorded region of this thread."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import torch

from .. import _native
from .._errors import CheckpointError, warn
from .._sizes import format_bytes
from .._storage import Tier
from .._torch import modes, patches
from .._torch.modes import Hooks
from .._torch.objects import is_capturing_a_graph, is_under_torch_func
from . import errors, reasons
from .placement import EveryFewOperators, Placement, WithinBudget
from .report import Report, Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder

_NOTICEABLE = 1 << 22  # Keeping fewer bytes is not worth a warning.


class _Region:
    """What an open region has changed on its thread."""

    def __init__(self, recorder: "Recorder", usage: Usage) -> None:
        from .hooks import AfterOuterHooks  # It uses private names of PyTorch's as it is imported.

        self.recorder, self.usage, self.has_ended = recorder, usage, False
        self._hooks: Hooks = recorder.pack, recorder.unpack
        if (outer := modes.saved_tensor_hooks()) is not None:
            after = AfterOuterHooks(recorder, outer, usage)
            self._hooks = after.pack, after.unpack
        self._was_multithreaded = torch.autograd.is_multithreading_enabled()
        hooks = self._hooks
        self._listeners: list[tuple[Any, Callable[..., Any]]] = [
            (patches.hook_allowance, lambda: outer is None and modes.saved_tensor_hooks() == hooks),
            (patches.numpy_watch, lambda tensor: recorder.before_foreign_write(tensor)),
        ]

    def is_in_force(self) -> bool:
        """Whether its saved-tensor hooks are, with no others on top of them."""
        return modes.saved_tensor_hooks() == self._hooks

    def open(self) -> None:
        _thread.region = self
        modes.set_multithreading(False)  # Otherwise a backward inside would not be recorded.
        for patch, listener in self._listeners:
            patch.listen(listener)
        modes.push_saved_tensor_hooks(self._hooks)
        self.recorder.start()

    def close(self) -> None:
        """Undoes however much of `open` is still in force. Another thread cannot do that."""
        self.has_ended = True
        if _thread.region is self:
            self.recorder.stop()
            modes.remove_saved_tensor_hooks(self._hooks)
            for patch, listener in self._listeners:
                patch.stop_listening(listener)
            modes.set_multithreading(self._was_multithreaded)
            _thread.region = None


class _Thread(threading.local):
    region: _Region | None = None


_thread = _Thread()


@contextlib.contextmanager
def recording(
    budget: int | None, block_size: int | None, tier: Tier, *, verify: bool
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
    placement = _placement(usage, budget, block_size)
    tape = Tape(usage, placement, tier)
    recorder = native.Recorder(tape, usage.counts, verify)
    tape.recorder = cast("Recorder", weakref.proxy(recorder))
    patches.returning_saved_originals(recorder)
    region = _Region(recorder, usage)
    try:
        region.open()
        yield Report(usage)
    finally:
        try:
            region.close()
        finally:
            region.close()  # An interrupt may have cut the call above short.
            tape.close()
    placement.finish(recorder.history)
    placement.check()
    tier.flush()
    _warn_if_little_is_saved(usage)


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


def _placement(usage: Usage, budget: int | None, block_size: int | None) -> Placement:
    if budget is not None:
        return WithinBudget(usage, budget)
    return Placement(usage) if block_size is None else EveryFewOperators(usage, block_size)


def _warn_if_little_is_saved(usage: Usage) -> None:
    kept = usage.most_kept
    if kept.total() > _NOTICEABLE and 2 * kept.total() > usage.most_saved > 0:
        why, size = kept.most_common(1)[0]
        warn(
            f"rematerialize saves little memory: it keeps {format_bytes(kept.total())} that it "
            f"cannot replay, where autograd would hold {format_bytes(usage.most_saved)}. Of that, "
            f"{format_bytes(size)} are {why}. A loop such as checkpointing.scan runs the Python "
            "again, and can replay those too."
        )
