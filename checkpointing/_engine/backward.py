"""The backward pass: follows the schedule, replaying steps and reversing them."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._errors import CheckpointError
from .._internals.graph import AccumulateGrad, Edge
from .._replay.ambient import Snapshot
from .._replay.fingerprint import Fingerprint, glance
from .._replay.scope import Witness
from .._replay.stand_ins import stand_in
from .._schedules import Action, Advance, Free, Load, Progress, Record, Reverse, Store
from .._state import Nest
from .._tensors import blank_like, nbytes
from .captures import Strangers, descends, has_side_effects
from .cut import gradient_edge
from .gradients import Cotangents, Wanted, relocated
from .hooks import Hook
from .segment import WRITTEN_ALIAS, Run, Segment, Window
from .sums import Sum
from .tape import Recording, Tape
from .verifier import Verifier

_LOOKAHEAD = 4  # actions, which is enough to see the load that follows a recording

_Target = tuple[GradientEdge, Sum]


class BackwardPass:
    def __init__(self, tape: Tape, cotangents: Cotangents, wanted: Wanted) -> None:
        self._tape, self._wanted = tape, wanted
        self._state_grads, self._y_grads = cotangents
        self._hooks: dict[int, list[Hook]] = {}  # that later steps have put on the state
        self._places = tape.final_places  # of the state that both of those belong to
        self._x_grads: dict[int, Tensor] = {}
        self._sums = {edge: Sum() for edge in wanted.captured}
        self._verifier = Verifier(tape, tape.evidence) if tape.evidence else None
        self._strangers = Strangers(tape.captures)
        self._stand_ins: dict[int, Tensor] = {}
        self._targets: dict[Edge, _Target] = {}  # by the edge that a replay has to it
        self._unwanted: set[Edge] = set()
        self._state: Nest | None = None
        self._position = 0
        self._segment: Segment | None = None
        self._before: Fingerprint | None = None
        self._live: Snapshot | None = None  # the caller's, while a replay has its own in place
        self._explored = False
        self._tail, tape.tail = tape.tail, None
        self._choose_targets()

    def _choose_targets(self) -> None:
        """Differentiates by a captured tensor itself where that is safe, else by a stand-in.

        Autograd would fire its hooks, or a sibling's, for every block. And it would go on from a
        non-leaf to a captured ancestor, which the outer graph does as well.
        """
        tape, wanted = self._tape, set(self._wanted.captured)
        nodes = {node for node, _ in wanted}
        tangled = descends([node for node in nodes if type(node) is not AccumulateGrad], nodes)
        for edge, tensor in tape.captures.tensors.items():
            if edge in wanted and (
                has_side_effects(edge, tensor) or (tangled and not tensor.is_leaf)
            ):
                self._stand_ins[id(tensor)] = stand_in(tensor)
            with torch.enable_grad():
                target = gradient_edge(self._stand_ins.get(id(tensor), tensor))
            if edge in wanted:
                self._targets[target[:2]] = (target, self._sums[edge])
            else:
                self._unwanted.add(target[:2])
        if self._tail is not None:
            # The first pass's graph knows no stand-ins, and its cuts lead to the given tensors.
            given = [node for _, node in tape.given]
            given += [x.grad_fn for x in tape.loop.xs if x.grad_fn is not None]
            if self._stand_ins or descends(given, nodes) or self._tail.segment.is_reached():
                self._tail = None

    def run(self) -> list[Tensor | None]:
        tape = self._tape
        recorded_from = self._tail.segment.start if self._tail else None
        at = Progress(tape.length, tuple(tape.checkpoints), recorded_from)
        with tape.loop.progress("backward", tape.length) as advance_bar:
            for action in self._prefetching(tape.schedule.unwind(at)):
                self._perform(action, advance_bar)
        if self._verifier is not None:
            self._verifier.finish()
        captured = {edge: total.result() for edge, total in self._sums.items()}
        return self._wanted.arrange(self._state_grads, self._x_grads, captured)

    def _prefetching(self, actions: Iterator[Action]) -> Iterator[Action]:
        ahead = list(itertools.islice(actions, _LOOKAHEAD))
        while ahead:
            action = ahead.pop(0)
            ahead += itertools.islice(actions, 1)
            if isinstance(action, (Record, Reverse)):
                for later in ahead:
                    if isinstance(later, Load):
                        self._tape.checkpoints.prefetch(later.position)
                        break
            yield action

    def _perform(self, action: Action, advance_bar: Callable[[int], object]) -> None:
        checkpoints, ambient = self._tape.checkpoints, self._tape.ambient
        match action:
            case Load(position):
                self._state = None
                self._state, snapshot = checkpoints.load(position)
                self._position = position
                self._live = self._live or ambient.save(live=True)
                ambient.load(snapshot)
            case Store(position):
                assert self._state is not None
                checkpoints.store(position, self._state, ambient.save())
            case Free(position):
                checkpoints.free(position)
            case Advance(stop):
                self._advance(stop)
            case Record(stop):
                self._record(stop)
            case Reverse(start, stop):
                self._reverse()
                self._strangers.check_gone()
                advance_bar(stop - start)

    def _open(self) -> Segment:
        state, self._state = self._state, None
        assert state is not None
        with torch.enable_grad():
            return Segment(state, self._position)

    def _run(self, segment: Segment, stop: int, run: Run) -> list[Tensor]:
        tape, loop = self._tape, self._tape.loop
        xs = loop.windows(loop.xs, segment.stop, stop)
        ys = segment.run(functools.partial(tape.replay, run), xs, stop)
        if segment.written_aliases():
            raise CheckpointError(WRITTEN_ALIAS)
        self._position = stop
        return ys

    def _advance(self, stop: int) -> None:
        tape = self._tape
        assert self._state is not None
        size, room = nbytes(self._state.tensors), tape.schedule.span
        witness = Witness()
        with tape.replaying(self._stand_ins, witness):
            while self._position < stop:
                segment = self._open()
                stride = tape.loop.steps.stride(self._position, size, room)
                self._run(segment, min(stop, self._position + stride), tape.loop.steps.skim)
                self._state = segment.leave()
                witness.losses.clear()
                del segment

    def _record(self, stop: int) -> None:
        if self._segment is None:
            assert self._state is not None
            if self._verifier is not None:
                self._before = self._verifier.beginning(self._state, stop - self._position)
            self._segment = self._open()
        start, witness = self._position, Witness()
        with self._tape.replaying(self._stand_ins, witness):
            ys = self._run(self._segment, stop, self._tape.loop.steps.run)
        if self._verifier is not None:
            self._verifier.outputs(ys, witness, start, stop)

    def _seal(self) -> Recording:
        if self._tail is not None:
            tail, self._tail = self._tail, None
            if self._verifier is not None:
                self._verifier.skip(self._tape.tail_surrogates)
            return tail
        segment, self._segment = self._segment, None
        assert segment is not None and self._live is not None
        # Hooks and lazy surrogate losses draw from the caller's streams (invariant 4).
        self._tape.ambient.load(self._live)
        self._live = None
        if self._verifier is not None:
            self._verifier.state(glance(segment.state), segment.start, segment.stop)
        if self._hooks:
            segment.give_hooks(
                relocated(self._hooks, self._places, segment.state.structure.places())
            )
        with torch.enable_grad():
            return Recording.seal(segment, self._stand_ins, self._before)

    def _reverse(self) -> None:
        replayed = self._tail is None
        segment, ends, places, before = self._seal()
        if self._verifier is not None:
            self._verifier.expected = before
        roots = self._roots(segment, ends, places)
        self._places = segment.given.places()
        self._hooks = segment.take_hooks() if segment.start > 0 else {}
        entries = {
            index: edge
            for index, edge in segment.entries.items()
            if segment.start > 0 or index in self._wanted.state
        }
        windows = [window for window in segment.x_windows if window.index in self._wanted.xs]
        captured = self._captured(segment, roots) if replayed else list(self._targets.values())
        targets = [*entries.values(), *(w.edge for w in windows), *(t for t, _ in captured)]
        grads = iter(segment.reverse(roots, targets))
        self._state_grads = {i: grad for i, grad in zip(entries, grads) if grad is not None}
        for window, grad in zip(windows, grads):
            if grad is not None:
                self._add_to_xs(window, grad)
        for (_, total), grad in zip(captured, grads):
            total.add(grad)

    def _roots(
        self, segment: Segment, ends: dict[int, GradientEdge], places: list[int]
    ) -> list[tuple[GradientEdge, Tensor]]:
        axis, grads = self._tape.loop.axis, relocated(self._state_grads, self._places, places)
        # Autograd calls the hooks of a lone root even where nothing under it is wanted.
        roots = [
            (edge, grads[index])
            for index, edge in ends.items()
            if index in grads and edge[:2] not in self._unwanted
        ]
        return roots + [
            (window.edge, axis.window(self._y_grads[window.index], window.start, window.stop))
            for window in segment.y_windows
            if window.index in self._y_grads
        ]

    def _add_to_xs(self, window: Window, grad: Tensor) -> None:
        loop = self._tape.loop
        if window.index not in self._x_grads:
            # Like `grad`, which may be batched, or sharded otherwise than `xs`.
            self._x_grads[window.index] = blank_like(grad, loop.axis.dim, self._tape.length).zero_()
        loop.axis.window(self._x_grads[window.index], window.start, window.stop).add_(grad)

    def _captured(
        self, segment: Segment, roots: Sequence[tuple[GradientEdge, Tensor]]
    ) -> list[_Target]:
        """The captured tensors that a replay may have used, having checked that it used no others.

        Where every step uses them all, one look at the graph vouches for the whole loop.
        """
        captures = self._tape.captures
        if self._explored and captures.regular and not self._stand_ins:
            return list(self._targets.values())
        _, exits = segment.explore([edge[:2] for edge, _ in roots], captures.foreign)
        used = dict.fromkeys(exits)
        self._explored = bool(used)
        self._strangers.note(e for e in used if e not in self._targets and e not in self._unwanted)
        return [self._targets[edge] for edge in used if edge in self._targets]
