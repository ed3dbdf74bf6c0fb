"""The unit that every pass runs: the user's step function over a range of steps."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .._tree import Structure, tensors_in
from .axis import Axis
from .graph_walk import GraphWalker
from .items import Items
from .outputs.listing import Lister
from .outputs.stacking import Stacker

BlockResult = tuple[Any, list[Tensor]]  # The carry, and a window for each leaf of `y`.
BlockCall = Callable[[Any, Sequence[Tensor], int, int], BlockResult]  # `record` or `advance`.

# One call should be long enough to outweigh its own overhead. That includes page faults, since the
# allocator may give the memory of each dropped graph back to the system.
_STATE_BYTES_PER_CALL, _MOST_STEPS_PER_CALL = 1 << 24, 64

_PAIRS = tuple, list
NO_Y = "If a step has no output, return (state, None), or use gradient_checkpointing."


class Block:
    """Maps `(carry, windows of xs)` to `(carry, windows of ys)` over any range of steps.

    This class calls the step function as the plain loop does, on slices of `xs` or on `items`.
    `StaticBlock` and `CompiledBlock` start in the same way, and switch to a faster one once the
    steps have become static.
    """

    def __init__(
        self,
        step_fn: Callable[[Any, Any], Any],
        x_structure: Structure,
        axis: Axis,
        items: Items | None = None,
        *,
        stack: bool = True,
    ) -> None:
        self.step_fn, self.x_structure, self.axis, self.items = step_fn, x_structure, axis, items
        self.stacker = Stacker(axis) if stack else Lister(axis)
        self.may_lack_y = False  # Whether the first step was given a pair, and returned only that.
        self.walker: GraphWalker | None = None  # While one is set, it is shown each eager step.

    @property
    def static(self) -> bool:
        """Whether all further steps capture and save what the last one did.

        The forward pass does not inspect such steps, so `advance` need not build their graph.
        """
        return False

    def needs_graph(self, step: int) -> bool:
        """Whether the forward pass must inspect the graph of that step."""
        return not self.static

    def block_size(self, default: int) -> int:
        """The steps between stored states that suit this block, if the caller has not said."""
        return default

    def steps_per_call(self, start: int, state_bytes: int, room: int) -> int:
        """How many steps from `start` to run in one call, if the graphs of `room` steps fit."""
        fitting = _STATE_BYTES_PER_CALL // max(1, state_bytes)
        return max(1, min(room, fitting, _MOST_STEPS_PER_CALL))

    def record(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        """Runs the steps from `start` up to `stop`, and builds a graph to backpropagate through."""
        return self.run_eagerly(carry, xs, start, stop)

    def advance(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        """Runs the same steps for their results only. The caller drops any graph."""
        return self.record(carry, xs, start, stop)

    def run_eagerly(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        """Calls the step function once for each step. The result is differentiable to any order."""
        step_fn, stacker, slices = self.step_fn, self.stacker, self._slices(xs, start, stop)
        walker = self.walker if torch.is_grad_enabled() else None
        ys: list[Tensor] = []
        has_x_edges = walker is not None and any(window.requires_grad for window in xs)
        stacker.begin()
        if walker is not None:
            walker.begin(carry)
        for step, x in enumerate(slices, start):
            result = step_fn(carry, x)
            if not isinstance(result, _PAIRS) or len(result) != 2:
                raise TypeError(
                    f"step_fn must return a pair (carry, y), but step {step} returned "
                    f"{type(result).__name__}. {NO_Y}"
                )
            if step == 0 and isinstance(carry, _PAIRS) and len(carry) == 2:
                self.may_lack_y = not isinstance(result[0], _PAIRS)
            carry, y = result
            leaves = stacker.collect(y, step)
            ys += leaves
            if walker is not None:
                walker.after_step(step, tensors_in(x) if has_x_edges else [], carry, leaves)
        return carry, stacker.stack(ys, carry, start)

    @contextlib.contextmanager
    def walked_by(self, walker: GraphWalker | None) -> Iterator[None]:
        outer, self.walker = self.walker, walker
        try:
            yield
        finally:
            self.walker = outer
            if walker is not None:
                walker.end()

    def finish(self) -> None:
        """Ends the forward pass. Every later call is a replay."""
        self.stacker.finish()
        if self.items is not None:
            self.items.finish()

    def _slices(self, xs: Sequence[Tensor], start: int, stop: int) -> Iterable[Any]:
        if self.items is not None:
            return self.items.between(start, stop)
        if self.x_structure.parts[0].kind == "tensor":
            return self.axis.split(xs[0])
        rows = zip(*map(self.axis.split, xs)) if xs else itertools.repeat((), stop - start)
        return map(self.x_structure.build, rows)
