"""Opens and closes one recorded region of this thread."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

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


class _Region(NamedTuple):
    recorder: "Recorder"
    hooks: Hooks
    outer_hooks: Hooks | None
    usage: Usage

    def is_in_force(self) -> bool:
        """Whether its saved-tensor hooks are, with no others on top of them."""
        return modes.saved_tensor_hooks() == self.hooks


class _Thread(threading.local):
    region: _Region | None = None


_thread = _Thread()


@contextlib.contextmanager
def recording(
    budget: int | None, block_size: int | None, tier: Tier, *, verify: bool
) -> Iterator[Report]:
    # These use private names of PyTorch's as they are imported.
    from .hooks import AfterOuterHooks
    from .tape import Tape

    if block_size == 0 or torch.is_inference_mode_enabled():
        yield Report(Usage.of_nothing())
        return
    if _thread.region is not None:
        yield Report(_thread.region.usage)
        return
    _require_that_it_can_start()
    native = _native.implementation()
    usage = Usage(native.Counts(), native.NAME)
    placement = _placement(usage, budget, block_size)
    tape = Tape(usage, placement, tier)
    recorder = native.Recorder(tape, usage.counts, verify)
    tape.recorder = weakref.proxy(recorder)
    patches.returning_saved_originals(recorder)
    hooks = recorder.pack, recorder.unpack
    if (outer_hooks := modes.saved_tensor_hooks()) is not None:
        after = AfterOuterHooks(recorder, outer_hooks, usage)
        hooks = after.pack, after.unpack
    with contextlib.ExitStack() as stack:
        stack.callback(tape.close)
        _open(_Region(recorder, hooks, outer_hooks, usage), stack)
        yield Report(usage)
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


def _open(region: _Region, stack: contextlib.ExitStack) -> None:
    """Each change is made after what undoes it is on the stack, since an interrupt may come."""
    stack.callback(setattr, _thread, "region", None)
    _thread.region = region
    # A backward inside would otherwise run on threads that are not recorded.
    stack.callback(modes.set_multithreading, torch.autograd.is_multithreading_enabled())
    modes.set_multithreading(False)
    stack.enter_context(
        patches.allowing_saved_tensor_hooks(
            lambda: region.outer_hooks is None and region.is_in_force()
        )
    )
    stack.enter_context(patches.watching_numpy(region.recorder.before_foreign_write))
    stack.callback(modes.remove_saved_tensor_hooks, region.hooks)
    modes.push_saved_tensor_hooks(region.hooks)
    stack.callback(region.recorder.stop)
    region.recorder.start()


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
