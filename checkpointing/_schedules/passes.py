"""Turns a choice of cuts into the actions of the two passes."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from .actions import (
    Action,
    Advance,
    Free,
    Load,
    Progress,
    Record,
    Reverse,
    Store,
)
from .tree import Tree

Cuts = Callable[[int, int, int], Iterable[int]]
"""From `(start, stop, states stored before start)` to the positions that divide that stretch."""


def backward_by_cuts(
    at: Progress, cuts: Cuts, kept: Sequence[int] | None = None
) -> Iterator[Action]:
    """Reverse the stretches between stored states, last first. Uses only `kept`, if given."""
    stop = at.position
    if at.recorded_from is not None:
        yield Reverse(at.recorded_from, stop)
        stop = at.recorded_from
    stored = [p for p in kept or at.stored if p < stop or p == 0]
    yield from free_others(at.stored, stored)

    while stop > 0:
        start = position = stored[-1]
        yield Load(start)
        for cut in cuts(start, stop, len(stored) - 1):
            if position > start:
                stored.append(position)
                yield Store(position)
            yield Advance(cut)
            position = cut
        if position == start > 0:
            yield Free(stored.pop())
        yield Record(stop)
        yield Reverse(position, stop)
        stop = position


def backward_by_tree(at: Progress, tree: Tree) -> Iterator[Action]:
    """`backward_by_cuts`, giving up some states where they leave no room for a step."""
    stop = at.position if at.recorded_from is None else at.recorded_from
    crowded = bisect_left(at.stored, stop) > tree.slots
    return backward_by_cuts(
        at, tree.cuts, nearest_to_plan(tree, at.stored, stop, stop) if crowded else None
    )


def free_others(stored: Iterable[int], kept: Iterable[int]) -> Iterator[Action]:
    """Free those of `stored` that are not in `kept`."""
    return map(Free, sorted(set(stored).difference(kept)))


def planned_stores(tree: Tree, stored: Sequence[int], length: int) -> Iterator[int]:
    """Where the forward pass over `length` steps stores states after those in `stored`."""
    return (cut for cut, _ in pairwise(tree.cuts(stored[-1], length, len(stored) - 1)))


def nearest_to_plan(tree: Tree, stored: Sequence[int], position: int, length: int) -> list[int]:
    """Those of `stored` and `position` that best stand in for the plan's states up to there."""
    options = [*stored[: bisect_left(stored, position)], position]
    kept = [0]
    stores = planned_stores(tree, kept, length)
    while (wanted := next(stores, length + 1)) <= position:
        index = bisect_left(options, wanted)
        before, after = options[index - 1], options[index]
        kept.append(before if before > kept[-1] and wanted - before < after - wanted else after)
        if kept[-1] != wanted:
            stores = planned_stores(tree, kept, length)
    return kept


def join_plan(tree: Tree, at: Progress, length: int) -> tuple[list[int], list[Action]]:
    """The states to hold now on the way to `length`, and the actions that leave just those."""
    kept = nearest_to_plan(tree, at.stored, at.position, length)
    actions = list(free_others(at.stored, kept))
    if kept[-1] > at.stored[-1]:
        actions.append(Store(at.position))
    return kept, actions
