"""The backward pass: follows the schedule, replaying steps and backpropagating through them."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._restore.state import Snapshot
from .._schedules import Action, Advance, Free, Load, Progress, Record, Reverse, Store
from .._tensors import blank_like, nbytes
from .._torch.graph import Edge, edge_of, gradient_edge
from .._torch.hook_tables import watching_retain_grad
from .._tree import Nest, relocated
from .block import BlockCall
from .boundary.crossing import Crossing
from .boundary.hooks import Hook, HookMover, TakenHooks
from .boundary.leaves import RemadeLeaves
from .boundary.retained import RetainedInReplays
from .gradients import Cotangents, Sum, Wanted
from .guards import Guard
from .guards.in_place import updated_input
from .guards.lists import replay_guards
from .result import ForwardResult
from .scope import StepLog
from .segment import Recording, Segment, Steps, Window
from .targets import Targets

_LOOKAHEAD = 4  # This many actions are enough to see the load that follows a recording.

Roots = list[tuple[GradientEdge, Tensor]]  # Each edge comes with its cotangent.


class BackwardPass:
    """Computes the gradients of one loop's inputs, without a graph of its own. It is used once.

    The cotangents of the state move from the end of the loop to its start, one recording at a time.
    `hooks` are the caller's on the final state, by the index of the tensor. See `ResultHooks`.
    """

    def __init__(
        self,
        result: ForwardResult,
        cotangents: Cotangents,
        wanted: Wanted,
        hooks: Mapping[int, list[Hook]] = {},
    ) -> None:
        self._result, self._wanted = result, wanted
        self._state_grads, self._y_grads = cotangents
        self._places = result.outputs.places  # Those of the state that `_state_grads` belong to.
        self._x_grads: dict[int, Tensor] = {}
        self._targets = Targets(result, wanted.captured)
        tail, result.checkpoints.tail = result.checkpoints.tail, None
        self._retained = RetainedInReplays(result.retained)
        needs_replay = hooks or self._retained.is_needed
        self._tail = tail if tail and not needs_replay and self._targets.can_use(tail) else None
        captures, proxies = result.captures, self._targets.proxies
        self._remade = RemadeLeaves(captures.first_uses, captures.tensors, proxies)
        self._remade_sums = {edge: Sum() for edge in wanted.captured if captures.first_uses}
        # These tensors of the state have been updated since. Only their stored copies may be used.
        self._outdated = {
            key: tensor
            for edge, tensor in captures.updated(stored=True).items()
            for key in (edge, edge_of(proxies.get(id(tensor), tensor)))
        }
        self._state: Crossing | None = None
        self._position = 0
        self._segment: Segment | None = None
        self._first_proxies: list[tuple[Tensor, Tensor]] = []  # See `Originals.connect`.
        self._walks = result.walks(StepLog())
        self._exits: list[Edge] = []  # The edges that leave the steps recorded so far.
        self._hooks = HookMover(
            result.tail_hooks if self._tail else TakenHooks(dict(hooks), self._places)
        )
        verifier = result.value_verifier(has_tail=self._tail is not None)
        self._advance_guards = replay_guards()
        self._record_guards = replay_guards(
            [verifier, result.graph_verifier(self._targets.proxies)]
        )

    @property
    def tail(self) -> Recording | None:
        return self._tail

    def run(self) -> list[Tensor | None]:
        """Returns the gradients in the order of the node's inputs."""
        try:
            self._follow_schedule()
        finally:
            self._result.originals.containers.give_back()
        for guard in self._record_guards:
            guard.finish()
        totals = self._targets.totals()
        for edge, total in self._remade_sums.items():
            total.add(totals[edge])
            totals[edge] = total.result()
        return self._wanted.arrange(self._state_grads, self._x_grads, totals)

    def _follow_schedule(self) -> None:
        result, checkpoints = self._result, self._result.checkpoints
        recorded_from = self._tail.segment.start if self._tail else None
        progress = Progress(result.length, tuple(checkpoints), recorded_from)
        with result.loop.progress_bar("backward", result.length) as advance_bar:
            for action in self._prefetching(result.schedule.backward(progress)):
                match action:
                    case Load(position):
                        self._load(position)
                    case Store(position):
                        self._store(position)
                    case Free(position):
                        checkpoints.free(position)
                    case Advance(stop):
                        self._advance(stop)
                    case Record(stop):
                        self._record(stop)
                    case Reverse(start, stop):
                        self._reverse()
                        self._targets.unexpected.check_gone()
                        advance_bar(stop - start)
                        if not self._needs_steps_before(start):
                            break

    def start_from(self, initial: Nest) -> None:
        """In place of `run`, the steps are only to be run again, by `state_at`."""
        self._state = Crossing(initial)
        self._result.replay.state.load(Snapshot())

    def state_at(self, position: int) -> Nest:
        self._advance(position)
        assert self._state is not None
        return self._state.nest

    def backpropagate(
        self, segment: Segment, roots: Roots, targets: list[GradientEdge]
    ) -> Sequence[Tensor | None]:
        """Runs autograd on one recording. The profiler overrides this to time it."""
        return segment.reverse(roots, targets)

    def _needs_steps_before(self, step: int) -> bool:
        """False if no gradient reaches them, as when the loop detaches its state after a burn-in.

        A cotangent of zeros counts, since it makes a gradient zero and not None.
        """
        result = self._result
        # Surrogate losses are verified by their total over all the steps.
        if self._state_grads or step == 0 or (result.has_surrogate and result.guards.values):
            return True
        return any(result.outputs.ys[leaf] < step for leaf in self._y_grads)

    def _prefetching(self, actions: Iterator[Action]) -> Iterator[Action]:
        """Yields the actions, and starts to fetch a stored state shortly before it is loaded."""
        ahead = list(itertools.islice(actions, _LOOKAHEAD))
        while ahead:
            action = ahead.pop(0)
            ahead += itertools.islice(actions, 1)
            if isinstance(action, (Record, Reverse)):
                for later in ahead:
                    if isinstance(later, Load):
                        self._result.checkpoints.prefetch(later.position)
                        break
            yield action

    def _load(self, position: int) -> None:
        self._state = None  # Free the old working state before the new one is allocated.
        result, self._position = self._result, position
        copies, snapshot = result.checkpoints.load(position)
        # A snapshot rewinds the tensors that steps write to, which would then seem unchanged.
        result.replay.state.restore()
        self._state = result.originals.resume(copies, result.checkpoints.identities_at(position))
        result.replay.state.load(snapshot)

    def _store(self, position: int) -> None:
        assert self._state is not None
        result, identities = self._result, self._result.originals.note(self._state)
        result.checkpoints.store(position, self._state.nest, result.replay.state.save(), identities)

    def _advance(self, stop: int) -> None:
        assert self._state is not None
        block, guards = self._result.loop.block, self._advance_guards
        size, room = nbytes(self._state.nest.tensors), self._result.schedule.span
        has_kernels = bool(self._result.loop.settings.compile) and block.static
        with self._modes():
            while self._position < stop:
                segment = self._open(range(0), guards)
                end = min(stop, self._position + block.steps_per_call(self._position, size, room))
                self._report(segment, self._extend(segment, block.advance, end), guards)
                for guard in guards:
                    guard.exit(segment)
                self._state = segment.leave(segment.crossing_directly(has_kernels=has_kernels))
                del segment

    def _record(self, stop: int) -> None:
        block, guards = self._result.loop.block, self._record_guards
        if (segment := self._segment) is None:
            segment = self._segment = self._open(range(self._position, stop), guards)
            self._add_leaf_entries(segment)
            self._hooks.enter(segment)
        is_watched = self._retained.is_needed
        with (
            self._modes(),
            block.walked_by(segment.walker),
            watching_retain_grad(self._retained.note) if is_watched else contextlib.nullcontext(),
        ):
            steps = self._extend(segment, block.record, stop)
        graph = segment.new_graph(walk=False)
        self._exits += [*graph.state_exits, *graph.y_exits]
        self._remade.after_steps(graph.steps)
        self._report(segment, steps._replace(graph=graph), guards)
        self._hooks.after_steps(segment)
        self._hooks.note_ys(steps.ys, block.stacker.first_leaf(steps.start))

    def _add_leaf_entries(self, segment: Segment) -> None:
        """The gradient of a leaf that is no input of the node goes on to the earlier steps."""
        captured = self._result.inputs.captured
        with torch.enable_grad():
            if segment.start == 0:
                self._first_proxies = self._result.originals.connect(segment)
            for (index, tensor), edge in zip(segment.direct.items(), segment.direct_edges):
                if tensor.is_leaf and edge not in captured:
                    segment.entries[index] = gradient_edge(tensor)
        self._remade.enter(edge.node for edge in segment.entries.values())

    def _modes(self) -> contextlib.AbstractContextManager[Any]:
        proxies = self._targets.proxies | {id(t): proxy for t, proxy in self._first_proxies}
        return self._result.replay.modes(proxies, self._walks.log, self._walks.foreign)

    def _open(self, recorded: range, guards: list[Guard]) -> Segment:
        state, self._state = self._state, None
        assert state is not None
        with torch.enable_grad():
            segment = Segment(state, self._position, recorded, self._walks)
        for guard in guards:
            guard.enter(segment)
        return segment

    def _extend(self, segment: Segment, call: BlockCall, stop: int) -> Steps:
        start, self._position = self._position, stop
        xs = self._result.loop.x_windows(start, stop)
        first_leaf = self._result.loop.block.stacker.first_leaf(start)
        ys = segment.extend(functools.partial(self._result.replay.run, call), xs, stop, first_leaf)
        return Steps(start, self._walks.log.take(), ys)

    def _report(self, segment: Segment, steps: Steps, guards: list[Guard]) -> None:
        for guard in guards:
            guard.after_steps(segment, steps)

    def _seal(self) -> Recording:
        segment, self._segment = self._segment, None
        assert segment is not None
        # Hooks and lazy surrogate losses must draw from the caller's generators (invariant 4).
        self._result.replay.state.restore()
        for guard in self._record_guards:
            guard.exit(segment)
        self._hooks.put(segment)
        if segment.start > 0:
            self._retained.connect(segment)
        self._hooks.exit(segment)
        self._retained.connect(segment)
        with torch.enable_grad():
            recording = segment.seal(self._targets.proxies)
        self._result.originals.containers.give_back()
        return recording

    def _reverse(self) -> None:
        """Backpropagates through the recording, and adds what comes out to the gradients so far."""
        tail, self._tail = self._tail, None
        segment, _, _ = recording = tail or self._seal()
        roots = self._roots(recording)
        entries = {
            index: edge
            for index, edge in segment.entries.items()
            if segment.start > 0 or index in self._wanted.state
        }
        windows = [window for window in segment.x_windows if window.leaf in self._wanted.xs]
        if tail is None:
            own = {edge[:2] for edge in segment.entries.values()}
            exits, self._exits = [edge for edge in self._exits if edge not in own], []
            if not (segment.is_walked and self._targets.knows(exits)):
                # An unknown tensor matters only if a cotangent can reach it.
                exits = segment.walk([edge[:2] for edge, _ in roots])[1]
            for edge in self._outdated.keys() & exits:
                raise updated_input(self._outdated[edge])
            captured = self._targets.among(exits) + [
                (GradientEdge(*edge), self._remade_sums[original])
                for edge, original in self._remade.take()
                if original in self._remade_sums
            ]
            if self._retained.is_needed and self._wanted.is_full:
                # A tensor may retain its gradient on the way to a leaf that only its step knows.
                others = [edge for edge in dict.fromkeys(exits) if not self._targets.knows([edge])]
                captured += [(GradientEdge(*edge), Sum()) for edge in others]
        else:
            captured = self._targets.every()
        targets = [*entries.values(), *(w.edge for w in windows), *(t for t, _ in captured)]
        grads = iter(self.backpropagate(segment, roots, targets))
        self._state_grads = {i: grad for i, grad in zip(entries, grads) if grad is not None}
        self._places = segment.entry_structure.places()
        for window, grad in zip(windows, grads):
            if grad is not None:
                self._add_to_xs(window, grad)
        for (_, total), grad in zip(captured, grads):
            total.add(grad)

    def _roots(self, recording: Recording) -> Roots:
        axis = self._result.loop.block.stacker.axis
        grads = relocated(self._state_grads, self._places, recording.places)
        # Autograd calls the hooks of a lone root even if nothing under it is wanted.
        roots = [
            (edge, grads[index])
            for index, edge in recording.ends.items()
            if index in grads and edge[:2] not in self._targets.unwanted
        ]
        return roots + [
            (window.edge, axis.window(self._y_grads[window.leaf], window.start, window.stop))
            for window in recording.segment.y_windows
            if window.leaf in self._y_grads
        ]

    def _add_to_xs(self, window: Window, grad: Tensor) -> None:
        axis = self._result.loop.axis
        if window.leaf not in self._x_grads:
            # The total is made like `grad`, which may be batched, or sharded differently from `xs`.
            self._x_grads[window.leaf] = blank_like(grad, axis.dim, self._result.length).zero_()
        axis.window(self._x_grads[window.leaf], window.start, window.stop).add_(grad)
