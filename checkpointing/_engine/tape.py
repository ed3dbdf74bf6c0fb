"""What the first pass leaves for backward."""

import bisect
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._errors import CheckpointError
from .._internals.graph import Node
from .._internals.objects import version
from .._replay import scope
from .._replay.ambient import Ambient
from .._replay.evidence import Evidence, Tally
from .._replay.fingerprint import Fingerprint
from .._replay.stand_ins import StandIns
from .._replay.streams import Jumps
from .._schedules import Schedule
from .._storage import open_tier
from .captures import REBOUND, Captures
from .checkpoints import Checkpoints
from .loop import Loop
from .segment import Run, Segment


class Recording(NamedTuple):
    """A sealed segment that waits for its backward."""

    segment: Segment
    ends: dict[int, GradientEdge]  # by the index of the state tensor
    places: list[int]  # of those tensors
    before: Fingerprint | None  # of the state that it started from

    @classmethod
    def seal(
        cls, segment: Segment, stand_ins: Mapping[int, Tensor], before: Fingerprint | None
    ) -> "Recording":
        places = segment.state.structure.places()
        return cls(segment, segment.seal(stand_ins), places, before)


class Tape:
    """The node's inputs are `handles`, the `xs` that require grad, then `captures` (invariant 2).

    Its outputs are the state tensors at `state_outputs`, then the `ys` at `y_outputs`.
    """

    def __init__(self, loop: Loop, schedule: Schedule) -> None:
        self.loop, self.schedule = loop, schedule
        self.length = 0
        self.scope = scope.current()
        self.ambient = Ambient(loop.body, loop.settings.preserve)
        self.captures = Captures(loop.body, self.ambient.tensors)
        self.checkpoints = Checkpoints(open_tier(loop.settings.offload))
        self.jumps = Jumps(self.ambient.streams)
        self.evidence = Evidence() if loop.settings.verify else None
        self.tail: Recording | None = None
        self.tail_surrogates = Tally()
        self.has_surrogate = False
        self.handles: dict[int, Tensor] = {}  # by the index of the initial state tensor
        self.given: list[tuple[weakref.ref[Tensor], Node]] = []  # the tensors behind `handles`
        self.final_places: list[int] = []
        self.state_outputs: list[int] = []
        self.y_outputs: list[int] = []
        self._x_versions = [version(x) for x in loop.xs]
        self._jump_steps: list[int] | None = None

    @property
    def x_inputs(self) -> list[int]:
        return [index for index, x in enumerate(self.loop.xs) if x.requires_grad]

    def note_given(self, tensor: Tensor, node: Node) -> None:
        self.given.append((weakref.ref(tensor), node))

    def check_replayable(self) -> None:
        self.captures.check_unchanged()
        if [version(x) for x in self.loop.xs] != self._x_versions:
            raise CheckpointError(
                "xs was updated in place, by the body or after the loop, so its steps cannot be "
                "replayed. Update a clone of it, or call backward first."
            )
        if not len(self.checkpoints):
            raise CheckpointError(
                "an earlier backward lost this loop's first stored state. Run the loop again."
            )

    def check_unused(self, captured: Sequence[Tensor]) -> None:
        """For those that got no gradient: a detached twin in their place passes verification."""
        for tensor in self.ambient.out_of_reach(self.loop.body, captured):
            raise CheckpointError(REBOUND.format(shape=tuple(tensor.shape)))

    @contextlib.contextmanager
    def replaying(
        self,
        stand_ins: Mapping[int, Tensor],
        witness: scope.Witness,
        gates: tuple[scope.Gate, ...] = (),
    ) -> Iterator[StandIns]:
        """The modes of the first pass, which those of an enclosing loop's replay were among."""
        table = stand_ins
        if outer := self.scope.stand_ins:
            table = {**{key: stand_ins.get(id(t), t) for key, t in outer.items()}, **stand_ins}
        inner = dataclasses.replace(
            self.scope,
            recomputing=True,
            witness=witness,
            gates=self.scope.gates + gates,
            stand_ins=table,
        )
        mode = StandIns(table)
        with (
            stepping(inner),
            self.ambient.autocast(),
            self.ambient.defaults(),
            mode.active() if table or gates else contextlib.nullcontext(),
        ):
            yield mode

    def replay(
        self, run: Run, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        """`run`, with the draws that the condition made between the steps."""
        if self._jump_steps is None:
            self._jump_steps = list(self.jumps.before)
        first, last = (bisect.bisect_left(self._jump_steps, at) for at in (start, stop))
        for step in self._jump_steps[first:last]:  # a loop with a condition has no xs or ys
            if step > start:
                carry, _ = run(carry, xs, start, step)
                start = step
            for stream, saved in self.jumps.before[step]:
                stream.load(saved)
        return run(carry, xs, start, stop)


@contextlib.contextmanager
def stepping(inner: scope.Scope) -> Iterator[None]:
    # On an accelerator, a gradient taken in the body would build its nodes on another thread,
    # where they are numbered apart and would look captured.
    with (
        scope.entered(inner),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            yield
        finally:
            torch.clear_autocast_cache()
