"""Better cuts for loops so short that one half-used split matters.

Splitting a leaf moves `L(d) - L(d + 1)` steps down a row however few steps it adds (see `tree`), so
the last split is not always best made where a full one is cheapest.
"""

from collections.abc import Iterator
from functools import lru_cache

from .capacity import Capacity
from .tree import Tree, cached

_LOOKAHEAD = 3


class SearchingTree(Tree):
    """Tries several cuts near those of `Tree`. Its figures ignore that, and are upper bounds."""

    def __init__(self, capacity: Capacity, slots: int | None = None) -> None:
        super().__init__(capacity, slots)
        self._guides = Tree(capacity, slots), Tree(capacity, slots, eager=True)
        self._best = cached(self._find_best)

    def cuts(self, start: int, stop: int, depth: int) -> Iterator[int]:
        while stop - start > self.capacity.steps_beside(depth):
            start += self._best(stop - start, depth, _LOOKAHEAD)[1]
            depth += 1
            yield start

    def _find_best(self, length: int, depth: int, levels: int) -> tuple[int, int]:
        """The fewest executions found by trying cuts that many levels down, and the first cut."""
        if length <= self.capacity.steps_beside(depth):
            return length, length
        plans = [
            (g.executions(length, depth), next(g.cuts(0, length, depth))) for g in self._guides
        ]
        if levels and depth + 1 < self.slots:
            for cut in self._options(length, depth, {cut for _, cut in plans}):
                left, _ = self._best(cut, depth, levels - 1)
                right, _ = self._best(length - cut, depth + 1, levels - 1)
                plans.append((cut + left + right, cut))
        return min(plans)

    def _options(self, length: int, depth: int, cuts: set[int]) -> list[int]:
        """`cuts`, and the nearest that fill one part: some best plan has only one short leaf."""
        options = set(cuts)
        for guide in self._guides:
            for cut in cuts:
                options.update(guide.full_lengths(cut, depth))
                options.update(length - n for n in guide.full_lengths(length - cut, depth + 1))
        return [cut for cut in options if 0 < cut < length]


@lru_cache(4)
def searching_tree(capacity: Capacity, slots: int) -> Tree:
    """A shared tree: a search takes milliseconds, and training runs the same loop many times."""
    return SearchingTree(capacity, slots)
