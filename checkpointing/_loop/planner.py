"""What gives the forward pass its schedule. `_memory/budget.py` has the one for a budget."""

import contextlib
from typing import TYPE_CHECKING

from .._schedules import Schedule
from .segment import Segment, Steps

if TYPE_CHECKING:
    from .forward import ForwardPass


class Planner:
    """Gives the forward pass its schedule. This one keeps the schedule that it was made with.

    `measure` follows every call of the block that has built a graph, and may replace `schedule`.
    With `measures`, steps that are not static run one at a time, and their nodes are all listed.
    """

    measures = False

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def watching(self, step: int) -> contextlib.AbstractContextManager[None]:
        """The context in which the block is called, from that step on."""
        return contextlib.nullcontext()

    def measure(self, forward: "ForwardPass", segment: Segment, steps: Steps) -> None:
        """Takes in steps that have built a graph."""

    def check_room(self, steps: int, cause: str) -> None:
        """The graphs of that many steps have outlived their segments, for that reason."""

    def finish(self) -> None:
        """The forward pass is over."""
