"""`plan`: what `memory_budget` would do with a loop of profiled steps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from .._engine.budget import require_room
from .._launch import WORTH_WATCHING
from .._options import count
from .._schedules import Mixed
from .._sizes import format_bytes, parse_bytes
from .report import Profile, format_seconds, table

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
    slowdown: float  # against the plain loop
    executions: int  # how often the step runs forward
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
        others = [plan(self._profile, self.length, budget) for budget in sorted(budgets)]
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
    costs, overheads = profile._costs, profile._overheads
    require_room(limit, costs)
    schedule = costs.schedule(limit, length)
    assert isinstance(schedule, Mixed)
    trace = schedule.forecast()

    plain = length * (
        profile.forward_seconds + profile.backward_seconds + profile.accumulate_seconds
    )
    extra = trace.executions - length  # steps whose graph is not kept
    if profile._skim_seconds is not None and length >= WORTH_WATCHING:
        added = extra * profile._skim_seconds + (trace.loads + trace.stores) * overheads.cutting
    else:
        # The first pass measures every step, and cuts after each one that it does not keep.
        cuts = min(length, extra) + max(0, extra - length) / schedule.span
        added = extra * profile.forward_seconds + length * overheads.measuring
        added += cuts * overheads.cutting
    seconds = plain + added + trace.loads * overheads.block
    peak = trace.peak + costs.fixed
    return Plan(
        length,
        limit,
        peak,
        seconds,
        seconds / plain,
        trace.executions,
        profile,
        schedule,
        trace.recordings,
    )
