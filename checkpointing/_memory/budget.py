"""Keeps a loop within `memory_budget`: plans from the first steps, and again if the steps grow."""

from contextlib import AbstractContextManager

from .._errors import CheckpointError, warn
from .._loop.forward import ForwardPass
from .._loop.planner import Planner
from .._loop.segment import Segment, Steps
from .._loop.static import FIRST_STEPS
from .._schedules import Uniform
from .._sizes import format_bytes
from .meter import Costs, Meter

_HEADROOM = 1.25  # Steps that grow get this much more, so that each needs no plan of its own.


def require_room(limit: int, costs: Costs, where: str = "") -> None:
    if costs.least > limit:
        raise CheckpointError(
            f"memory_budget={limit} ({format_bytes(limit)}) is too small{where}. The smallest that "
            f"would do is {costs.least} bytes ({format_bytes(costs.least)}): "
            f"{format_bytes(costs.step)} for one step's activations, {format_bytes(costs.state)} "
            f"for the first state, and {format_bytes(costs.fixed)} for the working state and "
            "gradients."
        )


class Budget(Planner):
    """Measures every step, and replaces `schedule` when one needs more than was planned for.

    The schedule leaves `reserve` bytes free, as far as the least schedule does.
    """

    measures = True

    def __init__(self, limit: int, length: int | None, reserve: int) -> None:
        super().__init__(Uniform(1, 1, keep_last=True))  # Record one step, to measure it.
        self.meter = Meter()
        self._limit, self._length, self._reserve = limit, length, reserve
        self._planned: Costs | None = None
        self._stored: dict[int, int] = {}  # The sizes of the states stored before costs last rose.
        self._recorded = 0  # The bytes that the open segment holds.

    def watching(self, step: int) -> AbstractContextManager[None]:
        return self.meter.watching(step)

    def measure(self, forward: ForwardPass, segment: Segment, steps: Steps) -> None:
        before, start = self.meter.costs, steps.start
        self.meter.measure(forward, segment, steps)
        costs = self.meter.costs
        if start == segment.start:
            self._recorded = 0
        self._recorded += self.meter.step_bytes * (segment.stop - start)
        if start < FIRST_STEPS:
            self._begin(costs, settled=segment.stop >= FIRST_STEPS)
        elif costs != before:
            self._stored = {at: self._stored.get(at, before.state) for at in forward.checkpoints}
            self._grow(costs, start)

    def check_room(self, steps: int, cause: str) -> None:
        # The plan may use the whole budget, so these graphs cannot be left to grow.
        if (held := steps * self.meter.step_bytes) > self._limit // 8:
            raise CheckpointError(
                f"memory_budget={self._limit} ({format_bytes(self._limit)}) cannot be held, as "
                f"about {format_bytes(held)} could not be freed: {cause}"
            )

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
            warn(
                f"step {step} was larger than those before it, and took the loop over its "
                f"memory_budget, to about {format_bytes(held)}. The rest is planned for its size."
            )
        self.meter.watch_next = True
        self._adopt(roomy if roomy.least <= self._limit else costs)

    def _adopt(self, costs: Costs) -> None:
        if costs != self._planned:
            room = max(costs.least, self._limit - self._reserve)
            self._planned, self.schedule = costs, costs.schedule(room, self._length)
