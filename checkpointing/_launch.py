"""Puts a loop together from a step function and its settings, and hands it to the engine."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from ._engine import Budget, Loop, LoopNode, run
from ._options import Settings, count, default_block_size
from ._schedules import Binomial, Doubling, Online, Schedule, Uniform
from ._state import Nest, flatten
from ._steps import Axis, Compiled, EagerSteps, Gradless, SteadySteps, Steps

P = ParamSpec("P")
R = TypeVar("R")

_ENDLESS = sys.maxsize
WORTH_WATCHING = 200  # steps: finding out whether they are steady costs about as much as 20


def outside_dynamo(fn: Callable[P, R]) -> Callable[P, R]:
    """Makes `fn` a graph break under `torch.compile`, without importing Dynamo for everyone."""
    disabled = functools.cache(lambda: torch.compiler.disable(fn))

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(fn)(*args, **kwargs)
        return (disabled() if "torch._dynamo" in sys.modules else fn)(*args, **kwargs)

    return call


def sequence_of(xs: Any, length: int | None, dim: int) -> tuple[Nest, int]:
    """The leaves of `xs`, and the one length that they all have."""
    nest = flatten(xs, share=False)
    lengths = {} if length is None else {"length": count(length, "length")}
    for path, leaf in nest.structure.leaves("xs"):
        if leaf.kind == "tensor":
            x = nest.tensors[leaf.detail]
            if not -x.dim() <= dim < x.dim():
                raise ValueError(f"{path} has shape {tuple(x.shape)}, which has no dim={dim}")
            lengths[path] = x.shape[dim]
        elif leaf.kind == "value" and leaf.detail is not None and not _is_container(leaf.detail):
            raise TypeError(f"xs must hold only tensors and None, but {path} is {leaf.detail!r}")
    if not lengths:
        raise ValueError("length is needed where xs holds no tensor")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path}: {size}" for path, size in lengths.items())
        raise ValueError(f"xs must have one length along dim={dim}, but has {listed}")
    return nest, next(iter(lengths.values()))


def _is_container(value: Any) -> bool:
    return isinstance(value, type) and not value.__module__.startswith("numpy")


def make_loop(
    body: Callable[..., Any],
    step_fn: Callable[[Any, Any], Any],
    xs: Nest,
    axis: Axis,
    settings: Settings,
    condition: Callable[[Any], bool] | None = None,
) -> Loop:
    eager = EagerSteps(step_fn, xs.structure, axis)
    steps: Steps = eager
    if settings.compile:
        compiled = functools.partial(Compiled, settings)
        steps = SteadySteps(eager, body, compiled, requested=True, conditional=bool(condition))
    elif condition is None and (axis.length or 0) >= WORTH_WATCHING:
        steps = SteadySteps(eager, body, Gradless, requested=False, conditional=False)
    return Loop(body, steps, xs.tensors, axis, settings, condition)


@outside_dynamo
def launch(
    loop: Loop, init: Any, *, keep_last: bool = False, node: type[LoopNode] = LoopNode
) -> tuple[Any, Any]:
    if loop.axis.length == 0:
        return init, None
    return run(loop, init, _plan(loop, keep_last), node)


def _plan(loop: Loop, keep_last: bool) -> Schedule | Budget | None:
    settings, length = loop.settings, None if loop.condition else loop.axis.length
    if settings.block_size == 0:
        return None
    if settings.memory_budget is not None:
        return Budget(settings.memory_budget, length)
    if (slots := settings.checkpoints) is not None:
        return Online(slots) if length is None else Binomial(length, slots)
    if length is None:
        return Uniform(_ENDLESS, settings.block_size) if settings.block_size else Doubling()
    return Uniform(length, settings.block_size or default_block_size(length), keep_last)


def repeating(
    body_fn: Callable[[Any], Any],
    length: int | None,
    settings: Settings,
    condition: Callable[[Any], bool] | None = None,
) -> Loop:
    """A loop with neither `xs` nor `ys`."""
    return make_loop(
        body_fn,
        lambda state, _: (body_fn(state), None),
        flatten(None),
        Axis(length),
        settings,
        condition,
    )
