"""Decides where the record is cut, and how many saved tensors stay in memory."""

import bisect
import itertools
import math
import sys
from collections.abc import Hashable, Mapping

from torch import Tensor

from .._errors import CheckpointError, warn
from .._schedules import Capacity, Tree
from .._sizes import format_bytes
from .._storage import Tier
from .cuts import Cut, CutFinder
from .replay import Recomputation
from .report import Usage
from .values import Operation, StoredValue, Value, whole

_SMALLEST_BLOCK = 1 << 20
_MOST_OPERATIONS = 10_000  # A longer block is ended even if it saves nothing, to free its record.
_MOST_CUTS = 1000
_EARLY = 300  # A budget is judged after this many operations, unless they repeat sooner.
_MANY_INPUTS = 8


class Placement:
    """The default: a block ends when it has saved as much as all stored states take.

    Both then grow as the square root of the work. Each block is replayed once.
    """

    merges = False  # Whether a stored state may be dropped, and computed again from an earlier one.

    def __init__(self, usage: Usage, tier: Tier) -> None:
        self.usage, self.tier, self.finder = usage, tier, CutFinder()
        self.cuts = [Cut(0, 0)]
        self.largest = 0  # The size of the largest storage that autograd has saved.
        # `wants_cut` is asked only from this position on, or once the block has this many bytes.
        self.due_position, self.due_bytes = _MOST_OPERATIONS, _SMALLEST_BLOCK
        self._least = _SMALLEST_BLOCK

    def wants_cut(self, position: int, block_bytes: int, context: Hashable) -> bool:
        """A block that is due waits for a cheap place, and grows less particular meanwhile."""
        overdue = block_bytes / self.due_bytes
        if position >= self.due_position or overdue >= self._patience:
            return True
        return self.finder.is_cheap(context, 0.15 if 2 * overdue < 1 + self._patience else 0.6)

    @property
    def _patience(self) -> float:
        return 2

    def cut(self, position: int, mass: int) -> None:
        self.finder.learn(position - self.cuts[-1].position)
        self.cuts.append(Cut(position, mass))
        self.due_position = position + _MOST_OPERATIONS
        self.due_bytes = max(self._least, self.usage.stored)

    def forget_cuts(self) -> None:
        """No saved tensor depends on what lies before the latest cut."""
        del self.cuts[:-1]

    def allowance(self, mass: int) -> int:
        """How many bytes of saved tensors may stay in memory."""
        return max(self.due_bytes, mass - self.cuts[-1].mass)

    def stores(self, value: Value, reader: Operation) -> bool:
        """Whether to store `value`, which was made before the latest cut, for `reader`."""
        return True

    def why_kept(self, nbytes: int) -> str | None:
        """Why a saved tensor of that size must not be dropped, if it must not."""
        return None

    def check(self) -> None:
        """What is held may have reached a new peak."""

    def note_early_use(self, distance: int) -> None:
        """A gradient inside the region has needed a tensor that was saved that many bytes ago."""
        self._least = max(self._least, min(2 * self._least, 2 * distance))
        self.due_bytes = max(self.due_bytes, self._least)

    def plan(self, position: int, mass: int) -> tuple[int, int, list[int]]:
        """How to replay up to the operation at `position`, before which `mass` bytes were saved.

        Returns the position and the mass from which saved tensors are to be recomputed, and the
        masses at which to store states on the way.
        """
        return self._cut_before(position).position, -1, []

    def choose_cuts(self, work: Recomputation, masses: list[int]) -> set[int]:
        return set()

    def store(self, before: Operation, bases: Mapping[Value, Tensor]) -> None:
        raise NotImplementedError

    def finish(self, position: int, mass: int) -> None:
        """The region has ended without an error."""

    def _cut_before(self, position: int) -> Cut:
        return self.cuts[max(0, bisect.bisect_right(self.cuts, position, key=_position) - 1)]


class EveryFewOperators(Placement):
    """Ends a block after `block_size` operators."""

    def __init__(self, usage: Usage, tier: Tier, block_size: int) -> None:
        super().__init__(usage, tier)
        self._size, self._last_block = block_size, 0
        self.due_position, self.due_bytes = block_size, sys.maxsize

    def wants_cut(self, position: int, block_bytes: int, context: Hashable) -> bool:
        return True

    def cut(self, position: int, mass: int) -> None:
        self.finder.skip_to(position)
        self._last_block, self.due_position = mass - self.cuts[-1].mass, position + self._size
        self.cuts.append(Cut(position, mass))

    def allowance(self, mass: int) -> int:
        return max(self._last_block, mass - self.cuts[-1].mass)

    def note_early_use(self, distance: int) -> None:
        pass


class WithinBudget(Placement):
    """Holds `limit` for any length.

    On the way forward, stored states get up to half of it, and neighbouring blocks are merged to
    make room. A replay splits a long block again, by the plan that the loops use for a budget.
    """

    merges = True

    def __init__(self, usage: Usage, tier: Tier, limit: int) -> None:
        super().__init__(usage, tier)
        self._limit, self._temporaries = limit, 0
        self._accepted = self._warned = False
        self.due_bytes = max(1, limit // 4)

    @property
    def _patience(self) -> float:
        return 4

    def cut(self, position: int, mass: int) -> None:
        super().cut(position, mass)
        # Replaying an operator takes the values in use, and room for its results.
        needed = self.finder.dearest + self.largest
        self._temporaries = min(max(self._temporaries, needed), self._limit // 3)
        if not self._accepted and (self.finder.is_repeating or position >= _EARLY):
            self._require_room()
        self._merge()
        spacing = (mass - self.cuts[0].mass) // len(self.cuts)
        self.due_bytes = max(1, self._limit // 4, spacing)

    def allowance(self, mass: int) -> int:
        if self._is_crowded():
            self._merge()
        # Until something must be dropped, there is no replay to leave room for.
        is_ample = self.usage.saved + self.usage.fixed <= self._limit
        return self._limit - self.usage.fixed if is_ample else self._room()

    def stores(self, value: Value, reader: Operation) -> bool:
        # Results that were collected in a list, and are now stacked, would crowd out the states.
        is_old = value.position < self.cuts[max(0, len(self.cuts) - 2)].position
        is_collected = len(reader.inputs) > _MANY_INPUTS and (is_old or self._is_crowded())
        return value.operation is None or not is_collected or value.held() is not None

    def why_kept(self, nbytes: int) -> str | None:
        is_too_large = self._accepted and 2 * nbytes > self._limit
        return "saved tensors of over half the budget" if is_too_large else None

    def check(self) -> None:
        usage = self.usage
        if self._accepted and not self._warned and usage.most_held > self._limit:
            self._warned = True
            kept = "".join(
                f" It keeps {format_bytes(n)} of {why}." for why, n in usage.kept.items() if n
            )
            warn(
                f"rematerialize holds {format_bytes(usage.most_held)}, which is over "
                f"memory_budget={self._limit} ({format_bytes(self._limit)}), as its tensors have "
                f"grown or cannot be replayed.{kept}"
            )

    def note_early_use(self, distance: int) -> None:
        pass

    def plan(self, position: int, mass: int) -> tuple[int, int, list[int]]:
        while len(self.cuts) > 1 and self.cuts[-1].position > position:
            self.cuts.pop().drop()  # Backward has passed it.
        start, state = self.cuts[-1], max(1, self.finder.cheapest)
        room = self._room()
        step = max(1, self.largest, room // 64)
        if room < step:
            return 0, mass, []
        # The plan counts the state that it starts from, which is stored already.
        tree = Tree(Capacity(room + state, state, step))
        masses = [
            start.mass + step * cut
            for cut in tree.cuts(0, math.ceil((mass - start.mass) / step), 0)
        ]
        return (0, masses[-1], masses[:-1]) if masses else (start.position, -1, [])

    def choose_cuts(self, work: Recomputation, masses: list[int]) -> set[int]:
        """For each of `masses`, the index of a nearby operation before which little is in use."""
        operations, costs, chosen = work.operations, work.crossing_bytes(), set()
        room = self._room() - self.largest
        for before, mass in itertools.pairwise([self.cuts[-1].mass, *masses]):
            reach = min((mass - before) // 2, self._limit // 4)
            first, last = (bisect.bisect(operations, mass + d, key=_mass) for d in (-reach, reach))
            if candidates := range(max(1, first), last):
                index = min(candidates, key=lambda i: (costs[i], abs(operations[i].mass - mass)))
                if (room := room - costs[index]) >= 0:
                    chosen.add(index)
        return chosen

    def store(self, before: Operation, bases: Mapping[Value, Tensor]) -> None:
        cut = Cut(before.position, before.mass)
        for value, base in bases.items():
            if value.operation is not None:
                stored = value.held() or StoredValue(
                    value, whole(base.untyped_storage(), base.dtype), self.tier, self.usage
                )
                cut.owned.append(stored)
                cut.add(stored)
        bisect.insort(self.cuts, cut, key=_position)

    def finish(self, position: int, mass: int) -> None:
        if not self._accepted:
            self.finder.learn(position)
            self._require_room()

    def _require_room(self) -> None:
        if self.usage.most_saved <= self._limit:
            return
        self._accepted = True
        least = 3 * (self.finder.dearest + self.largest)
        if least > self._limit:
            enough = (
                least + least // 8
            )  # Another budget cuts elsewhere, and may measure a little more.
            raise CheckpointError(
                f"memory_budget={self._limit} ({format_bytes(self._limit)}) is too small. The "
                f"smallest that would do is {enough} bytes ({format_bytes(enough)}), for a stored "
                f"state, a replay's temporaries and saved tensors of {format_bytes(self.largest)}."
            )

    def _room(self) -> int:
        """What is left for saved tensors and more states. Going over beats a quadratic time."""
        return max(self._limit - self.usage.fixed - self._temporaries, self._limit // 6)

    def _is_crowded(self) -> bool:
        kept = self.usage.kept.total()
        return self.usage.fixed - kept > max(self._limit // 2 - kept, self._limit // 4)

    def _merge(self) -> None:
        """Drops the cuts between the shortest blocks, until the stored states fit."""
        cuts = self.cuts
        while len(cuts) > 2 and (self._is_crowded() or len(cuts) > _MOST_CUTS):
            inner = range(1, len(cuts) - 1)
            index = min(
                inner, key=lambda i: (cuts[i + 1].mass - cuts[i - 1].mass) / (1 + cuts[i].nbytes)
            )
            cuts.pop(index).drop()


def _position(cut: Cut) -> int:
    return cut.position


def _mass(operation: Operation) -> int:
    return operation.mass
