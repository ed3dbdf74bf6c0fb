"""The loops: `gradient_checkpointing`, `scan`, `while_loop` and `checkpoint`."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

import torch
from torch import Tensor, nn

from .._errors import CheckpointError, add_remedy
from .._loop.axis import Axis
from .._loop.block import NO_Y
from .._loop.loop import Settings
from .._torch.compiler import outside_dynamo
from .launch import launch, make_loop, repeating
from .modules import checkpointed_module
from .options import (
    CommonOptions,
    Options,
    count,
    flag,
    integer,
    lenient_flag,
    require_callable,
    settings_of,
)
from .region import Checkpointed, call_as_region
from .sequences import sequence_of

if TYPE_CHECKING:
    from typing_extensions import Unpack

State = TypeVar("State")
P = ParamSpec("P")
R = TypeVar("R")

_DEFAULTS = Settings()
_TAKEN_FOR_A_PAIR = (
    "The state is a pair, and step_fn seems to return only the state, which scan took for "
    f"(carry, y). {NO_Y}"
)
_TAKEN_FOR_A_NEST = (
    "scan took xs, a list or tuple of tensors, for a nest, so each step got one slice of every "
    "tensor. To go over the tensors themselves, pass iter(xs)."
)


@outside_dynamo
def gradient_checkpointing(
    state: State,
    body_fn: Callable[[State], State],
    total_iterations: int,
    block_size: int = 16,
    checkpoint_last_iter: bool = True,
    **options: Unpack[CommonOptions],
) -> State:
    """Applies `state = body_fn(state)` that many times, and keeps few of the states.

    Backward recomputes the rest. Values and gradients are the plain loop's, also for the tensors
    that `body_fn` captures; what a replay cannot reproduce raises `CheckpointError`.

    Args:
        state: Any nesting of tensors and Python values.
        body_fn: One step.
        total_iterations: The number of steps.
        block_size: Steps between stored states; 0 runs the plain loop. `checkpoints` and
            `memory_budget` override any other value.
        checkpoint_last_iter: False keeps the last block's activations instead of recomputing them.
        **options: As for `scan`.
    """
    require_callable(body_fn, "body_fn")
    length = count(total_iterations, "total_iterations")
    keep_last = not lenient_flag(checkpoint_last_iter, "checkpoint_last_iter")
    loop = repeating(body_fn, length, settings_of({**options, "block_size": block_size}))
    return launch(loop, state, keep_last=keep_last)[0]


@outside_dynamo
def scan(
    step_fn: Callable[[State, Any], tuple[State, Any]],
    init: State,
    xs: Any = None,
    *,
    length: int | None = None,
    dim: int = 0,
    reverse: bool = False,
    stack: bool = True,
    **options: Unpack[Options],
) -> tuple[State, Any]:
    """Runs `carry, y = step_fn(carry, x)` over `xs`. Returns the last carry and the stacked `y`s.

    Args:
        step_fn: One step. `y` is a nest of tensors, numbers and None, alike at every step.
        init: The first carry: any nesting of tensors and Python values.
        xs: A nest of tensors, sliced along `dim`; any other iterable, such as a `range`, a
            `ModuleList` or a generator; or None, with `length`.
        length: The number of steps, or for an iterator the most. With no steps, the result is
            `(init, None)`.
        dim: Where the steps lie, in `xs` and in the stacked `y`s.
        reverse: Goes from the last slice to the first. The `y`s keep the order of `xs`.
        stack: False returns the `y`s as a list, so that they may differ from step to step.

    Keyword Args:
        block_size: Steps between stored states. By default about the root of the length.
        checkpoints: At most so many stored states, with the least recomputation (Griewank and
            Walther, 2000).
        memory_budget: The most that the loop may add on its device: bytes, or text like "2GB".
        offload: Where stored states wait: "cpu" (the default), None, "disk", or a `Path`.
        preserve: More generators, tensors, modules or state-dict owners to restore for a replay.
        verify: Compares each replay with the forward pass. True by default.
        static: True promises that every step uses the same tensors in the same way, and that only
            the carry and `y` leave the body. The forward pass then builds only its first graphs.
        compile: True traces the step and runs fused kernels; "cuda-graphs" also replays them as
            CUDA graphs.
        progress: Shows a progress bar for each pass.
    """
    require_callable(step_fn, "step_fn")
    settings = settings_of(options)
    dim = integer(dim, "dim")
    stack, reverse = flag(stack, "stack"), lenient_flag(reverse, "reverse")
    loop = None
    try:
        inputs = sequence_of(xs, length, dim, reverse=reverse)
        axis = Axis(inputs.length, dim, reverse)
        loop = make_loop(step_fn, step_fn, inputs, axis, settings, stack=stack)
        return launch(loop, init)
    except Exception as error:
        if loop is not None and loop.block.may_lack_y:
            add_remedy(error, _TAKEN_FOR_A_PAIR)
        is_flat = type(xs) in (list, tuple) and xs and all(isinstance(x, Tensor) for x in xs)
        if is_flat and not isinstance(error, CheckpointError) and "iter(xs)" not in str(error):
            add_remedy(error, _TAKEN_FOR_A_NEST)
        raise


@outside_dynamo
def while_loop(
    cond_fn: Callable[[State], Any],
    body_fn: Callable[[State], State],
    state: State,
    *,
    max_steps: int | None = None,
    **options: Unpack[Options],
) -> State:
    """Applies `state = body_fn(state)` while `cond_fn(state)` holds, at most `max_steps` times.

    `cond_fn` runs in the forward pass only. States are placed online, as the length is not known;
    with `checkpoints`, by the binomial plan for a growing horizon. The options are those of `scan`.
    """
    require_callable(cond_fn, "cond_fn")
    require_callable(body_fn, "body_fn")
    most = None if max_steps is None else count(max_steps, "max_steps")
    loop = repeating(body_fn, most, settings_of(options), lambda state: bool(cond_fn(state)))
    return launch(loop, state)[0]


@overload
def checkpoint(fn: Callable[P, R], **options: Unpack[Options]) -> Callable[P, R]: ...


@overload
def checkpoint(
    fn: None = None, **options: Unpack[Options]
) -> Callable[[Callable[P, R]], Callable[P, R]]: ...


def checkpoint(fn: Any = None, *arguments: Any, **options: Unpack[Options]) -> Any:
    """Returns `fn` as one region that keeps only its arguments and is recomputed in backward.

    Works as `@checkpoint` and as `@checkpoint(offload=None)`. The options are those of `scan`,
    without `compile`. A module gives a module with the same parameters, buffers and mode.
    """
    if arguments:
        raise TypeError(
            "checkpoint takes only the function, and returns one that takes the arguments. Write "
            "checkpoint(fn)(x) in place of checkpoint(fn, x)."
        )
    settings = settings_of(options) if options else _DEFAULTS
    if settings.compile:
        raise ValueError("compile applies to loops; for a region use checkpoint(torch.compile(fn))")

    def wrap(fn: Any) -> Any:
        require_callable(fn, "fn")
        if torch.compiler.is_dynamo_compiling():
            return lambda *args, **kwargs: call_as_region(fn, args, kwargs, settings)
        if isinstance(fn, nn.Module):
            return checkpointed_module(fn, settings)
        return Checkpointed(fn, settings)

    return wrap if fn is None else wrap(fn)


checkpoint.__module__ = "checkpointing"  # A model that has been pickled refers to it.
