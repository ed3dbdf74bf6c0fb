"""Verification: takes reference values in the forward pass, and compares the replays with them."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tensors import dense_part, finite
from ..._tree import Nest
from ..._verify.compare import Comparison, Fingerprint, mismatch
from ..._verify.readback import Sketch, derived, read_back
from ..._verify.sketch import sketch_dtype, sketch_steps
from ..axis import Axis
from ..loop import Loop
from ..segment import Segment, Steps
from . import Guard


class SurrogateTotals:
    """The surrogate losses of a pass, summed so that the order of the steps does not matter."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def add(self, losses: list[Tensor]) -> None:
        self.count += len(losses)
        for device, dtype in dict.fromkeys((loss.device, loss.dtype) for loss in losses):
            alike = [
                dense_part(loss) for loss in losses if (loss.device, loss.dtype) == (device, dtype)
            ]
            wide = torch.float64 if device.type == "cpu" else sketch_dtype(alike)
            values = finite(torch.stack(alike).to(wide))
            self._add((device, dtype), torch.stack([values, values.abs()]).sum(1))

    def merge(self, other: "SurrogateTotals") -> None:
        self.count += other.count
        for key, pair in other.sums.items():
            self._add(key, pair)

    def totals(self) -> list[Tensor]:
        """The losses as an enclosing loop sees them: one of each device and type."""
        return [pair[0].to(dtype) for (_, dtype), pair in self.sums.items()]

    def _add(self, key: tuple[torch.device, torch.dtype], pair: Tensor) -> None:
        self.sums[key] = self.sums[key] + pair if key in self.sums else pair


class ValueReference(Guard):
    """Gathers what the replays of a loop must reproduce.

    The tail is the last recording of the forward pass. Backward may reverse it without a replay,
    and the replays must then end at `tail_start` and leave out `tail_surrogates`.
    """

    def __init__(self) -> None:
        self.final: Fingerprint | None = None
        self.ys: list[Sketch] = []  # For each leaf of `y`, a sketch of every step.
        self.surrogates = SurrogateTotals()
        # Any recorded segment may turn out to be the tail, so these two describe the latest one.
        self.tail_start: Fingerprint | None = None
        self.tail_surrogates = SurrogateTotals()

    def enter(self, segment: Segment) -> None:
        self.tail_start = Fingerprint.of(segment.state) if segment.recorded else None
        self.tail_surrogates = SurrogateTotals()

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self.tail_surrogates.add(steps.surrogate_losses)

    def exit(self, segment: Segment) -> None:
        self.surrogates.merge(self.tail_surrogates)

    def take_results(self, final: Nest, ys: Sequence[Tensor], axis: Axis, span: int) -> None:
        """There is room for the activations of `span` steps, and so for a copy of their `ys`."""
        self.ys = [sketch_steps(axis.with_steps(y), axis.dim, span) for y in ys]
        self.final = Fingerprint.of(final)


class ValueVerifier(Guard):
    """Compares the recordings of one backward pass with the reference.

    Recordings are made from the last to the first. The last must end where the forward pass ended,
    and each other one where its successor began. That covers every step, whatever the schedule,
    while only one fingerprint is kept.
    """

    def __init__(
        self,
        loop: Loop,
        length: int,
        reference: ValueReference,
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
        if segment.start > 0:  # No recording ends at the start of the loop.
            self._start = Fingerprint.of(segment.state)

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self.check_outputs(steps, segment.stop)

    def exit(self, segment: Segment) -> None:
        self.check_end(Fingerprint.of(segment.state), segment.start, segment.stop)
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
