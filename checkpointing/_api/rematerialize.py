"""`rematerialize`: checkpointing for code as it is written."""

import contextlib
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar

from torch import nn

from .._engine.loop import Settings
from .._errors import CheckpointError
from .._storage import open_tier
from .._tape.budget import Wish, parse_budget
from .._tape.keeping import Keep, parse_keep
from .._tape.region import recording
from .._tape.report import Report
from .launch import outside_dynamo
from .options import require_callable, settings_of

P = ParamSpec("P")
R = TypeVar("R")

_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)


def rematerialize(
    *,
    memory_budget: int | float | str | None = None,
    keep: Any = None,
    block_size: int | None = None,
    offload: Literal["cpu", "disk"] | os.PathLike[str] | None = "cpu",
    verify: bool = True,
) -> "Rematerializing":
    """A context manager and decorator: drops what autograd saves, and recomputes it in backward.

    The code inside runs once, as it is written. Its operators are recorded, and only those are run
    again, so it may keep state anywhere and do anything in Python. Backward may come inside or
    after. `with rematerialize() as report` gives a summary to print.

    Args:
        memory_budget: The peak that forward and backward may add on the compute device, apart from
            the leaves' `.grad`: bytes, text like "2GB", a share like "50%" of what autograd would
            hold, or "auto" for what is free. By default it grows as the root of the work.
        keep: Operators like `torch.ops.aten.mm`, modules, or classes of modules, whose results are
            never recomputed.
        block_size: Operators between stored states; 0 does nothing. A budget overrides any other.
        offload: Where stored states wait: "cpu" (the default), None, "disk", or a `Path`. Under a
            budget, an accelerator also sends saved tensors to the host, unless this is None.
        verify: Compares each recomputed tensor with the forward pass.
    """
    settings = settings_of({"block_size": block_size, "offload": offload, "verify": verify})
    return Rematerializing(settings, parse_budget(memory_budget), parse_keep(keep))


class Rematerializing:
    """What `rematerialize` returns. Each use of it is a region of its own."""

    def __init__(self, settings: Settings, budget: Wish, keep: Keep) -> None:
        self._settings, self._budget, self._keep = settings, budget, keep
        self._open: list[contextlib.AbstractContextManager[Report]] = []

    @outside_dynamo
    def __enter__(self) -> Report:
        settings = self._settings
        tier = open_tier(settings.offload)
        region = recording(
            self._budget, settings.block_size, self._keep, tier, verify=settings.verify
        )
        report = region.__enter__()
        self._open.append(region)
        return report

    @outside_dynamo
    def __exit__(self, *failure: Any) -> None:
        self._open.pop().__exit__(*failure)

    def __call__(self, fn: Callable[P, R]) -> Callable[P, R]:
        require_callable(fn, "fn")
        body = fn.forward if isinstance(fn, nn.Module) else fn
        if any(runs_later(body) for runs_later in _RUNS_LATER):
            raise CheckpointError(
                "rematerialize cannot decorate a generator or a coroutine, whose body runs after "
                "the call has returned. Put `with rematerialize():` around the code that "
                "consumes it."
            )

        @functools.wraps(fn, updated=() if isinstance(fn, nn.Module) else ("__dict__",))
        def rematerialized(*args: P.args, **kwargs: P.kwargs) -> R:
            with Rematerializing(self._settings, self._budget, self._keep):
                return fn(*args, **kwargs)

        return rematerialized
