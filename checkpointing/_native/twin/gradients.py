"""Foresees the memory that backward will work in, from the order of the forward pass's reads."""

import array
import itertools


class Gradients:
    def __init__(self) -> None:
        # Each has a number of bytes for each position. Until `finish`, the first has the changes.
        self._waiting, self._given, self._made, self._sums = (array.array("q") for _ in range(4))

    def add_wait(self, since: int, position: int, nbytes: int) -> None:
        """A gradient waits while backward goes from `position` to `since`."""
        self._reach(position)
        self._waiting[since] += nbytes
        self._waiting[position] -= nbytes

    def add_node(self, position: int, given: int, made: int) -> None:
        """The node there is given a gradient of that size, and makes that many bytes."""
        self._reach(position)
        self._given[position] = max(self._given[position], given)
        self._made[position] = max(self._made[position], made)

    def add_sum(self, position: int, nbytes: int) -> None:
        """The gradient that this node makes is added to one that waits, in that many more bytes."""
        self._sums[position] = max(self._sums[position], nbytes)

    def finish(self) -> None:
        self._waiting = array.array("q", itertools.accumulate(self._waiting))

    def during(self, first: int, last: int) -> tuple[int, int]:
        waiting = most = 0
        for position in range(first, min(last + 1, len(self._waiting))):
            waiting = max(self._waiting[position], self._given[position])
            most = max(most, waiting + self._made[position] + self._sums[position])
        return waiting, most

    def _reach(self, position: int) -> None:
        for numbers in (self._waiting, self._given, self._made, self._sums):
            numbers.extend([0] * (position + 1 - len(numbers)))
