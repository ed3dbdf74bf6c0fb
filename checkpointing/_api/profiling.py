"""`profile` and `plan`: what one step costs, and what a budget would make of a loop of them."""

import inspect
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import nn

from .._errors import CheckpointError
from .._memory.planner import Plan, predict
from .._memory.profiler import measure_step
from .._memory.report import Profile
from .._sizes import parse_bytes
from .._torch.objects import is_transformed
from .._tree import Nest, flatten
from .options import count, integer, require_callable, settings_of
from .sequences import sequence_of


def profile(
    step_fn: Callable[..., Any],
    init: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    offload: Literal["cpu", "disk"] | os.PathLike[str] | None = "cpu",
    preserve: Iterable[Any] = (),
) -> Profile:
    """Measures the time and memory of one step, once the first few are history. Print the result.

    Up to eleven steps run from a copy of `init`, several times over, with `is_recomputing()` true.
    Random generators, buffers and `.grad` are left as they were, and the hooks of captured tensors
    do not fire. An accelerator is synchronised.

    Args:
        step_fn: A step of `scan`. Without `xs`, a function that can be called with one argument is
            taken for the `body_fn` of `gradient_checkpointing` or `while_loop`.
        init: The first state.
        xs: A nest of tensors. Only the first slices are used, in turn if there are few.
        dim: Where the steps lie in `xs`.
        offload: As the loop will be given it. It decides what a stored state costs.
        preserve: As the loop will be given it.

    Returns:
        An object with `forward_seconds`, `backward_seconds`, `accumulate_seconds`, `state_bytes`,
        `saved_bytes`, `leaves` (the captured tensors that receive gradients: `name`, `shape`,
        `nbytes`) and `nodes` (in backward's order: `name`, `shape`, `seconds`, `saved_bytes`).
    """
    require_callable(step_fn, "step_fn")
    dim = integer(dim, "dim")
    if torch.is_inference_mode_enabled() or is_transformed():
        raise CheckpointError(
            "profile needs ordinary autograd. Call it outside inference mode, torch.func "
            "transforms and forward-mode differentiation."
        )
    settings = settings_of({"offload": offload, "preserve": preserve})
    inputs = _inputs(xs, dim)
    is_body = not inputs.tensors and _takes_one_argument(step_fn)
    step = (lambda state, _: (step_fn(state), None)) if is_body else step_fn
    return measure_step(step_fn, step, flatten(init, open_modules=False), inputs, dim, settings)


def plan(profile: Profile, length: int, memory_budget: int | float | str) -> Plan:
    """Predicts what a loop takes under `memory_budget`, without running a step. Print the result.

    The schedule is the one that `scan` and `gradient_checkpointing` choose for that budget, if all
    steps are like the profiled one. Too small a budget raises the `CheckpointError` that they do.

    Args:
        profile: What `profile` returned.
        length: The number of steps.
        memory_budget: Bytes, or text like "2GB".

    Returns:
        An object with `length`, `memory_budget`, `peak_bytes`, `seconds`, `slowdown` (against the
        plain loop), `executions` (how often the step runs forward), and `draw()`, which returns a
        matplotlib figure.
    """
    if not isinstance(profile, Profile):
        raise TypeError(f"profile must be what profile() returns, not {type(profile).__name__}")
    length, limit = count(length, "length", 1), parse_bytes(memory_budget, "memory_budget")
    return predict(profile, length, limit)


def _inputs(xs: Any, dim: int) -> Nest:
    if xs is None:
        return flatten(None)
    nest, length, items = sequence_of(xs, None, dim)
    if items is not None:
        raise TypeError(
            "profile takes xs as a nest of tensors only. For an iterable, give it a body that "
            "calls the step with one typical item."
        )
    if length == 0:
        raise ValueError(f"xs must hold at least one step along dim={dim}")
    return nest


def _takes_one_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).bind(None)
    except TypeError:
        return False
    except ValueError:  # A builtin, such as `torch.sin`, has no signature.
        pass
    return True
