"""Puts a loop together from a step function and its settings, and hands it to the engine."""

import functools
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch

from .._engine.axis import Axis
from .._engine.block import Block
from .._engine.forward import Planner
from .._engine.loop import Loop, Settings
from .._engine.node import LoopNode
from .._engine.run import run
from .._engine.static import StaticBlock
from .._memory.budget import Budget
from .._replay.scope import untraceable
from .._schedules import Binomial, Doubling, Online, Schedule, Uniform
from .._tree import Nest, flatten
from .options import count, default_block_size

P = ParamSpec("P")
R = TypeVar("R")

_ENDLESS = sys.maxsize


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
            lengths[path] = int(x.shape[dim])  # It is a tensor under `torch.jit.trace`.
        elif (
            leaf.kind == "value" and leaf.detail is not None and not _makes_a_container(leaf.detail)
        ):
            raise TypeError(f"xs must hold only tensors and None, but {path} is {leaf.detail!r}")
    if not lengths:
        raise ValueError("length is needed where xs holds no tensor")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path}: {size}" for path, size in lengths.items())
        raise ValueError(f"xs must have one length along dim={dim}, but has {listed}")
    return nest, next(iter(lengths.values()))


def _makes_a_container(value: Any) -> bool:
    """Whether `value` is how the `Recipe` of a container, such as a named tuple, makes it."""
    return isinstance(value, type) and not value.__module__.startswith("numpy")


def make_loop(
    body: Callable[..., Any],
    step_fn: Callable[[Any, Any], Any],
    xs: Nest,
    axis: Axis,
    settings: Settings,
    condition: Callable[[Any], bool] | None = None,
) -> Loop:
    """`body` is the user's function, and `step_fn` is that function in the form of a scan step."""
    block: Block
    if settings.compile:
        from .._compile.block import CompiledBlock

        block = CompiledBlock(step_fn, xs.structure, axis, body, settings, bool(condition))
    else:
        block = (StaticBlock if settings.static else Block)(step_fn, xs.structure, axis)
    return Loop(body, block, xs.tensors, settings, condition)


@outside_dynamo
@untraceable("runs a checkpointed loop or region")
def launch(
    loop: Loop, init: Any, *, keep_last: bool = False, node: type[LoopNode] = LoopNode
) -> tuple[Any, Any]:
    """Runs `loop` by the schedule that its settings ask for. Returns the carry and the `ys`."""
    settings = loop.settings
    if loop.axis.length == 0:
        return init, None
    planner: Planner | None
    if settings.block_size == 0:
        planner = None
    elif settings.memory_budget is not None:
        planner = Budget(settings.memory_budget, loop.known_length)
    else:
        planner = Planner(_schedule(settings, loop.known_length, keep_last))
    return run(loop, init, planner, node)


def _schedule(settings: Settings, length: int | None, keep_last: bool) -> Schedule:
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
