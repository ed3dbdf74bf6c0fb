"""What `profile` found, and how it prints."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._sizes import format_bytes, table
from .meter import Costs


class Leaf(NamedTuple):
    """A tensor that the step captures and that receives a gradient."""

    name: str | None
    shape: tuple[int, ...]
    nbytes: int


class BackwardNode(NamedTuple):
    """A node of the step's graph. Memory that several nodes save is charged to the earliest."""

    name: str
    shape: tuple[int, ...]  # The shape of the operation's first result.
    seconds: float
    saved_bytes: int


class Overheads(NamedTuple):
    """The seconds that checkpointing adds."""

    measuring: float  # For each step of the forward pass, to find its size.
    boundary: float  # For each segment whose graph is dropped.
    recording: float  # For each recording that is replayed.


@dataclass(frozen=True, repr=False)
class Profile:
    """The costs of one step, once the first few are past.

    `nodes` are in the order in which backward runs them.
    """

    forward_seconds: float
    backward_seconds: float
    accumulate_seconds: float
    state_bytes: int
    saved_bytes: int
    leaves: tuple[Leaf, ...]
    nodes: tuple[BackwardNode, ...]
    _costs: Costs
    _overheads: Overheads

    def __repr__(self) -> str:
        summary = [
            ("forward", format_seconds(self.forward_seconds)),
            ("backward", format_seconds(self.backward_seconds)),
            ("accumulate into leaves", format_seconds(self.accumulate_seconds)),
            ("state", format_bytes(self.state_bytes)),
            ("saved activations", format_bytes(self.saved_bytes)),
            ("smallest memory_budget", format_bytes(self._costs.least)),
        ]
        leaves = [
            (leaf.name or "(unnamed)", str(leaf.shape), format_bytes(leaf.nbytes))
            for leaf in self.leaves
        ]
        nodes = [
            (name, str(shape), format_seconds(seconds), format_bytes(saved))
            for name, shape, seconds, saved in self.nodes
        ]
        tables: list[tuple[Sequence[str], Sequence[Sequence[str]]]] = [
            (("One step", ""), summary),
            (("Leaf", "shape", "size"), leaves),
            (("Backward node", "shape", "time", "saved"), nodes),
        ]
        return "\n\n".join(table(heading, rows) for heading, rows in tables if rows)


def format_seconds(seconds: float) -> str:
    if seconds >= 1:
        return f"{seconds:.2f} s"
    return f"{seconds * 1e3:.2f} ms" if seconds >= 1e-3 else f"{seconds * 1e6:.0f} us"
