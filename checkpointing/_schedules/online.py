"""Schedules that recompute little within a limit, for a loop of unknown length.

Like those of Stumm and Walther (2010) and Wang et al. (2009), they give up old states for new ones
so that the stored states always resemble a binomial plan. Here that is the plan for a horizon a
little ahead of the loop. It moves in stages, so only a small share of the states is ever stored.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from .actions import Action, Advance, Progress, Record, Store
from .capacity import Capacity, require_at_least
from .passes import backward_by_tree, join_plan, planned_stores
from .tree import Tree

# How much longer the loop gets between plans. Longer stages store less and recompute more.
_STAGE = 1.25

# The forward pass is faster several steps at a time. They may take this fraction of the memory.
_SPAN, _SPAN_SHARE = 8, 1 / 8


@dataclass(frozen=True)
class Online:
    """At most `checkpoints` stored states, state 0 among them, and recordings of one step.

    With 10 to 50 checkpoints and 100 to 10,000 steps, it executes at most 1.15 times the steps
    that `Binomial` needs with the length known.
    """

    checkpoints: int

    def __post_init__(self) -> None:
        require_at_least(1, checkpoints=self.checkpoints)

    @property
    def span(self) -> int:
        return 1

    def forward(self, at: Progress) -> Iterator[Action]:
        return _forward(at, Tree(Capacity.of_checkpoints(self.checkpoints)))

    def backward(self, at: Progress) -> Iterator[Action]:
        return backward_by_tree(at, Tree(Capacity.of_checkpoints(self.checkpoints)))


@dataclass(frozen=True)
class OnlineMixed:
    """`Mixed` for an unknown length. Records for as long as that fits, then stores states."""

    memory: int
    state: int
    step: int

    def __post_init__(self) -> None:
        self._capacity()

    @property
    def span(self) -> int:
        capacity = self._capacity()
        wanted = min(_SPAN, int(_SPAN_SHARE * capacity.steps_beside(1)))
        return capacity.steps_beside(capacity.states_beside(max(wanted, 1)))

    def forward(self, at: Progress) -> Iterator[Action]:
        capacity = self._capacity()
        start = 0 if at.position == 0 else at.recorded_from
        room = capacity.steps_beside(len(at.stored))
        if start is not None and (stop := start + room) > at.position:
            yield Record(stop)
            at = Progress(stop, at.stored, start)
        yield from _forward(at, Tree(capacity, capacity.states_beside(self.span)))

    def backward(self, at: Progress) -> Iterator[Action]:
        capacity = self._capacity()
        return backward_by_tree(at, Tree(capacity, capacity.states_beside(self.span)))

    def _capacity(self) -> Capacity:
        return Capacity(self.memory, self.state, self.step)


def _forward(at: Progress, tree: Tree) -> Iterator[Action]:
    longest = tree.capacity.steps_beside(1)
    while True:
        end = int(at.position * _STAGE) + longest
        # A plan does not store the start of its last block, so keep that out of the stage.
        horizon = end + longest
        stored, actions = join_plan(tree, at, horizon)
        yield from actions
        for position in takewhile(end.__gt__, planned_stores(tree, stored, horizon)):
            yield Advance(position)
            yield Store(position)
            stored.append(position)
        yield Advance(end)
        at = Progress(end, tuple(stored))
