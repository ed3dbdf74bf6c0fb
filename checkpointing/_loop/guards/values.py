"""Verification: takes reference values in the forward pass, and compares the replays with them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tree import Nest
from ..._verify.compare import Comparison, mismatch
from ..._verify.fingerprint import Fingerprint, fingerprint, sketch_steps, view_of
from ..._verify.reference import Reference, SurrogateTotals
from ..._verify.sketch import derived, read_back
from ..axis import Axis
from ..loop import Loop
from ..segment import Segment
from . import Guard, Steps

# Beside the activations of this many steps, two more copies of the state hardly count.
_STEPS_THAT_DWARF_A_STATE = 16


class ReferenceTaker(Guard):
    """Gathers the `Reference` during the forward pass."""

    def __init__(self) -> None:
        self._surrogates = SurrogateTotals()
        # Any recorded segment may turn out to be the tail, so these two describe the latest one.
        self._latest_start: Fingerprint | None = None
        self._latest_surrogates = SurrogateTotals()

    def enter(self, segment: Segment) -> None:
        self._latest_start = fingerprint(segment.state) if segment.recorded else None
        self._latest_surrogates = SurrogateTotals()

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self._latest_surrogates.add(steps.surrogate_losses)

    def exit(self, segment: Segment) -> None:
        self._surrogates.merge(self._latest_surrogates)

    def reference(self, final: Nest, ys: Sequence[Tensor], axis: Axis, span: int) -> Reference:
        """There is room for the activations of `span` steps, and so for a copy of their `ys`."""
        sketches = [sketch_steps(axis.with_steps(y), axis.dim, span) for y in ys]
        tail = self._latest_start, self._latest_surrogates
        return Reference(fingerprint(final), sketches, self._surrogates, *tail)


class Verifier(Guard):
    """Compares the recordings of one backward pass with the reference.

    Recordings are made from the last to the first. The last must end where the forward pass ended,
    and each other one where its successor began. That covers every step, whatever the schedule,
    while only one fingerprint is kept.
    """

    def __init__(
        self,
        loop: Loop,
        length: int,
        reference: Reference,
        rounding: torch.dtype | None,
        *,
        has_tail: bool = False,
    ) -> None:
        self._loop, self._length, self._reference = loop, length, reference
        self._comparison = Comparison(rounding)
        self._expected_end = reference.tail_start if has_tail else reference.final
        self._start: Fingerprint | None = None
        self._surrogates = SurrogateTotals()
        if has_tail:
            self._surrogates.merge(reference.tail_surrogates)

    def enter(self, segment: Segment) -> None:
        if segment.start == 0:  # No recording ends there.
            return
        settings = self._loop.settings
        has_room = settings.memory_budget is None and settings.offload in ("cpu", None)
        whole = has_room and len(segment.recorded) >= _STEPS_THAT_DWARF_A_STATE
        self._start = fingerprint(segment.state, whole=whole)

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self.check_outputs(steps, segment.stop)

    def exit(self, segment: Segment) -> None:
        self.check_end(view_of(segment.state), segment.start, segment.stop)
        self._expected_end, self._start = self._start, None

    def check_end(self, actual: Fingerprint, start: int, stop: int) -> None:
        assert self._expected_end is not None
        self._comparison.states(self._expected_end, actual, start, stop)

    def check_outputs(self, steps: Steps, stop: int) -> None:
        self._surrogates.add(steps.surrogate_losses)
        stacker = self._loop.block.stacker
        axis = stacker.axis
        for index, y in enumerate(steps.ys, stacker.first_leaf(steps.start)):
            window = functools.partial(axis.window, start=steps.start, stop=stop, dim=0)
            expected = derived(window, self._reference.ys[index])
            actual = sketch_steps(axis.with_steps(y), axis.dim)
            name = functools.partial(stacker.path, index)
            self._comparison.sketches(expected, actual, y.dtype, steps.start, stop, name)

    def finish(self, *, surrogates: bool = True) -> None:
        then, now = self._reference.surrogates, self._surrogates
        if surrogates:
            if then.count != now.count or then.sums.keys() != now.sums.keys():
                raise mismatch(0, self._length, "number of surrogate losses")
            for key, sums in then.sums.items():
                self._comparison.sketches(
                    read_back(sums),
                    read_back(now.sums[key]),
                    key[1],
                    0,
                    self._length,
                    lambda: "surrogate loss",
                )
        if self._length == 1:  # A model may have hundreds of regions, and each wait stalls it.
            self._comparison.finish_with_backward()
        else:
            self._comparison.finish()
