"""Brings dropped tensors back when backward asks for one, within the room that there is."""

import bisect
import itertools
import math
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .._schedules import Capacity, Tree
from .._torch.graph import backward_id
from .blocks import Blocks, Span
from .ordering import Ordering
from .room import NOTHING, Room
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder, Replay

_MOST_REPLAYS = 16  # A budget is exceeded before an operator is run this often, on average.


class Restorer:
    """A block is replayed once if it fits. Otherwise it is split, as the loops would plan it."""

    recorder: "Recorder"  # This is a weak proxy.

    def __init__(self, usage: Usage, blocks: Blocks, room: Room, ordering: Ordering) -> None:
        self._usage, self._counts, self._blocks = usage, usage.counts, blocks
        self._room, self._ordering = room, ordering
        self.is_recording = True  # Until the region ends, backward's own operators are seen.
        self._backward = -1, 0  # The latest to split a block, and the replays that came before it.

    def prepare(self, position: int) -> None:
        """Backward has reached the block with that position. Makes room for its gradients."""
        blocks, room = self._blocks, self._room
        room.accept_the_peak()
        index = blocks.index_at(position)
        self._counts.prepared = first, _ = blocks.span(index)
        _, working = self._gradients((first, position))
        self._counts.sweep()
        spared = first, position + 1
        if working > room.spare():
            room.drop(room.target() - working, spared)
        if working > room.spare() and blocks.merges and not room.is_strict:
            # Large gradients, as of logits, are gone before the start of the block is needed.
            is_large = lambda last: 2 * self._gradients((first, last))[1] > working  # noqa: E731
            start = first + bisect.bisect(range(first, position), False, key=is_large)
            room.drop(room.target() - working, (start, position + 1))
        if room.is_strict and not room.fit(working, NOTHING, position):
            room.widen(working - room.spare())
        if room.offloads is not None:
            ahead = blocks.span(max(0, index - 1))[0], position
            room.drop(room.target() - working - room.offloads.bytes_within(ahead), spared)
            room.offloads.fetch(ahead, room.spare() - working)
        self._usage.note_backward(position, working)

    def load(self, packed: Any, position: int, running_total: int) -> None:
        """Restores one tensor that is stored, and nothing else."""
        spared = self._blocks.span(self._blocks.index_at(position))
        replay = self.recorder.plan_replay(packed, (sys.maxsize, position), running_total)
        self._room.drop(self._room.target() - self._needs(replay, (position, position)), spared)
        self._run(replay, (position, position))

    def replay(self, packed: Any, position: int, running_total: int) -> Span:
        """Restores a tensor, and those that backward needs next. Returns where they were saved."""
        blocks, room = self._blocks, self._room
        # The same node may save more during the next operation, unless that needs other weights.
        last = position if position < blocks.barrier else position + 1
        span = blocks.cuts[blocks.index_at(position)].position, last
        self._counts.sweep()
        replay = self.recorder.plan_replay(packed, span, -1)
        needed = self._needs(replay, span)
        room.drop(room.target() - needed, span)
        if room.is_strict and needed > room.spare():
            del replay  # It holds what it would have read.
            if not self._restore_alone(packed, position, running_total, (position - span[0]) // 4):
                self._split(packed, span, position, running_total)
            blocks.cuts[blocks.index_at(position)].prefetch()
        else:
            self._run(replay, span)
            blocks.cuts[max(0, blocks.index_at(position) - 1)].prefetch()
        return span

    def restore_all(self, span: Span) -> None:
        self._run(self.recorder.plan_replay(None, span, -1), span)

    def least_budget(self) -> int:
        """About the least under which the forward pass has run, and the rest of backward would."""
        counts, most = self._counts, 0
        for span in map(self._blocks.span, range(len(self._blocks.cuts))):
            whole = self.recorder.plan_replay(None, span, -1)
            reserved, largest, state = self._sizes(whole, span)
            spare = largest
            while _cuts_within(spare, counts.saved, largest, state) is None:
                spare += max(state, spare // 8)
            most = max(most, min(self._needs(whole, span), reserved + spare))
        assert self._usage.forecast is not None
        held = counts.in_memory - counts.resident
        return max(counts.peak, held + most, self._usage.forecast.least)

    def _restore_alone(
        self, packed: Any, position: int, running_total: int, most_operations: int
    ) -> bool:
        """A tensor from long ago, such as a table of angles, is not worth a replay of the block."""
        replay = self.recorder.plan_replay(packed, (sys.maxsize, position), running_total)
        if len(replay.running_totals()) > most_operations:
            return False
        needed = self._needs(replay, (position, position))
        self._room.drop(self._room.target() - needed, NOTHING)
        if fits := needed <= self._room.spare():
            self._run(replay, (position, position))
        return fits

    def _split(self, packed: Any, span: Span, position: int, running_total: int) -> None:
        blocks = self._blocks
        # Backward has passed these. While the region is open, the last cut is still in use.
        for index in reversed(
            range(blocks.index_at(position) + 1, len(blocks.cuts) - self.is_recording)
        ):
            blocks.remove(index)
        self._room.drop(0, NOTHING)
        start = blocks.cuts[blocks.index_at(position)].running_total
        running_totals, room = self._plan(
            self.recorder.plan_replay(packed, span, -1), span, running_total - start
        )
        running_totals = [start, *(start + offset for offset in running_totals)]
        tail = running_totals[-1] if running_totals[1:] else -1
        # The plan takes all states and all steps to be alike, so its last part may not fit.
        while True:
            replay = self.recorder.plan_replay(packed, span, tail)
            cuts = _cheap_places(replay, running_totals[:-1], room)
            first = [span[0], *replay.positions()][
                bisect.bisect_left(replay.running_totals(), tail)
            ]
            excess = self._needs(replay, (first, span[1])) + sum(cuts.values()) - self._room.spare()
            if excess <= 0 or (tail >= running_total and not cuts):
                return self._run(replay, (first, span[1]), cuts)
            room -= excess if tail >= running_total else 0
            tail = max(tail, start) + max(excess, (running_total - tail) // 8)

    def _plan(self, whole: "Replay", span: Span, length: int) -> tuple[list[int], int]:
        """Where to cut that many bytes, and the room for the states. The last is only a start."""
        room, (reserved, largest, state) = self._room, self._sizes(whole, span)
        lacking = 0
        while (
            cuts := _cuts_within(spare := room.spare() + lacking - reserved, length, largest, state)
        ) is None:
            more = max(largest - spare, state, spare // 8)
            if lacking or not room.fit(room.spare() + more, NOTHING, span[0]):
                lacking = reserved + spare + more - room.spare()
        # The sizes are the largest in the block, so a plan that lacks room may fit all the same.
        # Another may be slower than foreseen, if the state has no cheap place.
        if self._is_too_slow(span[1]):
            room.widen(max(lacking, largest, state))
        return cuts, spare - largest

    def _is_too_slow(self, position: int) -> bool:
        """Whether this backward has used more than its part of the replays on its way there."""
        counts = self._counts
        if self._backward[0] != backward_id():
            self._backward = backward_id(), counts.recomputed
        passed = counts.operators - position
        return (
            counts.recomputed - self._backward[1] > _MOST_REPLAYS * (passed + counts.operators) / 2
        )

    def _sizes(self, whole: "Replay", span: Span) -> tuple[int, int, int]:
        """What no plan can use for itself, the largest tensor to restore, and a cheap state."""
        (_, _, beside, largest), (waiting, working) = whole.sizes(), self._gradients(span)
        costs = whole.crossing_bytes()
        state = min(costs[len(costs) // 4 : 3 * len(costs) // 4 + 1], default=0)
        # The tensors that are restored may begin with a part of one.
        return max(waiting + beside, working) + largest, max(1, largest), max(1, state)

    def _run(self, replay: "Replay", span: Span, cuts: dict[int, int] | None = None) -> None:
        """`cuts` has the size of the state before each of the operations that get one."""
        most, states = replay.sizes()[0], sum((cuts or {}).values())
        self._usage.note_backward(span[1], self._needs(replay, span) + states, most + states)
        self._room.accept_the_peak()
        replay.run(set(cuts or ()))
        self._ordering.lend(replay.restored_on_devices())

    def _needs(self, replay: "Replay", span: Span) -> int:
        (most, restored, _, _), (waiting, working) = replay.sizes(), self._gradients(span)
        return max(most + waiting, restored + working)

    def _gradients(self, span: Span) -> tuple[int, int]:
        return (0, 0) if self.is_recording else self.recorder.gradients_during(span)


def _cuts_within(spare: int, length: int, largest: int, state: int) -> list[int] | None:
    """Where to cut `length` saved bytes. None if that takes too many replays in `spare` bytes."""
    step = max(largest, spare // 64)
    if spare < step:
        return None
    # The plan counts the state that it starts from, which is stored already.
    steps, tree = max(1, math.ceil(length / step)), Tree(Capacity(spare + state, state, step))
    if tree.executions(steps, 0) > _MOST_REPLAYS * steps:
        return None
    return [step * cut for cut in tree.cuts(0, steps, 0)]


def _cheap_places(replay: "Replay", running_totals: Sequence[int], room: int) -> dict[int, int]:
    """For each of those totals after the first, a nearby operation with little in use."""
    places, costs, chosen = replay.running_totals(), replay.crossing_bytes(), {}
    for before, running_total in itertools.pairwise(running_totals):
        reach = min((running_total - before) // 2, 4 * room)
        first, last = (
            bisect.bisect(places, running_total + distance) for distance in (-reach, reach)
        )
        if candidates := range(max(1, first), last):
            index = min(candidates, key=lambda i: (costs[i], abs(places[i] - running_total)))
            if (room := room - costs[index]) >= 0:
                chosen[index] = costs[index]
    return chosen
