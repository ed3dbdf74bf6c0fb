"""Decides where the record is cut, and which cuts stay. A budget only ever removes more of them."""

import bisect
import collections
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from .cuts import Cut, CutFinder, History
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Value
    from .stored import StoredValue

Span = tuple[int, int]  # The first and the last of some positions.

_SMALLEST_BLOCK, _SMALL_BLOCK = 1 << 19, 1 << 20
_MOST_OPERATIONS = 10_000  # A longer block is ended even if it saves nothing, to free its record.
_PATIENCE = 3  # A block that is due may grow to this many times its size.


class Blocks:
    """Blocks and stored states both grow as the square root of what autograd saves.

    Backward frees a state for each block that it passes, so earlier blocks have room to be longer.
    They are merged as the record grows, wherever that does not raise the peak.
    """

    merges = True  # Whether a stored state may be dropped, and computed again from an earlier one.

    def __init__(self, usage: Usage) -> None:
        self.usage, self.counts, self.finder = usage, usage.counts, CutFinder()
        self.cuts = [Cut(0, 0)]
        # A block is due at this position, or once it has this many bytes.
        self.due_position, self.due_bytes = _MOST_OPERATIONS, _SMALLEST_BLOCK
        self.barrier = 0  # No replay reaches back across this position.
        self._needed_in_block = 0  # The bytes of the states and the inputs that it has read first.
        self._state_in_block = 0
        self._largest_before = 0  # The largest storage that was saved before the latest cut.
        self._latest_states: collections.deque[int] = collections.deque(maxlen=4)
        self._count = self._count_when_thinned = 0  # These are numbers of cuts ever made.

    @property
    def state_bytes(self) -> int:
        """The size of the state at a cheap cut."""
        return max(1, min(filter(None, self._latest_states), default=self.counts.largest))

    def note_needed(self, nbytes: int, *, is_state: bool) -> None:
        self._needed_in_block += nbytes
        self._state_in_block += nbytes * is_state
        self.counts.due_total -= nbytes

    def wants_cut(self, context: int, in_use: int, history: History) -> bool:
        if self.counts.operators >= self.due_position:
            return True
        if (slack := self._stage()[0]) is None:
            return False
        finder = self.finder
        if not finder.knows(context):
            finder.learn(history, self.counts.operators - self.cuts[-1].position)
        if slack < math.inf and finder.knows(context):
            return finder.is_cheap(context, slack)
        # Where tensors grow from step to step, no place is known and one tensor may fill a block.
        # The cut still waits for the end of one that is far larger than a state, unless it is
        # unlike those of the earlier blocks, as the logits are.
        is_dear = 2 * self.state_bytes < in_use <= 4 * self._largest_before
        return not is_dear or self._size() > _PATIENCE * max(self.due_bytes, in_use)

    def set_thresholds(self) -> None:
        """Tells the recorder when the block may end."""
        counts, (slack, until_next_stage) = self.counts, self._stage()
        counts.due_position, counts.due_total = (
            self.due_position,
            counts.running_total + until_next_stage,
        )
        counts.due_contexts = set() if slack is None else self.finder.cheap_contexts(slack)

    def cut(self, context: int, history: History, *, is_fresh: bool) -> None:
        """With `is_fresh`, no saved tensor depends on what lies before this cut."""
        self._learn(context, history)
        self.cuts.append(Cut(self.counts.operators, self.counts.running_total))
        self._latest_states.append(self._state_in_block)
        self._needed_in_block = self._state_in_block = 0
        self._largest_before = self.counts.largest
        self._count += 1
        if is_fresh:
            del self.cuts[:-1]
        self._plan_the_next()

    def index_at(self, position: int) -> int:
        """The index of the cut that begins the block with that position."""
        return max(0, bisect.bisect_right(self.cuts, position, key=_position) - 1)

    def span(self, index: int) -> Span:
        is_last = index + 1 == len(self.cuts)
        end = sys.maxsize if is_last else self.cuts[index + 1].position
        return self.cuts[index].position, end - 1

    def add_to_cuts(self, value: "Value", stored: "StoredValue") -> None:
        """Every cut that a value crosses needs it."""
        is_severed = value.position < self.barrier or not self.merges
        stored.is_permanent |= is_severed
        for cut in reversed(self.cuts[-1:] if stored.is_permanent else self.cuts):
            if cut.position <= max(stored.last_cut, value.position):
                break
            cut.add(stored)
        stored.last_cut = self.cuts[-1].position
        if is_severed:
            value.sever()

    def insert(self, position: int, running_total: int, state: list["StoredValue"]) -> None:
        cut = Cut(position, running_total)
        for stored in state:
            cut.add(stored)
        bisect.insort(self.cuts, cut, key=_position)

    def remove(self, index: int) -> None:
        """Joins a block to the one before it."""
        self.cuts[index - 1].pinned += self.cuts[index].pinned
        self.cuts.pop(index).drop()

    def remove_all(self) -> None:
        """Removes every cut whose values can be computed again."""
        self._remove_each([i for i, cut in enumerate(self.cuts) if i and cut.droppable_bytes])

    def stop_replaying(self, index: int) -> None:
        """No saved tensor needs the block any longer, so nothing after it may."""
        self.cuts[index].pinned = []
        for cut in self.cuts[index + 1 : index + 2]:
            cut.sever()
        if 0 < index < len(self.cuts) - 1:
            self.remove(index)

    def remove_one_before(self, end: int, room: int) -> bool:
        """Removes the cut that is missed the least. Returns False if none would free anything.

        The longer a block is, and the less of `room` the states before it leave, the more often its
        operators are replayed.
        """
        cuts, scores = self.cuts, {}
        for index in range(1, end):
            if nbytes := cuts[index].own_bytes:
                length = cuts[index + 1].running_total - cuts[index - 1].running_total
                scores[index] = length / nbytes / max(nbytes, room) ** 2
                room -= nbytes
        if scores:
            self.remove(min(scores, key=scores.__getitem__))
        return bool(scores)

    def thin(self) -> None:
        """Removes the cuts that backward can do without, at no higher a peak."""
        if 4 * (self._count - self._count_when_thinned) < len(self.cuts):
            return
        self._count_when_thinned, cuts = self._count, self.cuts[:-1]
        # The latest cut has yet to find out what crosses it.
        sizes = [cut.own_bytes for cut in cuts]
        lengths = [
            later.running_total - cut.running_total for cut, later in itertools.pairwise(self.cuts)
        ]
        peak = max(map(sum, zip(itertools.accumulate(sizes), lengths)), default=0)
        self._remove_each(_merged(sizes, lengths, [0] * len(cuts), peak) or ())

    def thin_for_backward(self, working: Callable[[Span], int]) -> None:
        """The record is complete, so the cuts that give the lowest peak can be searched for."""
        sizes = [cut.own_bytes for cut in self.cuts]
        running_totals = [*(cut.running_total for cut in self.cuts), self.counts.running_total]
        lengths = [
            later - running_total for running_total, later in itertools.pairwise(running_totals)
        ]
        gradients = [working(self.span(index)) for index in range(len(sizes))]
        low, best = 0, None
        high = max(map(sum, zip(itertools.accumulate(sizes), lengths, gradients)))
        while high - low > high // 50:
            if (found := _merged(sizes, lengths, gradients, (low + high) // 2)) is None:
                low = (low + high) // 2 + 1
            else:
                high, best = (low + high) // 2, found
        self._remove_each(best or ())

    def _remove_each(self, indices: Sequence[int]) -> None:
        for index in reversed(indices):
            self.remove(index)

    def _size(self) -> int:
        return self.counts.running_total - self.cuts[-1].running_total + self._needed_in_block

    def _stage(self) -> tuple[float | None, int]:
        """A block that is due waits for a cheap place, and grows less particular meanwhile.

        Returns the slack that it allows now, which is None before it is due, and the bytes until
        that changes.
        """
        size = self._size()
        for slack, end in ((None, 1), (0.15, (1 + _PATIENCE) / 2), (0.6, _PATIENCE)):
            if size < end * self.due_bytes:
                return slack, min(math.ceil(end * self.due_bytes) - size, sys.maxsize // 2)
        return math.inf, 0

    def _learn(self, context: int, history: History) -> None:
        # A loop stays the same, so it is looked at less and less often.
        count, is_dear = self._count + 1, not self.finder.is_cheap(context, 0.15)
        if count < 8 or count.bit_count() == 1 or (is_dear and (count < 16 or count % 4 == 0)):
            self.finder.learn(history, self.counts.operators - self.cuts[-1].position)

    def _plan_the_next(self) -> None:
        counts = self.counts
        self.due_position = counts.operators + _MOST_OPERATIONS
        # Each block costs calls of the policy, so it gets room for some dozens of tensors.
        enough = min(_SMALL_BLOCK, 64 * counts.largest)
        root = math.isqrt(counts.saved * self.state_bytes // 2)
        self.due_bytes = max(_SMALLEST_BLOCK, enough, root)


class EveryFewOperators(Blocks):
    """Ends a block after `block_size` operators, and keeps every cut."""

    merges = False

    def __init__(self, usage: Usage, block_size: int) -> None:
        super().__init__(usage)
        self._operators = block_size
        self.due_position, self.due_bytes = block_size, sys.maxsize

    def wants_cut(self, context: int, in_use: int, history: History) -> bool:
        return self.counts.operators >= self.due_position

    def thin(self) -> None:
        pass

    def thin_for_backward(self, working: Callable[[Span], int]) -> None:
        pass

    def _learn(self, context: int, history: History) -> None:
        history(0)

    def _plan_the_next(self) -> None:
        self.due_position = self.counts.operators + self._operators


def _merged(
    sizes: Sequence[int], lengths: Sequence[int], gradients: Sequence[int], peak: int
) -> list[int] | None:
    """The cuts that can go while each block fits that peak, beside the states up to its own."""
    removed: list[int] = []
    held = length = working = 0
    for index, size in enumerate(sizes):
        length, working = length + lengths[index], max(working, gradients[index])
        # A cut stays if that spares the next one, which is far dearer.
        is_cheap = 3 * size < 2 * sum(sizes[index + 1 : index + 2]) and (
            held + length + lengths[index + 1] + working > peak
        )
        if index and size and held + length + working <= peak and not is_cheap:
            removed.append(index)
        else:
            held, length, working = held + size, lengths[index], gradients[index]
            if held + length + working > peak:
                return None
    return removed


def _position(cut: Cut) -> int:
    return cut.position
