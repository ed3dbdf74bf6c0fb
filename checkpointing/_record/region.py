"""Opens and closes one recorded region of this thread."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import CheckpointError, warn
from .._sizes import format_bytes
from .._storage import Tier
from .._torch import modes
from .._torch.objects import is_under_torch_func
from .._torch.patches import allowing_saved_tensor_hooks
from .placement import EveryFewOperators, Placement, WithinBudget
from .report import Report, Usage
from .saved import SavedTensors

_NOTICEABLE = 1 << 22  # Keeping fewer bytes is not worth a warning.


class _Thread(threading.local):
    recorder: Any = None


_thread = _Thread()


def _in_force() -> Any:
    """This thread's recorder, unless other saved-tensor hooks have been put on top of its own."""
    recorder, hooks = _thread.recorder, modes.saved_tensor_hooks()
    return (
        recorder if recorder is not None and hooks and hooks[1] == recorder.saved.unpack else None
    )


@contextlib.contextmanager
def recording(
    budget: int | None, block_size: int | None, tier: Tier, *, verify: bool
) -> Iterator[Report]:
    # These two use private names of PyTorch's as they are imported.
    from .packing import pack
    from .recorder import Recorder

    usage = Usage()
    if block_size == 0 or torch.is_inference_mode_enabled():
        yield Report(usage)
        return
    if (enclosing := _in_force()) is not None:
        yield Report(enclosing.placement.usage)
        return
    if is_under_torch_func() and not modes.allows_saved_tensor_hooks():
        raise CheckpointError(
            "rematerialize cannot start under torch.func.grad, vjp or jacrev, which keep their own "
            "graph. Put the with statement around the transform, or use torch.autograd.grad."
        )
    placement: Placement
    if budget is not None:
        placement = WithinBudget(usage, tier, budget)
    elif block_size is not None:
        placement = EveryFewOperators(usage, tier, block_size)
    else:
        placement = Placement(usage, tier)
    saved = SavedTensors(usage, placement, verify=verify)
    outer, recorder = _thread.recorder, Recorder(placement, saved)
    try:
        with (
            # A backward inside would otherwise call the recorder from several threads at once.
            torch.autograd.set_multithreading_enabled(False),
            allowing_saved_tensor_hooks(lambda: _in_force() is not None),
            torch.autograd.graph.saved_tensors_hooks(
                functools.partial(pack, recorder), saved.unpack
            ),
            modes.pushed_dispatch_mode(recorder),
        ):
            _thread.recorder = recorder
            yield Report(usage)
        placement.finish(recorder.position, saved.mass)
        tier.flush()
    finally:
        _thread.recorder = outer
        recorder.close()
    _warn_if_little_is_saved(usage)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """A checkpointed loop drops and replays its own graphs, so only its writes are followed."""
    if (recorder := _thread.recorder) is None:
        yield
        return
    hooks = modes.without_saved_tensor_hooks() if _in_force() else contextlib.nullcontext()
    with recorder.pausing("results of checkpointed loops"), hooks:
        yield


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
