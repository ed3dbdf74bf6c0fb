"""Where to cut a stretch of steps that is too long to record, and what that costs.

A plan is a binary tree over the steps. A leaf is one recording. An inner node keeps the state at
its start, advances to a cut, reverses the right part, then reloads and reverses the left part. So
a node's *depth*, the number of states stored before its start, is its number of right turns, and
its *row*, how often its steps run if it is a leaf, is one more than its number of left turns.

A leaf at depth `d` holds `L(d) = budget.steps_beside(d)` steps. Splitting it makes room for
`L(d + 1)` more, at `row + L(d) / L(d + 1)` executions each. The tree for a given length comes from
splitting the cheapest leaves first: in *rounds*, one for each row, and within a round from the
shallowest depth to the deepest and from left to right. Only at the last depth can the ratio be
much more than 2, so only that depth lags some rounds behind.

Every subtree grows in that same order, so a part planned by itself gets the plan that it had within
the whole. And the nodes of a row and depth are counted by a binomial coefficient, so sizes and
costs need no walk over the tree. With `L = 1` this is Griewank and Walther's (2000) optimal tree.
"""

from bisect import bisect_left
from collections.abc import Iterator
from functools import lru_cache
from math import comb
from typing import NamedTuple

from checkpointing._schedules.budget import Budget
from checkpointing._schedules.simulator import Trace

_CACHED_STRETCHES = 4096


class _Frontier(NamedTuple):
    """Where growth stopped: in which round, at which depth, and with how many steps added there."""

    round: int
    depth: int
    steps: int


def _nodes(rows: int, first: int, stop: int) -> int:
    """How many nodes the first `rows` rows have with `first` to `stop - 1` right turns."""
    return comb(rows + stop, rows) - comb(rows + first, rows)


def _row_sum(rows: int, first: int, stop: int) -> int:
    """The sum of the rows of those nodes."""
    earlier = comb(rows + stop, stop + 1) - comb(rows + first, first + 1)
    return rows * _nodes(rows, first, stop) - earlier


class Tree:
    """Plans within `budget` that store at most `slots` states (by default, as many as fit)."""

    def __init__(self, budget: Budget, slots: int | None = None) -> None:
        self.budget = budget
        self.slots = budget.states_beside(1) if slots is None else slots
        self._leaf = budget.steps_beside
        self._lag = (self._leaf(self.slots - 1) - 1) // self._leaf(self.slots) - 1
        self._lag = max(self._lag, 0)
        # Most subtrees are complete ones, of which there are few sizes.
        self._frontier = lru_cache(_CACHED_STRETCHES)(self._find_frontier)
        self._cut = lru_cache(_CACHED_STRETCHES)(self._find_cut)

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
        for first, stop, rows in self._split_nodes(depth, frontier.round, frontier.depth):
            turns = first - depth, stop - depth
            total += self._leaf(stop) * (_row_sum(rows, *turns) + _nodes(rows, *turns))
            total += self._shrinkage(first) * _nodes(rows, turns[0], turns[0] + 1)
        total += (self._rows(frontier.round, frontier.depth) + 1) * frontier.steps
        return total + self._shrinkage(frontier.depth) * self._splits_at(frontier)

    def most_stored(self, length: int) -> int:
        """The most states that a whole loop stores at once."""
        if length <= self._leaf(0):
            return 1
        frontier = self._frontier(length, 0)
        split = self._split_nodes(0, frontier.round, frontier.depth)
        return max(frontier.depth + 1, max((stop for _, stop, _ in split), default=0))

    def forecast(self, length: int) -> Trace:
        """What a whole loop takes. Exact, but for `stores` where a step runs three times."""
        if length <= self._leaf(0):
            return Trace(length, min(length, 1), 0, 0, self.budget.used(1, length))
        frontier = self._frontier(length, 0)
        splits = self._splits_at(frontier)
        # A left child shares its parent's state, so only right children store one.
        turns = frontier.depth + self._rows(frontier.round, frontier.depth) - 1
        stores = splits * frontier.depth // max(turns, 1)
        for first, stop, rows in self._split_nodes(0, frontier.round, frontier.depth):
            splits += _nodes(rows, first, stop)
            stores += _nodes(rows, max(first - 1, 0), stop - 1)
        return Trace(self.executions(length, 0), splits + 1, splits, stores, self._peak(length))

    def _peak(self, length: int) -> int:
        used, deepest = self.budget.used, self.most_stored(length)
        frontier = self._frontier(length, 0)
        peak = used(deepest, self._leaf(deepest))
        if frontier.round == 1:
            # Each depth has a single leaf, and the last but one may be short.
            short = self._leaf(deepest - 1) - self._leaf(deepest) + frontier.steps
            peak = max(peak, used(deepest - 1, short))
            deepest -= 2
        return max(
            peak, max((used(d, self._leaf(d)) for _, d in self._bands(0, deepest)), default=0)
        )

    def _is_flat(self, length: int, depth: int) -> bool:
        """Whether every left part is a leaf."""
        return self._frontier(length, depth).round == 1

    def _find_cut(self, length: int, depth: int) -> int:
        """The length of the left part."""
        frontier = self._frontier(length, depth)
        row = self._rows(frontier.round, frontier.depth)
        if row == 1 and frontier.depth == depth:
            return length - self._leaf(depth + 1)
        left = self._size(depth, frontier.round - 1, frontier.depth)
        if row == 1:
            return left
        leaves = comb(row - 2 + frontier.depth - depth, row - 2)
        return left + min(frontier.steps, leaves * self._leaf(frontier.depth + 1))

    def _find_frontier(self, length: int, depth: int) -> _Frontier:
        def suffices(rounds: int) -> bool:
            return self._size(depth, rounds, self.slots, enough=length) >= length

        bound = 1
        while not suffices(bound):
            bound *= 2
        last = bisect_left(range(bound), True, lo=bound // 2 + 1, key=suffices)

        missing = length - self._size(depth, last, depth)
        for first, stop in self._bands(depth, self.slots):
            # Per round, the nodes with fewer than `t` right turns number `comb(row - 1 + t, row)`.
            row, gain = self._rows(last, first), self._leaf(stop)
            wanted = missing + gain * comb(row - 1 + first - depth, row)
            added = gain * comb(row - 1 + stop - depth, row)
            if added >= wanted:
                break
            missing = wanted - added
        turns = bisect_left(
            range(min(stop - depth, length)), wanted, key=lambda t: gain * comb(row + t, row)
        )
        return _Frontier(last, depth + turns, wanted - gain * comb(row - 1 + turns, row))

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
            stop = min(end, self.budget.states_beside(self._leaf(first + 1)))
            yield first, stop
            first = stop

    def _rows(self, rounds: int, depth: int) -> int:
        return rounds - self._lag if depth == self.slots - 1 else rounds

    def _shrinkage(self, depth: int) -> int:
        return self._leaf(depth) - self._leaf(depth + 1)

    def _splits_at(self, frontier: _Frontier) -> int:
        return -(-frontier.steps // self._leaf(frontier.depth + 1))


class SearchingTree(Tree):
    """Tries several cuts at each node, for loops so short that one half-used split matters.

    Splitting a leaf moves `L(d) - L(d + 1)` steps down a row however few steps it adds, so the last
    split is not always best made where a full one is cheapest. `executions` and `forecast` ignore
    the search, and are upper bounds.
    """

    def _is_flat(self, length: int, depth: int) -> bool:
        return False

    def _find_cut(self, length: int, depth: int) -> int:
        cut = super()._find_cut(length, depth)
        if depth + 1 == self.slots:
            return cut
        # Some best plan has at most one short leaf, so one of its two parts is full.
        lefts = self._full_sizes_around(cut, depth)
        rights = self._full_sizes_around(length - cut, depth + 1)
        options = [cut, *lefts, *(length - right for right in rights)]
        return min(
            (k for k in options if 0 < k < length),
            key=lambda k: k + self.executions(k, depth) + self.executions(length - k, depth + 1),
        )

    def _full_sizes_around(self, length: int, depth: int) -> tuple[int, int, int, int]:
        below, above = self._full_sizes(length, depth)
        return (
            self._full_sizes(below, depth)[0],
            below,
            above,
            self._full_sizes(above + 1, depth)[1],
        )

    def _full_sizes(self, length: int, depth: int) -> tuple[int, int]:
        """The sizes with no short leaf that come last before `length` and first from it on."""
        if length <= self._leaf(depth):
            return 0, self._leaf(depth)
        frontier = self._frontier(length, depth)
        gain = self._leaf(frontier.depth + 1)
        above = length + -frontier.steps % gain
        return above - gain, above
