"""Puts a loop together from a step function and its settings, and hands it to the engine."""

import sys
from collections.abc import Callable
from typing import Any

from .._loop.axis import Axis
from .._loop.block import Block
from .._loop.forward import ForwardPass
from .._loop.last_terms import LastTerms
from .._loop.loop import Loop, Settings
from .._loop.node import LoopNode
from .._loop.planner import Planner
from .._loop.run import run
from .._loop.scope import untraceable
from .._loop.segment import Segment, Steps
from .._loop.static import StaticBlock
from .._memory.budget import Budget
from .._schedules import Binomial, Doubling, Online, Schedule, Uniform, default_block_size
from .._torch.compiler import outside_dynamo
from .sequences import Xs

_ENDLESS = sys.maxsize


def make_loop(
    body: Callable[..., Any],
    step_fn: Callable[[Any, Any], Any],
    xs: Xs,
    axis: Axis,
    settings: Settings,
    condition: Callable[[Any], bool] | None = None,
    *,
    stack: bool = True,
) -> Loop:
    """`body` is the user's function, and `step_fn` is that function in the form of a scan step."""
    structure, items = xs.nest.structure, xs.items
    if items is not None and items.is_lazy:
        condition = lambda _: items.fetch()  # noqa: E731
    block = Block(step_fn, structure, axis, items, stack=stack)
    if settings.compile:
        from .._compile.block import CompiledBlock

        block = CompiledBlock(block, body, settings, bool(condition))
    elif settings.static and stack:
        block = StaticBlock(step_fn, structure, axis, items)
    return Loop(body, block, xs.nest.tensors, settings, condition)


@outside_dynamo
@untraceable("runs a checkpointed loop or region", runs_a_body=True)
def launch(
    loop: Loop, init: Any, *, keep_last: bool = False, node: type[LoopNode] = LoopNode
) -> tuple[Any, Any]:
    """Runs `loop` by the schedule that its settings ask for. Returns the carry and the `ys`."""
    settings = loop.settings
    if loop.axis.length == 0:
        return init, loop.block.stacker.build([])
    planner: Planner | None
    if settings.block_size == 0:
        planner = None
    elif settings.memory_budget is not None:
        # A compiled backward keeps the operands of a window, and may copy them for one product.
        reserve = 2 * settings.window_bytes if settings.compile else 0
        planner = Budget(settings.memory_budget, loop.known_length, reserve)
    elif (
        settings.compile and loop.known_length and not (settings.block_size or settings.checkpoints)
    ):
        planner = _SizedByTheBlock(loop.known_length)
    else:
        planner = Planner(_schedule(settings, loop.known_length, keep_last))
    last_terms = LastTerms(loop.block.step_fn)
    loop.block.step_fn = last_terms.step
    last = None if loop.block.stacker.stacks else 0 if loop.axis.reverse else -1
    return last_terms.attach(*run(loop, init, planner, node), last)


class _SizedByTheBlock(Planner):
    """Uniform blocks, whose size may change once the steps are compiled."""

    def __init__(self, length: int) -> None:
        self._length, self._default = length, default_block_size(length)
        super().__init__(Uniform(length, self._default))

    def measure(self, forward: ForwardPass, segment: Segment, steps: Steps) -> None:
        if (size := forward.loop.block.block_size(self._default)) != self.schedule.span:
            self.schedule = Uniform(self._length, size)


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
        Xs(),
        Axis(length),
        settings,
        condition,
    )
