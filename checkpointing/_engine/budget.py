"""Keeps a loop within `memory_budget`: plans from the first steps, and again if the steps grow."""

import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager

from torch import Tensor

from .._errors import CheckpointError
from .._internals.graph import Node
from .._schedules import Schedule, Uniform
from .._sizes import format_bytes
from .meter import FIRST_STEPS, Costs, Meter
from .segment import Segment
from .tape import Tape

_HEADROOM = 1.25  # for steps that have grown, so that they need not be planned for one by one


def require_room(limit: int, costs: Costs, where: str = "") -> None:
    if costs.least > limit:
        raise CheckpointError(
            f"memory_budget={limit} ({format_bytes(limit)}) is too small{where}. The smallest that "
            f"would do is {costs.least} bytes ({format_bytes(costs.least)}): "
            f"{format_bytes(costs.step)} for one step's activations, {format_bytes(costs.state)} "
            f"for the first state, and {format_bytes(costs.fixed)} for the working state and "
            "gradients."
        )


class Budget:
    """`schedule` is replaced whenever the steps turn out to need more than was planned for."""

    def __init__(self, limit: int, length: int | None) -> None:
        self.schedule: Schedule = Uniform(1, 1, keep_last=True)  # records a step, to measure it
        self.meter = Meter()
        self._limit, self._length = limit, length
        self._planned: Costs | None = None
        self._stored: dict[int, int] = {}  # the bytes of states stored before the costs last rose
        self._recorded = 0  # the bytes of the open segment

    def metering(self, step: int) -> AbstractContextManager[None]:
        return self.meter.watching(step)

    def measure(
        self, tape: Tape, given: Sequence[Tensor], segment: Segment, nodes: list[Node], start: int
    ) -> None:
        """Takes in the steps from `start` to the end of `segment`, whose nodes those are."""
        before = self.meter.costs
        self.meter.measure(tape, given, segment, nodes, start)
        costs = self.meter.costs
        if start == segment.start:
            self._recorded = 0
        self._recorded += self.meter.step_bytes * (segment.stop - start)
        if start < FIRST_STEPS:
            self._begin(costs, settled=segment.stop >= FIRST_STEPS)
        elif costs != before:
            self._stored = {at: self._stored.get(at, before.state) for at in tape.checkpoints}
            self._grow(costs, start)

    def finish(self) -> None:
        require_room(self._limit, self.meter.costs)

    def _begin(self, costs: Costs, *, settled: bool) -> None:
        if costs.least > self._limit and not settled:
            # Go on without keeping anything, so that a refusal names a budget that will do.
            self._planned, self.schedule = None, Uniform(FIRST_STEPS, FIRST_STEPS)
        else:
            require_room(self._limit, costs)
            self._adopt(costs)

    def _grow(self, costs: Costs, step: int) -> None:
        assert self._planned is not None
        roomy = self._planned.widened(costs, _HEADROOM)
        if roomy == self._planned:
            return
        require_room(self._limit, costs, f" for step {step}, as the steps have grown")
        held = sum(self._stored.values()) + self._recorded + costs.fixed
        if held > self._limit:
            warnings.warn(
                f"step {step} was larger than those before it, and took the loop over its "
                f"memory_budget, to about {format_bytes(held)}. The rest is planned for its size.",
                stacklevel=2,
            )
        self.meter.watch_next = True
        self._adopt(roomy if roomy.least <= self._limit else costs)

    def _adopt(self, costs: Costs) -> None:
        if costs != self._planned:
            self._planned, self.schedule = costs, costs.schedule(self._limit, self._length)
