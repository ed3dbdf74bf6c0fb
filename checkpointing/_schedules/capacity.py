"""How a memory limit divides between stored states and recorded steps."""

import sys
from dataclasses import dataclass


def require_at_least(least: int, **values: int) -> None:
    """Raise a `ValueError` that names the first of `values` below `least`."""
    for name, value in values.items():
        if value < least:
            raise ValueError(f"{name} must be at least {least}, got {value}")


@dataclass(frozen=True, slots=True)
class Capacity:
    """The limit `stored states * state + recorded steps * step <= memory`."""

    memory: int
    state: int
    step: int

    def __post_init__(self) -> None:
        require_at_least(0, state=self.state)
        require_at_least(1, step=self.step)
        if self.memory < self.state + self.step:
            raise ValueError(
                f"memory must hold one state and one step, {self.state + self.step} bytes, "
                f"got {self.memory}"
            )

    @classmethod
    def of_checkpoints(cls, checkpoints: int) -> "Capacity":
        """Room for that many states and for one step, which no number of states outweighs."""
        require_at_least(1, checkpoints=checkpoints)
        return cls(memory=2 * checkpoints + 1, state=1, step=checkpoints + 1)

    def steps_beside(self, states: int) -> int:
        """The longest recording that fits beside that many states. State 0 is always there."""
        return (self.memory - (states or 1) * self.state) // self.step

    def states_beside(self, steps: int) -> int:
        """The most states that fit beside a recording of that many steps."""
        return (self.memory - steps * self.step) // self.state if self.state else sys.maxsize

    def used(self, states: int, steps: int) -> int:
        """The memory that these take. State 0 is always there."""
        return (states or 1) * self.state + steps * self.step
