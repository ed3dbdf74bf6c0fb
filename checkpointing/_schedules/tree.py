"""Where to cut a stretch of steps that is too long to record, and what that costs.

A plan is a binary tree over the steps. A leaf is one recording. An inner node keeps the state at
its start, advances to a cut, reverses the right part, then reloads and reverses the left part. So
a node's *depth*, the number of states stored before its start, is its number of right turns, and
its *row*, how often its steps run if it is a leaf, is one more than its number of left turns.

    steps 0-8 (depth 0, row 1)
    |-- left:  steps 0-4 (depth 0, row 2): advanced over once, and recorded later
    `-- right: steps 5-8 (depth 1, row 1): reversed first, while state 0 waits

A leaf at depth `d` holds `L(d) = capacity.steps_beside(d)` steps. Splitting it makes room for
`L(d + 1)` more, at `row + L(d) / L(d + 1)` executions each. The tree for a given length comes from
splitting the cheapest leaves first: in *rounds*, one for each row. A round takes the *bands* of
depths with equal `L(d + 1)` from the shallowest on, and the leaves of a band from right to left.
Only at the last depth can the ratio exceed 2, so only that depth lags some rounds behind.

Every subtree grows in that same order, so a part planned by itself gets the plan that it had within
the whole. And the nodes of a row and depth are counted by a binomial coefficient, so sizes and
costs need no walk over the tree. With `L = 1` this is Griewank and Walther's (2000) optimal tree.
"""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator
from functools import lru_cache
from math import comb
from typing import NamedTuple, TypeVar

from .capacity import Capacity
from .simulator import Forecast

_CACHED_STRETCHES = 4096

T = TypeVar("T")


class _Frontier(NamedTuple):
    """Where growth stopped: in `row` of the band from depth `first` to `stop`."""

    round: int
    row: int
    first: int
    stop: int
    gain: int  # the room that each split there adds
    steps: int  # how much of that room, over all of them, is used

    @property
    def splits(self) -> int:
        return -(-self.steps // self.gain)

    @property
    def unused(self) -> int:
        return -self.steps % self.gain

    def nodes_under(self, depth: int) -> int:
        """How many nodes this row and band have in a subtree at `depth` that starts in row 1."""
        return _in_row(self.row, self.first - depth, self.stop - depth)


def _in_row(row: int, first: int, stop: int) -> int:
    """How many nodes of that row have `first` to `stop - 1` right turns."""
    return comb(row - 1 + max(stop, 0), row) - comb(row - 1 + max(first, 0), row)


def _nodes(rows: int, first: int, stop: int) -> int:
    """How many such nodes the first `rows` rows have together."""
    return comb(rows + stop, rows) - comb(rows + first, rows)


def _row_sum(rows: int, first: int, stop: int) -> int:
    """The sum of the rows of those nodes."""
    earlier = comb(rows + stop, stop + 1) - comb(rows + first, first + 1)
    return rows * _nodes(rows, first, stop) - earlier


def _splits_at_first_depth(frontier: _Frontier, depth: int) -> int:
    """How many of the frontier's splits are at its band's first depth, by descent to the last."""
    if frontier.stop == frontier.first + 1:
        return frontier.splits
    found, row, splits = 0, frontier.row, frontier.splits
    first, stop = frontier.first - depth, frontier.stop - depth
    while row > 1 and first >= 0:
        on_the_right = _in_row(row, first - 1, stop - 1)
        if splits <= on_the_right:
            first, stop = first - 1, stop - 1
        else:
            found += _in_row(row, first - 1, first)
            row, splits = row - 1, splits - on_the_right
    return found + (first >= 0)


def cached(method: Callable[..., T]) -> Callable[..., T]:
    """A cache for a bound method that its owner can keep without making a reference cycle."""
    reference = weakref.WeakMethod(method)

    @lru_cache(_CACHED_STRETCHES)
    def call(*args: int) -> T:
        bound = reference()
        assert bound is not None
        return bound(*args)

    return call


class Tree:
    """Plans within `capacity` that store at most `slots` states (by default, as many as fit).

    The last depth's lag is a whole number of rounds: rounded up, or with `eager` down.
    """

    def __init__(
        self, capacity: Capacity, slots: int | None = None, *, eager: bool = False
    ) -> None:
        self.capacity = capacity
        self.slots = capacity.states_beside(1) if slots is None else slots
        self._leaf = capacity.steps_beside
        ratio = -(-self._leaf(self.slots - 1) // self._leaf(self.slots))
        self._lag = max(ratio - 2 - eager, 0)
        # Most subtrees are complete ones, of which there are few sizes.
        self._frontier = cached(self._find_frontier)
        self._cut = cached(self._find_cut)

    def cuts(self, start: int, stop: int, depth: int) -> Iterator[int]:
        """The cuts on the way from `start` to `stop`, with `depth` states stored before `start`.

        All but the last are stored, and the last begins a recording.
        """
        leaf = self._leaf(depth)
        while stop - start > leaf and not self._is_flat(stop - start, depth):
            start += self._cut(stop - start, depth)
            depth += 1
            leaf = self._leaf(depth)
            yield start
        while stop - start > leaf:
            depth += 1
            following = self._leaf(depth)
            start = min(start + leaf, stop - following)
            leaf = following
            yield start

    def executions(self, length: int, depth: int) -> int:
        """How many steps run to reverse a stretch, starting from its first state."""
        if length <= self._leaf(depth):
            return length
        frontier = self._frontier(length, depth)
        total = self._leaf(depth)
        for first, stop, rows in self._split_nodes(depth, frontier.round, frontier.first):
            turns = first - depth, stop - depth
            total += self._leaf(stop) * (_row_sum(rows, *turns) + _nodes(rows, *turns))
            total += self._shrinkage(first) * _nodes(rows, turns[0], turns[0] + 1)
        total += (frontier.row + 1) * frontier.steps
        if shrinkage := self._shrinkage(frontier.first):
            total += shrinkage * _splits_at_first_depth(frontier, depth)
        return total

    def full_lengths(self, length: int, depth: int) -> tuple[int, int]:
        """The last length before `length` and the first from it on whose leaves are all full."""
        if length <= self._leaf(depth):
            return 0, self._leaf(depth)
        frontier = self._frontier(length, depth)
        return length + frontier.unused - frontier.gain, length + frontier.unused

    def most_stored(self, length: int) -> int:
        """The most states that a whole loop stores at once."""
        if length <= self._leaf(0):
            return 1
        frontier = self._frontier(length, 0)
        if frontier.row == 1:
            return frontier.first + frontier.splits
        return max(stop for _, stop, _ in self._split_nodes(0, frontier.round, frontier.first))

    def forecast(self, length: int) -> Forecast:
        """What a whole loop takes. Exact, but for `stores` where a step runs three times."""
        if length <= self._leaf(0):
            return Forecast(length, min(length, 1), 0, 0, self.capacity.used(1, length))
        frontier = self._frontier(length, 0)
        splits = frontier.splits
        # A left child shares its parent's state, so only right children store one.
        if frontier.row == 1:
            stores = splits - (frontier.first == 0)
        else:
            stores = splits * frontier.nodes_under(1) // frontier.nodes_under(0)
        for first, stop, rows in self._split_nodes(0, frontier.round, frontier.first):
            splits += _nodes(rows, first, stop)
            stores += _nodes(rows, max(first - 1, 0), stop - 1)
        return Forecast(self.executions(length, 0), splits + 1, splits, stores, self._peak(length))

    def _peak(self, length: int) -> int:
        used, deepest = self.capacity.used, self.most_stored(length)
        frontier = self._frontier(length, 0)
        peak = used(deepest, self._leaf(deepest))
        if frontier.round == 1:
            # Each depth has a single leaf, and the last but one may be short.
            peak = max(peak, used(deepest - 1, self._leaf(deepest - 1) - frontier.unused))
            # Leaves at depths 0 and 1 take the same memory.
            deepest = max(deepest - 2, 1)
        return max([peak, *(used(stop, self._leaf(stop)) for _, stop in self._bands(0, deepest))])

    def _is_flat(self, length: int, depth: int) -> bool:
        """Whether every left part is a leaf."""
        return self._frontier(length, depth).round == 1

    def _find_cut(self, length: int, depth: int) -> int:
        """The length of the left part."""
        frontier = self._frontier(length, depth)
        if frontier.row == 1 and frontier.first == depth:  # Only where the last depth lags.
            return length - self._leaf(depth + 1)
        on_the_right = frontier.gain * frontier.nodes_under(depth + 1)
        left = self._size(depth, frontier.round - 1, frontier.first)
        return left + max(frontier.steps - on_the_right, 0)

    def _find_frontier(self, length: int, depth: int) -> _Frontier:
        def suffices(rounds: int) -> bool:
            return self._size(depth, rounds, self.slots, enough=length) >= length

        bound = 1
        while not suffices(bound):
            bound *= 2
        last = bisect_left(range(bound), True, lo=bound // 2 + 1, key=suffices)

        missing = length - self._size(depth, last, depth)
        for first, stop in self._bands(depth, self.slots):
            row, gain = self._rows(last, first), self._leaf(stop)
            room = gain * _in_row(row, first - depth, stop - depth)
            if missing <= room:
                break
            missing -= room
        return _Frontier(last, row, first, stop, gain, missing)

    def _size(self, depth: int, round: int, reach: int, enough: int | None = None) -> int:
        """The steps that a subtree holds once `round` has split all depths before `reach`."""
        size = self._leaf(depth)
        for first, stop, rows in self._split_nodes(depth, round, reach):
            size += self._leaf(stop) * _nodes(rows, first - depth, stop - depth)
            if enough is not None and size >= enough:
                break
        return size

    def _split_nodes(self, depth: int, round: int, reach: int) -> Iterator[tuple[int, int, int]]:
        """That subtree's inner nodes, as bands of depths, each with its number of rows."""
        for start, end, rounds in (depth, reach, round), (reach, self.slots, round - 1):
            for first, stop in self._bands(start, end):
                rows = self._rows(rounds, first)
                if rows < 1:
                    return
                yield first, stop, rows

    def _bands(self, first: int, end: int) -> Iterator[tuple[int, int]]:
        """The depths from `first` to `end`, in ranges where a split gains the same room."""
        while first < end:
            stop = min(end, self.capacity.states_beside(self._leaf(first + 1)))
            yield first, stop
            first = stop

    def _rows(self, rounds: int, depth: int) -> int:
        return rounds - self._lag if depth == self.slots - 1 else rounds

    def _shrinkage(self, depth: int) -> int:
        return self._leaf(depth) - self._leaf(depth + 1)
