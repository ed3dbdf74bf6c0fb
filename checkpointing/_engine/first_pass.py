"""The first pass: runs every step once, stores what the schedule asks for, and finds captures."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch

from .._errors import CheckpointError
from .._internals.interception import watching_gradients
from .._replay import scope
from .._replay.evidence import Tally
from .._replay.fingerprint import Fingerprint, fingerprint, sketch_steps
from .._schedules import Advance, Free, Progress, Record, Schedule, Store
from .._state import Nest, flatten, is_stateful
from .._tensors import nbytes
from .budget import Budget
from .captures import refuse_reentrant
from .cut import Past, edge_of
from .given import Given, GivenContainers, handle
from .lineage import lineage_of
from .loop import Loop
from .outputs import Outputs
from .segment import WRITTEN_ALIAS, Run, Segment
from .tape import Recording, Tape, stepping
from .twins import Twins


class FirstPass:
    def __init__(self, loop: Loop, init: Any, plan: Schedule | Budget) -> None:
        swaps = scope.current().stand_ins
        # In an enclosing loop's replay, a captured tensor may be given as state or as `xs`.
        self._loop = loop = dataclasses.replace(loop, xs=[swaps.get(id(x), x) for x in loop.xs])
        self._budget = plan if isinstance(plan, Budget) else None
        self.tape = tape = Tape(loop, plan.schedule if isinstance(plan, Budget) else plan)
        state = flatten(init)
        swapped = [swaps.get(id(tensor), tensor) for tensor in state.tensors]
        self._state: Nest | None = state._replace(tensors=swapped)
        self._lineage = lineage_of(swapped)
        self.given = Given(swapped)
        # Stand-ins must not end up in a container that outlives the replay.
        has_stand_ins = any(id(tensor) in swaps for tensor in state.tensors)
        self.containers = GivenContainers(None if has_stand_ins else init)
        self.outputs = Outputs(loop.axis)
        self._past = Past(*([t for t in part if t.requires_grad] for part in (swapped, loop.xs)))
        self._twins = Twins(swapped, tape.captures, tape.ambient.tensors, self._past)
        self._witness = scope.Witness()
        self._segment: Segment | None = None
        self._skimming = False  # whether that segment has static steps only, and so no graph
        self._before: Fingerprint | None = None
        self._ended = False
        for index, tensor in enumerate(swapped):
            if tensor.requires_grad:
                tape.handles[index] = handle(tensor)
                tape.note_given(tensor, edge_of(tensor)[0])

    def run(self) -> Nest:
        """Returns the final state. A failure leaves nothing changed and nothing stored."""
        tape, total = self.tape, None if self._loop.condition else self._loop.axis.length
        try:
            with (
                stepping(dataclasses.replace(tape.scope, witness=self._witness)),
                tape.ambient.watching_modules(),
                watching_gradients(self._twins.check),
                self._loop.progress("forward", total) as advance_bar,
            ):
                self._store()
                while self._sweep(advance_bar):
                    pass
                return self._finish()
        except BaseException:
            self._segment = tape.tail = None
            tape.checkpoints.close(keep_start=False)
            tape.ambient.roll_back()
            raise

    def _sweep(self, advance_bar: Callable[[int], object]) -> bool:
        """Follows the schedule to the loop's end. True if it was replaced on the way."""
        tape = self.tape
        recorded_from = self._segment.start if self._segment and not self._skimming else None
        for action in tape.schedule.sweep(
            Progress(tape.length, tuple(tape.checkpoints), recorded_from)
        ):
            if isinstance(action, Free):
                tape.checkpoints.free(action.position)
            elif self._ended or tape.length == self._loop.axis.length:
                break
            elif isinstance(action, Store):
                self._store()
            else:
                assert isinstance(action, (Advance, Record))
                while tape.length < action.stop and not self._ended:
                    start = tape.length
                    self._piece(action.stop, keep=isinstance(action, Record))
                    advance_bar(tape.length - start)
                    if self._budget and self._budget.schedule is not tape.schedule:
                        tape.schedule = self._budget.schedule
                        return True
        return False

    def _store(self) -> None:
        tape = self.tape
        state = self._segment.state if self._segment and self._skimming else self._cut()
        for _, leaf in state.structure.leaves(""):
            if is_stateful(leaf.detail):
                tape.ambient.adopt(leaf.detail)
        tape.checkpoints.store(tape.length, state, tape.ambient.save() if tape.length else {})

    def _piece(self, stop: int, *, keep: bool) -> None:
        """Runs a few steps towards `stop`."""
        tape, budget = self.tape, self._budget
        foreseen = self._loop.steps.static and not keep
        goes_on = foreseen if self._skimming else keep
        segment = self._segment if goes_on and self._segment else self._open(keep)
        start, self._skimming = tape.length, foreseen
        stop = min(stop, start + self._reach(segment, keep), self._loop.axis.length or stop)
        with budget.metering(start) if budget else contextlib.nullcontext():
            self._run(segment, stop, self._loop.steps.run if keep else self._loop.steps.skim)
        tape.length = segment.stop
        if tape.evidence is None:
            self._witness.losses.clear()
        tape.tail_surrogates.add(self._witness)
        if tape.length > start and not foreseen:
            self._inspect(segment, start)
        del segment
        if not (keep or foreseen):
            self._cut()

    def _inspect(self, segment: Segment, start: int) -> None:
        """Learns what the steps from `start` on have captured and changed, and what they cost."""
        tape = self.tape
        nodes, under_state, others = segment.survey(tape.captures.foreign)
        tape.captures.note(under_state, others, self._past, start)
        # Later, autograd refuses one itself, unless it skips it for hanging from a step's own leaf.
        if start == 0 or tape.captures.has_candidates:
            refuse_reentrant(nodes)
        tape.ambient.settle()
        if written := segment.written_aliases():
            if any(tensor.requires_grad for tensor in written):  # as their twins would by now
                raise CheckpointError(WRITTEN_ALIAS)
            tape.captures.refusal = WRITTEN_ALIAS
        if self._budget is not None:
            self._budget.measure(tape, self.given.tensors, segment, nodes, start)

    def _reach(self, segment: Segment, keep: bool) -> int:
        steps = self._loop.steps
        if self.tape.length == 0 or (self._budget and not steps.static):
            return 1
        room = sys.maxsize if keep else self.tape.schedule.span
        return steps.stride(self.tape.length, nbytes(segment.state.tensors), room)

    def _run(self, segment: Segment, stop: int, run: Run) -> None:
        loop, jumps = self._loop, self.tape.jumps
        if (condition := loop.condition) is None:
            start = segment.stop
            ys = segment.run(run, loop.windows(loop.xs, start, stop), stop)
            self.outputs.write(ys, start, stop)
            return
        for step in range(segment.stop, stop):
            if not jumps.ask(lambda: condition(segment.carry)):
                self._ended = True
                return
            segment.run(run, [], step + 1)
            jumps.stepped(step)
        self._ended = stop == loop.axis.length

    def _open(self, keep: bool) -> Segment:
        state = self._cut()
        self._before = fingerprint(state) if keep and self.tape.evidence else None
        self._segment = Segment(state, self.tape.length, self._past, self._lineage)
        self._state = None
        self.given.entered(self._segment.state.tensors)
        self._twins.entered(self._segment)
        self.containers.entered(self._segment.carry, static=self._loop.steps.static)
        return self._segment

    def _cut(self) -> Nest:
        """Drops the open segment, if any, and returns the working state."""
        if self._segment is not None:
            # Static steps take no gradient that the first ones did not take.
            last = self._ended or self.tape.length == self._loop.axis.length
            self._lineage = None if last or self._loop.steps.static else self._segment.lineage()
            self._state = self._leave(self._segment)
            self._segment = None
            torch.clear_autocast_cache()
            self.tape.captures.confirm(self._past)
            if self.tape.evidence:
                self.tape.evidence.surrogates.merge(self.tape.tail_surrogates)
            self.tape.tail_surrogates = Tally()
        assert self._state is not None
        return self._state

    def _leave(self, segment: Segment) -> Nest:
        state = segment.state
        self.containers.left(segment.carry)
        self._twins.left(segment)
        if (leaf := self.given.left(state.tensors)) is not None:
            with torch.no_grad():
                self.given.tensors[leaf].copy_(self.tape.checkpoints.load(0)[0].tensors[leaf])
            raise RuntimeError(
                "a leaf Variable that requires grad is being used in an in-place operation: the "
                "body updates the state that the loop was given. Give it a clone."
            )
        return segment.leave()

    def _finish(self) -> Nest:
        tape, segment = self.tape, self._segment
        if segment is not None and segment.stop > segment.start and not self._skimming:
            self._state = self._leave(segment)
            tape.tail = Recording.seal(segment, tape.scope.stand_ins, self._before)
            self._segment = None
            tape.captures.confirm(self._past)
        del segment
        state = self._cut()
        if self._budget is not None:
            self._budget.finish()
        self._loop.steps.finish()
        tape.ambient.finish(tape.captures.tensors.values())
        tape.checkpoints.tier.flush()
        tape.has_surrogate = self._witness.used
        tape.final_places = state.structure.places()
        if tape.evidence is not None:
            tape.evidence.final = fingerprint(state)
            tape.evidence.ys = [sketch_steps(y, self._loop.axis.dim) for y in self.outputs.ys]
            tape.evidence.surrogates.merge(tape.tail_surrogates)
        if (outer := tape.scope.witness) is not None:
            outer.used |= self._witness.used
            if tape.evidence is not None:
                outer.losses += tape.evidence.surrogates.totals()
        return state
