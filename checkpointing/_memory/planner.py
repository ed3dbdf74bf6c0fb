"""Predicts what `memory_budget` would do with a loop of profiled steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._schedules import Mixed
from .._sizes import format_bytes, table
from .budget import require_room
from .report import Profile, format_seconds

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINTS = 24


@dataclass(frozen=True, repr=False)
class Plan:
    """Predictions for the forward and backward pass together."""

    length: int
    memory_budget: int
    peak_bytes: int
    seconds: float
    slowdown: float  # The time, divided by that of the plain loop.
    executions: int  # How often the step runs forward.
    _profile: Profile
    _schedule: Mixed
    _recordings: int

    def __repr__(self) -> str:
        costs = self._profile._costs
        rows = [
            ("peak memory", *map(format_bytes, (self.peak_bytes, self._plain_bytes))),
            ("time", *map(format_seconds, (self.seconds, self.seconds / self.slowdown))),
            ("slowdown", f"{self.slowdown:.2f}x", "1.00x"),
            ("forward steps", f"{self.executions:,}", f"{self.length:,}"),
            ("backward blocks", f"{self._recordings:,}", "1"),
        ]
        title = f"{self.length:,} steps in {format_bytes(self.memory_budget)}"
        return (
            f"{table((title, 'planned', 'plain'), rows)}\n"
            f"A recorded step takes {format_bytes(costs.step)}, a stored state "
            f"{format_bytes(costs.state)}, and the rest {format_bytes(costs.fixed)}."
        )

    def draw(self) -> Figure:
        """A matplotlib figure of the schedule, and of the time that other budgets would take."""
        try:
            from .drawing import draw
        except ModuleNotFoundError as error:
            error.msg = f"drawing a plan needs {error.name}: pip install 'loop-checkpointing[plot]'"
            raise

        least, ample = self._profile._costs.least, self._plain_bytes + self._profile._costs.state
        budgets = {
            round(least * (ample / least) ** (point / _CURVE_POINTS))
            for point in range(_CURVE_POINTS + 1)
        }
        others = [predict(self._profile, self.length, budget) for budget in sorted(budgets)]
        return draw(
            self._schedule,
            [(other.peak_bytes, other.slowdown) for other in others],
            (self.peak_bytes, self.slowdown),
            self._plain_bytes,
        )

    @property
    def _plain_bytes(self) -> int:
        costs = self._profile._costs
        return costs.fixed + self.length * costs.step


def predict(profile: Profile, length: int, limit: int) -> Plan:
    """Adds up the profiled costs over the schedule that a budget of `limit` bytes would choose."""
    costs, overheads = profile._costs, profile._overheads
    require_room(limit, costs)
    schedule = costs.schedule(limit, length)
    assert isinstance(schedule, Mixed)
    forecast = schedule.forecast()

    plain = length * (
        profile.forward_seconds + profile.backward_seconds + profile.accumulate_seconds
    )
    advanced = forecast.executions - length
    # The forward pass advances one step at a time, to measure each. Backward advances `span`.
    segments = min(length, advanced) + max(0, advanced - length) / schedule.span
    seconds = plain + advanced * profile.forward_seconds + length * overheads.measuring
    seconds += segments * overheads.boundary + forecast.loads * overheads.recording
    peak = forecast.peak + costs.fixed
    return Plan(
        length,
        limit,
        peak,
        seconds,
        seconds / plain,
        forecast.executions,
        profile,
        schedule,
        forecast.recordings,
    )
