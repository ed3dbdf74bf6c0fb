"""The forward pass: runs every step once, and keeps what the schedule asks for."""

import contextlib
import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._restore.state import Snapshot
from .._schedules import Advance, Free, Progress, Record, Schedule, Store
from .._storage import open_tier
from .._tensors import nbytes
from .._torch.patches import watching_gradients
from .._tree import Nest, flatten, keep_whole
from .._verify.reference import Reference
from . import scope
from .block import BlockCall
from .boundary.captures import Captures
from .boundary.entry import History
from .boundary.hooks import HookCollector
from .boundary.initial import InitialCarry, InitialContainers
from .boundary.lineage import LineageTracker
from .boundary.reach import InitialReach
from .checkpoints import Checkpoints
from .graph_walk import Graph, Survey
from .guards import Guard, Steps
from .guards.graphs import GraphTaker
from .guards.in_place import SharedMemory, UnchangedXs
from .guards.inner_gradients import AliasedGradients
from .guards.savings import LiveGraphs, StateWeight
from .guards.values import ReferenceTaker
from .loop import Loop
from .outputs.buffers import Outputs
from .replay import Replay, running_steps
from .result import ForwardResult, NodeInputs, NodeOutputs
from .segment import Segment

_CACHED_STATES = 2


class Planner:
    """Gives the forward pass its schedule. This one keeps the schedule that it was made with.

    A planner that `measures` is shown each step, and may replace `schedule` after any of them.
    """

    measures = False

    def __init__(self, schedule: Schedule) -> None:
        self.schedule = schedule

    def watching(self, step: int) -> contextlib.AbstractContextManager[None]:
        """The context in which the block is called, from that step on."""
        return contextlib.nullcontext()

    def measure(self, forward: "ForwardPass", segment: Segment, steps: Steps) -> None:
        """Takes in steps that have built a graph."""

    def check_room(self, steps: int, cause: str) -> None:
        """The graphs of that many steps have outlived their segments, for that reason."""

    def finish(self) -> None:
        """The forward pass is over."""


class ForwardPass:
    """Runs one loop from its initial state. It can be used once.

    The working state is either inside the open segment, or in `_state` while none is open.
    """

    def __init__(self, loop: Loop, init: Any, planner: Planner) -> None:
        # In an enclosing loop's replay, the state or `xs` may hold a tensor that has a proxy.
        proxies, containers = scope.current().proxies, list[Any]()
        state = flatten(init, open_modules=False, containers=containers)
        values = state.structure.values()
        for module in (value for value in values if isinstance(value, nn.Module)):
            keep_whole(module)
        tensors = [proxies.get(id(tensor), tensor) for tensor in state.tensors]
        has_proxies = any(id(tensor) in proxies for tensor in state.tensors)
        self.loop = loop = dataclasses.replace(loop, xs=[proxies.get(id(x), x) for x in loop.xs])
        self.replay = Replay(loop, values)
        # With `checkpoints` a state is loaded many times. A budget has no room for more copies.
        cached = _CACHED_STATES if loop.settings.checkpoints else 0
        self.checkpoints = Checkpoints(
            open_tier(loop.settings.offload), cached, trusts_versions=loop.settings.verify
        )
        self.outputs = Outputs(loop.block.stacker, loop.known_length)
        self._planner = planner
        self._state: Nest | None = state._replace(tensors=tensors)
        self._segment: Segment | None = None
        self._position, self._ended = 0, False
        self._log = scope.StepLog()

        nearby = self.replay.state.inventory.tensors
        self._lineage = LineageTracker(loop)
        self._history = History(_requiring_grad(tensors), _requiring_grad(loop.xs))
        self.initial = InitialCarry(tensors, self.checkpoints)
        # A proxy must not end up in a container that outlives the enclosing replay.
        self.containers = InitialContainers([] if has_proxies else containers, state, loop.block)
        self.captures = Captures(loop.body, nearby, self._history)
        if (items := loop.block.items) is not None:
            items.keep()
            self.captures.expect(items.tensors.values())
        self._aliases = AliasedGradients(tensors, loop.xs, self.captures, nearby, self._history)
        self._hooks = HookCollector()
        self._reach = InitialReach(tensors, loop.block)
        self._survey = Survey(self.captures.foreign, self._log)
        self._survey.keeps_nodes = planner.measures
        self._reference, self._graphs = None, None
        if loop.settings.verify:
            static = loop.settings.static and not loop.settings.compile
            self._reference, self._graphs = (
                ReferenceTaker(),
                GraphTaker(self.captures, static=static),
            )
        self._lasting_guards = (
            self.captures,
            SharedMemory(replaying=False),
            UnchangedXs(loop.xs, items),
        )
        self._guards: list[Guard] = [self._lineage, self.containers, self._aliases, self.initial]
        self._guards += [*self._lasting_guards, self._hooks, self._reach]
        self._guards += filter(None, [self._reference, self._graphs])
        self._guards.append(LiveGraphs(self.captures, planner.check_room))
        if not planner.measures:  # A budget holds whatever the states weigh.
            self._guards.append(StateWeight(self.checkpoints, self.captures))

    def run(self) -> tuple[ForwardResult, Nest]:
        """Also returns the final state. A failure leaves nothing changed and nothing stored."""
        try:
            with (
                running_steps(dataclasses.replace(scope.current(), log=self._log)),
                self.replay.state.watching_modules(),
                watching_gradients(self._aliases.check),
                self.loop.progress_bar("forward", self.loop.known_length) as advance_bar,
            ):
                self._store()
                while not self._follow(self._planner.schedule, advance_bar):
                    pass
                return self._finish()
        except BaseException:
            self._segment = None
            self.checkpoints.close(keep_start=False)
            self.replay.state.roll_back()
            raise

    def _follow(self, schedule: Schedule, advance_bar: Callable[[int], object]) -> bool:
        """Returns True at the end of the loop, and False if the planner replaces `schedule`."""
        recorded_from = self._segment.start if self._segment and self._segment.recorded else None
        progress = Progress(self._position, tuple(self.checkpoints), recorded_from)
        for action in schedule.forward(progress):
            match action:
                case Free(position):
                    self.checkpoints.free(position)
                case _ if self._ended:
                    break
                case Store():
                    self._store()
                case Advance(stop) | Record(stop):
                    while self._position < stop and not self._ended:
                        advance_bar(self._step_towards(stop, record=isinstance(action, Record)))
                        if self._planner.schedule is not schedule:
                            return False
        return True

    def _store(self) -> None:
        if self._segment is None or self._segment.recorded:
            state = self._close()
        else:  # The open segment holds static steps only, so it has no graph to drop.
            state = self._segment.state
        self.replay.state.adopt(state.structure.values())
        snapshot = self.replay.state.save() if self._position else Snapshot()
        self.checkpoints.store(self._position, state, snapshot)

    def _step_towards(self, stop: int, *, record: bool) -> int:
        """Makes one call of the block. Returns the number of steps that it ran."""
        block, start = self.loop.block, self._position
        builds_graph = record or block.needs_graph(start)
        segment = self._segment
        if segment is None or bool(segment.recorded) != record or (builds_graph and not record):
            del segment
            segment = self._open(range(start, stop) if record else range(0))
        stop = min(stop, start + self._steps_per_call(segment), self.loop.axis.length or stop)
        with self._planner.watching(start), block.surveyed_by(segment.surveyor):
            self._extend(segment, block.record if record else block.advance, stop)
        self._position = segment.stop
        if self._position > start:
            graph = segment.survey() if builds_graph else Graph()
            self._report(segment, Steps(start, self._log.take(), graph=graph), builds_graph)
            del graph
        del segment  # The graph must be free to go when the segment is closed.
        if builds_graph and not record:
            self._close()
        return self._position - start

    def _steps_per_call(self, segment: Segment) -> int:
        block = self.loop.block
        if self._position == 0 or (self._planner.measures and not block.static):
            return 1
        room = sys.maxsize if segment.recorded else self._planner.schedule.span
        return block.steps_per_call(self._position, nbytes(segment.state.tensors), room)

    def _extend(self, segment: Segment, call: BlockCall, stop: int) -> None:
        if self.loop.condition is None:
            self._call(segment, call, stop)
        else:
            draws = self.replay.condition_draws
            while segment.stop < stop and draws.evaluate(lambda: self._goes_on(segment)):
                self._call(segment, call, segment.stop + 1)
                draws.after_step(segment.stop - 1)
        self._ended = segment.stop < stop or stop == self.loop.axis.length

    def _call(self, segment: Segment, call: BlockCall, stop: int) -> None:
        start, loop = segment.stop, self.loop
        first_leaf = loop.block.stacker.first_leaf(start)
        ys = segment.extend(call, loop.x_windows(start, stop), stop, first_leaf)
        self.outputs.write(ys, start, stop)

    def _goes_on(self, segment: Segment) -> bool:
        assert self.loop.condition is not None
        if (items := self.loop.block.items) is None:
            return self.loop.condition(segment.carry)
        # What the iterable computes is no part of the segment's graph, nor are its casts.
        known = len(items.tensors)
        torch.clear_autocast_cache()
        has_item = self.loop.condition(segment.carry)
        torch.clear_autocast_cache()
        self.captures.expect(items.latest_tensors(known))
        return has_item

    def _report(self, segment: Segment, steps: Steps, built_graph: bool) -> None:
        for guard in self._guards:
            guard.after_steps(segment, steps)
        self.replay.state.settle()
        if built_graph:
            self._planner.measure(self, segment, steps)

    def _open(self, recorded: range) -> Segment:
        state, self._state = self._close(), None
        segment = Segment(
            state, self._position, recorded, self._history, self._lineage.latest, self._survey
        )
        self._segment = segment
        for guard in self._guards:
            guard.enter(segment)
        return segment

    def _close(self, *, as_tail: bool = False) -> Nest:
        """Ends the open segment, if there is one, and returns the working state without a graph."""
        if self._segment is not None:
            for guard in self._guards:
                guard.exit(self._segment)
            self._state = self._segment.detached_state()
            if as_tail:
                self.checkpoints.tail = self._segment.seal(self.replay.outer_scope.proxies)
            self._segment = None
            torch.clear_autocast_cache()
            for guard in self._guards:
                guard.after_release()
        assert self._state is not None
        return self._state

    def _finish(self) -> tuple[ForwardResult, Nest]:
        loop, segment = self.loop, self._segment
        has_tail = segment is not None and bool(segment.recorded) and segment.stop > segment.start
        del segment
        state = self._close(as_tail=has_tail)
        for guard in self._guards:
            guard.finish()
        self._planner.finish()
        loop.block.finish()
        self.outputs.finish()
        self.replay.state.finish(self.captures.tensors.values())
        if self._position > 1:  # A replay of the later steps takes these from the cache.
            self.captures.add_cached(self.replay.state.parametrizations.tensors.values())
        self.checkpoints.tier.flush()
        reference = None
        if self._reference is not None:
            reference = self._reference.reference(
                state, self.outputs.ys, loop.block.stacker.axis, self._planner.schedule.span
            )
        self._tell_enclosing_loop(reference)
        xs = {index: x for index, x in enumerate(loop.xs) if x.requires_grad}
        # A tensor that has come through every step untouched is returned as it is.
        untouched = self.initial.untouched()
        tensors = [untouched.get(index, tensor) for index, tensor in enumerate(state.tensors)]
        computed = [i for i, t in enumerate(tensors) if t.requires_grad and i not in untouched]
        handles = {i: t for i, t in self.initial.handles.items() if i not in self._reach.unreached}
        result = ForwardResult(
            loop,
            self._planner.schedule,
            self._position,
            NodeInputs(
                handles, xs, self.captures.tensors, [self.initial.origins[i] for i in handles]
            ),
            NodeOutputs(
                computed,
                dict(sorted(self.outputs.differentiable.items())),
                state.structure.places(),
            ),
            self.checkpoints,
            self.replay,
            reference,
            None if self._graphs is None else self._graphs.reference,
            frozenset(self.captures.lasting),
            self._lasting_guards,
            self.captures.outside_nodes(),
            self._survey.has_convolution or self.replay.state.calls_a_convolution,
            self._hooks.taken,
            self._log.has_surrogate,
        )
        return result, state._replace(tensors=tensors)

    def _tell_enclosing_loop(self, reference: Reference | None) -> None:
        """Our surrogate losses and graphs are also those of the step that this loop runs in."""
        if (outer := self.replay.outer_scope.log) is not None:
            outer.has_surrogate |= self._log.has_surrogate
            if reference is not None:
                outer.losses += reference.surrogates.totals()
            if self._graphs is not None:
                outer.inner_shapes.append(self._graphs.reference.digest())


def _requiring_grad(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor.requires_grad]
