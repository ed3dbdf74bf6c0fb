"""Schedules that recompute least within a limit, for a loop of known length."""

from collections.abc import Iterator
from dataclasses import dataclass

from .actions import Action, Advance, Progress, Record, Store
from .capacity import Capacity, require_at_least
from .passes import backward_by_tree, join_plan, planned_stores
from .search import searching_tree
from .simulator import Forecast, simulate
from .tree import Tree

# A half-used split wastes up to `state / step` executions. Better cuts are searched for where that
# is more than one execution in this many.
_NEGLIGIBLE = 100


@dataclass(frozen=True)
class Binomial:
    """At most `checkpoints` stored states, state 0 among them (Griewank and Walther, 2000).

    No schedule that records one step at a time executes fewer steps.
    """

    length: int
    checkpoints: int

    def __post_init__(self) -> None:
        require_at_least(0, length=self.length)
        require_at_least(1, checkpoints=self.checkpoints)

    @property
    def span(self) -> int:
        return 1

    def forward(self, at: Progress) -> Iterator[Action]:
        return _forward(at, Tree(Capacity.of_checkpoints(self.checkpoints)), self.length)

    def backward(self, at: Progress) -> Iterator[Action]:
        return backward_by_tree(at, Tree(Capacity.of_checkpoints(self.checkpoints)))


class Mixed:
    """Stored states and recordings of many steps that share `memory` (Gruslys et al., 2016).

    A stored state takes `state` bytes and a recorded step `step`. The executions are within 3% of
    the optimum that the paper finds by dynamic programming. `forward` takes over from any progress,
    also one that holds more than fits, so a loop can change plans when its steps grow.
    """

    def __init__(self, length: int, memory: int, state: int, step: int) -> None:
        require_at_least(0, length=length)
        self.length, self.memory, self.state, self.step = length, memory, state, step
        capacity = Capacity(memory, state, step)
        tree = Tree(capacity)
        self._searches = tree.executions(length, 0) < _NEGLIGIBLE * -(-state // step)
        kind = searching_tree if self._searches else Tree
        self._tree = kind(capacity, tree.slots)
        # `span` must hold wherever `forward` takes over. So it leaves room for the states that this
        # plan needs, and for a few more to make up for ones that were stored in the wrong places.
        needed = tree.most_stored(length)
        self._span = capacity.steps_beside(min(needed + needed // 8 + 1, tree.slots))
        self._forward_tree = kind(capacity, capacity.states_beside(self._span))

    def __repr__(self) -> str:
        return f"Mixed({self.length}, memory={self.memory}, state={self.state}, step={self.step})"

    @property
    def span(self) -> int:
        return self._span

    def forward(self, at: Progress) -> Iterator[Action]:
        return _forward(at, self._forward_tree, self.length)

    def backward(self, at: Progress) -> Iterator[Action]:
        return backward_by_tree(at, self._tree)

    def forecast(self) -> Forecast:
        """What `simulate` would report, at once. Only `stores` may be an estimate."""
        if self._searches:  # No closed form, but few actions.
            return simulate(self, self.length, state=self.state, step=self.step)
        return self._tree.forecast(self.length)


def _forward(at: Progress, tree: Tree, length: int) -> Iterator[Action]:
    position, recorded_from = at.position, at.recorded_from
    start = position if recorded_from is None else recorded_from
    if length - start > tree.capacity.steps_beside(len(at.stored)):
        stored, actions = join_plan(tree, at, length)
        yield from actions
        states, last_stored = len(stored), stored[-1]
        for position in planned_stores(tree, stored, length):
            yield Advance(position)
            yield Store(position)
            states, last_stored = states + 1, position
        tail = length - tree.capacity.steps_beside(states)
        if recorded_from is not None and recorded_from < tail and last_stored < position:
            # Recording from here would extend the old recording, which is too long. Drop it.
            tail = max(tail, min(position + 1, length))
        if tail > position:
            position = tail
            yield Advance(tail)
    if position < length:
        yield Record(length)
