"""What a schedule may ask for, and what it is told.

A position counts the steps taken: step `i` leads from position `i` to `i + 1`. There is one
working state, any number of stored ones, and at most one recording (the autograd graph of a run
of consecutive steps). The state at position 0 is stored before a schedule starts and never freed.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Advance:
    """Step the working state to `stop` and keep nothing. Drops a recording."""

    stop: int


@dataclass(frozen=True, slots=True)
class Record:
    """Step the working state to `stop` and keep the graph. Extends a recording that ends here."""

    stop: int


@dataclass(frozen=True, slots=True)
class Reverse:
    """Backpropagate through the whole recording. That uses it up, and the working state too."""

    start: int
    stop: int


@dataclass(frozen=True, slots=True)
class Store:
    """Keep a copy of the working state, which is at `position`. Drops a recording."""

    position: int


@dataclass(frozen=True, slots=True)
class Load:
    """Make a copy of a stored state the working state."""

    position: int


@dataclass(frozen=True, slots=True)
class Free:
    """Forget a stored state."""

    position: int


Action = Advance | Record | Reverse | Store | Load | Free


@dataclass(frozen=True, slots=True)
class Progress:
    """How far the forward pass has come, and what it holds."""

    position: int = 0
    stored: tuple[int, ...] = (0,)  # ascending
    recorded_from: int | None = None  # the recording, if any, ends at `position`


class Schedule(Protocol):
    """Which step runs when. Immutable, so both methods can be called any number of times."""

    @property
    def span(self) -> int:
        """How many steps' activations fit at any moment of `forward` (at least 1)."""

    def forward(self, at: Progress) -> Iterator[Action]:
        """The rest of the forward pass, in which each step runs once: no `Load`, no `Reverse`.

        Endless where the length is unknown: the caller stops anywhere, also within an action.
        """

    def backward(self, at: Progress) -> Iterator[Action]:
        """The backward pass of a loop that ended at `at.position`. There is no working state."""
