"""Keeps a region within its memory, by dropping what is the cheapest to get back.

Saved tensors go first, the lowest cost for each byte first. That order does not depend on the
budget, so a larger one drops a part of what a smaller one drops. Stored states go last.
"""

import sys
from typing import TYPE_CHECKING

from .blocks import Blocks, Span
from .budget import Budget
from .offloading import Offloads
from .ordering import Ordering
from .usage import Usage
from .verification import Verifier

if TYPE_CHECKING:
    from .._native.extension import Recorder

NOTHING: Span = (0, -1)

_EXHAUSTED = sys.maxsize  # Nothing more can be dropped until this block ends.
_USABLE = 0.98  # The rest of a budget is for what no estimate has foreseen.
_SHARE_OF_STATES = 0.7  # The rest is for the blocks that backward replays first.


class Room:
    recorder: "Recorder"  # This is a weak proxy.

    def __init__(self, usage: Usage, budget: Budget, blocks: Blocks, ordering: Ordering) -> None:
        self._usage, self._counts, self._blocks = usage, usage.counts, blocks
        self.budget, self._ordering = budget, ordering
        self.verifier = Verifier(ordering, budget)
        self.offloads: Offloads | None = None
        self.sketches_with_tensors = usage.recorder != "native"  # It is also so on an accelerator.
        self._has_dropped_nothing = True
        self._floor = 0  # The region has needed this much, so holding less would gain nothing.
        self._reach = 0  # Gradients inside the region need what was saved this many operators ago.
        self._restored_from = sys.maxsize  # A backward inside the region has replayed from there.

    @property
    def is_strict(self) -> bool:
        """Whether operators may be replayed several times to save memory."""
        return self.budget.limit is not None

    def target(self) -> int:
        if (limit := self.budget.limit) is None:
            return self._floor if self._blocks.merges else 0
        return max(self._floor, int(min(_USABLE * limit, sys.maxsize)) - self._for_sketches())

    def budget_for(self, nbytes: int) -> int:
        """A budget whose target has room for that many bytes, beside masks and copies of inputs."""
        return int(1.04 * (nbytes + self._for_sketches()) / _USABLE)

    def spare(self) -> int:
        return self.target() - self._counts.in_memory

    def widen(self, nbytes: int) -> None:
        self._floor = self.target() + nbytes

    def accept_the_peak(self) -> None:
        """Unless a budget is being met, saved tensors may stay up to a peak that has been."""
        if not self.is_strict or self._usage.has_missed_the_budget:
            self._floor = max(self._floor, self._counts.peak)

    def after_cut(self) -> None:
        counts, usage = self._counts, self._usage
        if counts.due_bytes == _EXHAUSTED:
            self.accept_the_peak()
        self._restored_from = sys.maxsize
        if self.offloads is not None:
            self.offloads.forget_the_dead()
        if self.is_strict:
            # Backward's gradients and a replay's temporaries are each about the values in use.
            room = self.spare() + counts.resident + usage.states - 2 * self._blocks.finder.dearest
            room = max(room, self.target()) if self.budget.is_share else room
            while usage.states > _SHARE_OF_STATES * room and self._remove_a_cut(sys.maxsize, room):
                pass
        counts.due_bytes = self.target()

    def before_operator(self, incoming: int) -> None:
        counts, target, quantum = self._counts, self.target(), self._quantum()
        spared = min(self._blocks.cuts[-1].position - self._reach, self._restored_from), sys.maxsize
        if self.offloads is not None:
            self.offloads.finish()
        counts.sweep()
        if (excess := incoming - self.spare()) > 0:
            # More is dropped than need be, so that this is called only a few times a block. The
            # total is rounded, and not the amount, so that no larger budget ends up dropping more.
            gone = counts.saved - counts.resident + excess
            self.drop(target - incoming - -gone % quantum, spared)
        if incoming > self.spare() and not self.is_strict:
            counts.due_bytes = _EXHAUSTED
            return
        # A share is yet to grow, and a cut that is removed does not come back.
        if not self.fit(
            incoming, NOTHING, 0 if self.budget.is_share else sys.maxsize, slack=quantum
        ):
            self.widen(incoming - self.spare() + quantum)
        if self.offloads is not None and self.is_strict:
            self._ordering.take_back()
            self.offloads.send(self.recorder, self.spare() - incoming, quantum, spared)
            self.verifier.flush()
        counts.due_bytes = self.target()

    def fit(self, nbytes: int, spared: Span, position: int, *, slack: int = 0) -> bool:
        """Makes room for that many bytes at any price, except a cut in the block at `position`."""
        if nbytes > self.spare():
            self.drop(self.target() - nbytes - slack, spared)
        while nbytes > self.spare() and self._remove_a_cut(position, self._usage.states):
            self.drop(self.target() - nbytes, spared)  # A state may have been a saved tensor too.
        return nbytes <= self.spare()

    def before_backward(self, working: int) -> None:
        """The region has ended, and backward's gradients will take up to that many bytes."""
        if not self.is_strict:
            return
        # Where nothing is dropped, a stored state only adds to what the plain code holds.
        if self._has_dropped_nothing and working <= self.spare() + self._usage.states:
            for cut in self._blocks.cuts:
                cut.drop()
        self._floor = max(self._floor, working)

    def drop(self, allowance: int, spared: Span) -> None:
        self._ordering.take_back()
        self._has_dropped_nothing &= self._counts.in_memory <= allowance
        self.recorder.drop(allowance, spared)
        if self.verifier.flush():
            self._counts.sweep()

    def note_restored_inside(self, span: Span, *, is_early_use: bool) -> None:
        """A backward inside the region has had to replay that span."""
        self._restored_from = min(self._restored_from, span[0])
        if is_early_use:
            distance = self._counts.operators - span[1]
            self._reach = max(self._reach, min(2 * self._reach + 16, 2 * distance))

    def keeps_mask(self, nbytes: int) -> bool:
        """Whether to hold the bits of a random mask. All of them take about as much as a block."""
        most = self.budget.allowance(self._blocks.due_bytes)
        return self._blocks.merges and self._usage.masks + nbytes <= most

    def _for_sketches(self) -> int:
        return self.sketches_with_tensors and self.verifier.temporaries(self._counts.largest)

    def _remove_a_cut(self, position: int, room: int) -> bool:
        blocks = self._blocks
        has_removed = self.is_strict and blocks.remove_one_before(blocks.index_at(position), room)
        self._counts.sweep()
        return has_removed

    def _quantum(self) -> int:
        counts = self._counts
        nbytes = min(self._blocks.due_bytes // 2, self.target() // 12)
        return 1 << max(1, nbytes, (counts.in_memory - counts.resident) // 32).bit_length() - 1
