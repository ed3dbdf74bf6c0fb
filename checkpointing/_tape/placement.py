"""Decides where the record is cut, and how many saved tensors stay in memory."""

import bisect
import itertools
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from .._errors import CheckpointError, warn
from .._schedules import Capacity, Tree
from .._sizes import format_bytes
from .cuts import Cut, CutFinder, History
from .report import Usage

if TYPE_CHECKING:
    from .._native.extension import Replay, Value
    from .stored import StoredValue

_SMALLEST_BLOCK, _SMALL_BLOCK = 1 << 19, 1 << 21
_MOST_OPERATIONS = 10_000  # A longer block is ended even if it saves nothing, to free its record.
_MOST_CUTS = 1000
_EARLY = 300  # A budget is judged after this many operations, unless they repeat sooner.


class Plan(NamedTuple):
    """A replay restores what was saved from this position on, and after this mass."""

    position: int
    mass: int
    cuts: Sequence[int] = ()  # The masses at which it stores states on the way.


class Placement:
    """The default: a block ends when it has saved as much as all stored states take.

    Both then grow as the square root of the work. Each block is replayed once.
    """

    merges = False  # Whether a stored state may be dropped, and computed again from an earlier one.
    budget: int | None = None
    _patience = 2  # A block that is due may grow to this many times its size.

    def __init__(self, usage: Usage) -> None:
        self.usage, self.counts, self.finder = usage, usage.counts, CutFinder()
        self.cuts = [Cut(0, 0)]
        # A block is due at this position, or once it has this many bytes.
        self.due_position, self.due_bytes = _MOST_OPERATIONS, _SMALLEST_BLOCK
        self._least = _SMALLEST_BLOCK
        self._stored_in_block = 0

    def note_stored(self, nbytes: int) -> None:
        self._stored_in_block += nbytes

    def bytes_until_due(self) -> int:
        return self.due_bytes - self._saved_in_block() - self._stored_in_block

    def wants_cut(self, context: int) -> bool:
        if self.counts.operators >= self.due_position:
            return True
        slack, _ = self._stage()
        return slack is not None and (slack == math.inf or self.finder.is_cheap(context, slack))

    def set_thresholds(self, allowance: int) -> None:
        """Tells the recorder when the block may end or tensors must be dropped."""
        counts, (slack, until_next_stage) = self.counts, self._stage()
        counts.due_position = self.due_position
        counts.due_mass = counts.mass + min(self._bytes_until_drop(allowance), until_next_stage)
        counts.due_contexts = set() if slack is None else self.finder.cheap_contexts(slack)

    def cut(self, history: History, *, is_fresh: bool) -> None:
        """With `is_fresh`, no saved tensor depends on what lies before this cut."""
        self._before_cut(history)
        self.cuts.append(Cut(self.counts.operators, self.counts.mass))
        self._stored_in_block = 0
        self._after_cut()
        if is_fresh:
            del self.cuts[:-1]

    def allowance(self) -> int:
        """How many bytes of saved tensors may stay in memory."""
        return max(self.due_bytes, self._saved_in_block())

    def after_dropping(self, allowance: int) -> int:
        """More are dropped than need be, so that the policy is called only twice a block."""
        return max(allowance // 2, self._saved_in_block())

    def is_old(self, value: "Value") -> bool:
        """Whether it was made before the previous block."""
        return value.position < self.cuts[max(0, len(self.cuts) - 2)].position

    def keeps_mask(self, mask: Tensor) -> bool:
        """Whether to hold the bits of a random mask. All of them take no more than the states."""
        return self.usage.masks + mask.numel() // 8 <= self.due_bytes

    def is_needed_by_an_earlier_block(self, stored: "StoredValue") -> bool:
        return stored.last_cut < self.cuts[-1].position

    def add_to_cuts(self, value: "Value", stored: "StoredValue") -> None:
        if stored.last_cut < self.cuts[-1].position:
            self.cuts[-1].add(stored)
        stored.last_cut = self.cuts[-1].position

    def check(self) -> None:
        """What is held may have reached a new peak."""

    def note_early_use(self, distance: int) -> None:
        """A gradient inside the region has needed a tensor that was saved that many bytes ago."""
        self._least = max(self._least, min(2 * self._least, 2 * distance))
        self.due_bytes = max(self.due_bytes, self._least)

    def plan(self, position: int, mass: int) -> Plan:
        """How to replay up to the operation at `position`, by when `mass` bytes had been saved."""
        return Plan(self._cut_before(position).position, -1)

    def plan_load(self, mass: int) -> Plan:
        """The plan that restores one stored tensor and nothing else."""
        return Plan(sys.maxsize, mass)

    def choose_cuts(self, replay: "Replay", masses: Sequence[int]) -> set[int]:
        """For each of `masses`, the index of a nearby operation before which little is in use."""
        return set()

    def insert_cut(self, position: int, mass: int, state: list["StoredValue"]) -> None:
        cut = Cut(position, mass)
        for stored in state:
            cut.add(stored)
        bisect.insort(self.cuts, cut, key=_position)

    def prefetch_after(self, plan: Plan) -> None:
        """Starts to fetch the state that the replay after this one will start from."""
        if plan.mass >= 0:
            self.cuts[-1].prefetch()
        elif plan.position > self.cuts[0].position:
            self._cut_before(plan.position - 1).prefetch()

    def finish(self, history: History) -> None:
        """The region has ended without an error."""

    def _stage(self) -> tuple[float | None, int]:
        """A block that is due waits for a cheap place, and grows less particular meanwhile.

        Returns the slack that it allows now, which is None before it is due, and the bytes until
        that changes.
        """
        size = self.due_bytes - self.bytes_until_due()
        for slack, end in ((None, 1), (0.15, (1 + self._patience) / 2), (0.6, self._patience)):
            if size < end * self.due_bytes:
                return slack, min(math.ceil(end * self.due_bytes) - size, sys.maxsize // 2)
        return math.inf, 0

    def _bytes_until_drop(self, allowance: int) -> int:
        """The current block is never dropped."""
        has_older = self.counts.resident > self._saved_in_block()
        return max(0, allowance - self.counts.resident + 1) if has_older else sys.maxsize

    def _before_cut(self, history: History) -> None:
        # A loop stays the same, so it is looked at less and less often.
        count, has_waited = len(self.cuts), -4 * self.bytes_until_due() > self.due_bytes
        if count.bit_count() == 1 or (has_waited and count % 4 == 0):
            self.finder.learn(history, self.counts.operators - self.cuts[-1].position)

    def _after_cut(self) -> None:
        self.due_position = self.counts.operators + _MOST_OPERATIONS
        # Each block costs calls of the policy, so it gets room for some dozens of tensors.
        enough = min(_SMALL_BLOCK, 64 * self.counts.largest)
        self.due_bytes = max(self._least, enough, self.usage.stored)

    def _saved_in_block(self) -> int:
        return self.counts.mass - self.cuts[-1].mass

    def _cut_before(self, position: int) -> Cut:
        return self.cuts[max(0, bisect.bisect_right(self.cuts, position, key=_position) - 1)]


class EveryFewOperators(Placement):
    """Ends a block after `block_size` operators."""

    def __init__(self, usage: Usage, block_size: int) -> None:
        super().__init__(usage)
        self._size, self._last_block = block_size, 0
        self.due_position, self.due_bytes = block_size, sys.maxsize

    def wants_cut(self, context: int) -> bool:
        return self.counts.operators >= self.due_position

    def allowance(self) -> int:
        return max(self._last_block, self._saved_in_block())

    def keeps_mask(self, mask: Tensor) -> bool:
        return False

    def note_early_use(self, distance: int) -> None:
        pass

    def _before_cut(self, history: History) -> None:
        history(0)
        self._last_block = self._saved_in_block()

    def _after_cut(self) -> None:
        self.due_position = self.counts.operators + self._size


class WithinBudget(Placement):
    """Holds `limit` for any length.

    On the way forward, stored states get up to half of it, and neighbouring blocks are merged to
    make room. A replay splits a long block again, by the plan that the loops use for a budget.
    """

    budget: int
    merges = True
    _patience = 4

    def __init__(self, usage: Usage, limit: int) -> None:
        super().__init__(usage)
        self.budget, self._temporaries = limit, 0
        self._largest = 0  # The size of the largest saved storage that replays leave room for.
        self._accepted = self._warned = False
        self.due_bytes = max(1, limit // 4)

    def allowance(self) -> int:
        self._note_largest()
        if self._is_crowded():
            self._merge()
        # Until something must be dropped, there is no replay to leave room for.
        is_ample = self.counts.saved + self.usage.fixed <= self.budget
        return self.budget - self.usage.fixed if is_ample else self._room()

    def after_dropping(self, allowance: int) -> int:
        return allowance - allowance // 8

    def keeps_mask(self, mask: Tensor) -> bool:
        return False

    def add_to_cuts(self, value: "Value", stored: "StoredValue") -> None:
        if value.position >= 0:  # Otherwise it could not be computed again once it was dropped.
            for cut in reversed(self.cuts):  # Every cut that it crosses needs it.
                if cut.position <= max(stored.last_cut, value.position):
                    break
                cut.add(stored)
        stored.last_cut = self.cuts[-1].position

    def check(self) -> None:
        usage = self.usage
        if self._accepted and not self._warned and usage.most_held > self.budget:
            self._warned = True
            kept = "".join(
                f" It keeps {format_bytes(n)} of {why}." for why, n in usage.kept.items() if n
            )
            warn(
                f"rematerialize holds {format_bytes(usage.most_held)}, which is over "
                f"memory_budget={self.budget} ({format_bytes(self.budget)}), as its tensors have "
                f"grown or cannot be replayed.{kept}"
            )

    def note_early_use(self, distance: int) -> None:
        pass

    def plan(self, position: int, mass: int) -> Plan:
        while len(self.cuts) > 1 and self.cuts[-1].position > position:
            self.cuts.pop().drop()  # Backward has passed it.
        start, state = self.cuts[-1], max(1, self.finder.cheapest)
        room = self._room()
        step = max(1, self._largest, room // 64)
        if room < step:
            return Plan(0, mass)
        # The plan counts the state that it starts from, which is stored already.
        tree = Tree(Capacity(room + state, state, step))
        masses = [
            start.mass + step * cut
            for cut in tree.cuts(0, math.ceil((mass - start.mass) / step), 0)
        ]
        return Plan(0, masses[-1], masses[:-1]) if masses else Plan(start.position, -1)

    def choose_cuts(self, replay: "Replay", masses: Sequence[int]) -> set[int]:
        places, costs, chosen = replay.masses(), replay.crossing_bytes(), set()
        room = self._room() - self._largest
        for before, mass in itertools.pairwise([self.cuts[-1].mass, *masses]):
            reach = min((mass - before) // 2, self.budget // 4)
            first, last = (bisect.bisect(places, mass + distance) for distance in (-reach, reach))
            if candidates := range(max(1, first), last):
                index = min(candidates, key=lambda i: (costs[i], abs(places[i] - mass)))
                if (room := room - costs[index]) >= 0:
                    chosen.add(index)
        return chosen

    def finish(self, history: History) -> None:
        self._note_largest()
        if not self._accepted:
            self.finder.learn(history, self.counts.operators)
            self._require_room()

    def _before_cut(self, history: History) -> None:
        self.finder.learn(history, self.counts.operators - self.cuts[-1].position)

    def _after_cut(self) -> None:
        super()._after_cut()
        self._note_largest()
        # Replaying an operator takes the values in use, and room for its results.
        needed = self.finder.dearest + self._largest
        self._temporaries = min(max(self._temporaries, needed), self.budget // 3)
        if not self._accepted and (self.finder.is_repeating or self.counts.operators >= _EARLY):
            self._require_room()
        self._merge()
        spacing = (self.counts.mass - self.cuts[0].mass) // len(self.cuts)
        self.due_bytes = max(1, self.budget // 4, spacing)

    def _bytes_until_drop(self, allowance: int) -> int:
        return max(0, allowance - self.counts.resident + 1)

    def _note_largest(self) -> None:
        """Leaving room for one of over half the budget would only make every other replay tiny."""
        nbytes, self.counts.largest = self.counts.largest, 0
        if not self._accepted or 2 * nbytes <= self.budget:
            self._largest = max(self._largest, nbytes)

    def _require_room(self) -> None:
        if self.counts.most_saved <= self.budget:
            return
        self._accepted = True
        least = 3 * (self.finder.dearest + self._largest)
        if least > self.budget:
            enough = (
                least + least // 8
            )  # Another budget cuts elsewhere, and may measure a little more.
            raise CheckpointError(
                f"memory_budget={self.budget} ({format_bytes(self.budget)}) is too small. The "
                f"smallest that would do is {enough} bytes ({format_bytes(enough)}), for a stored "
                f"state, a replay's temporaries and saved tensors of {format_bytes(self._largest)}."
            )

    def _room(self) -> int:
        """What is left for saved tensors and more states. Going over beats a quadratic time."""
        return max(self.budget - self.usage.fixed - self._temporaries, self.budget // 6)

    def _is_crowded(self) -> bool:
        kept = self.usage.kept.total()
        return self.usage.fixed - kept > max(self.budget // 2 - kept, self.budget // 4)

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
