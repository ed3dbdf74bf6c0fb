"""The forward pass: runs every step once, and keeps what the schedule asks for."""

import dataclasses
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .._restore.state import Snapshot
from .._schedules import Advance, Free, Progress, Record, Schedule, Store
from .._storage import open_tier
from .._tensors import nbytes
from .._torch.graph import Node
from .._torch.hook_tables import watching_retain_grad
from .._torch.patches import watching_gradients
from .._tree import Nest, flatten, keep_whole
from . import scope
from .block import BlockCall
from .boundary.crossing import Crossing
from .boundary.tracker import Boundaries
from .checkpoints import Checkpoints
from .gradients import NodeOutputs
from .graph_walk import Graph, Walks
from .guards.captured import HooksStillThere
from .guards.lists import forward_guards
from .loop import Loop
from .outputs.buffers import Outputs
from .planner import Planner
from .replay import Replay, running_steps
from .result import ForwardResult
from .segment import Segment, Steps

_CACHED_STATES = 2


class ForwardPass:
    """Runs one loop from its initial state. It can be used once.

    The working state is either inside the open segment, or in `_state` while none is open.
    """

    def __init__(self, loop: Loop, init: Any, planner: Planner) -> None:
        state, containers, has_proxies = take_apart(init)
        # A proxy must not end up in a container that outlives the enclosing replay.
        if has_proxies:
            containers = []
        self.loop = loop = dataclasses.replace(loop, xs=scope.with_proxies(loop.xs))
        self.replay = Replay(loop, state.structure.values())
        # With `checkpoints` a state is loaded many times. A budget has no room for more copies.
        cached = _CACHED_STATES if loop.settings.checkpoints else 0
        self.checkpoints = Checkpoints(
            open_tier(loop.settings.offload), cached, trusts_versions=loop.settings.verify
        )
        self.outputs = Outputs(loop.block.stacker, loop.known_length)
        nearby = self.replay.state.registry.tensors
        self.boundaries = Boundaries(loop, state, containers, nearby, self.checkpoints)
        self._planner = planner
        self._guards, self._kept = forward_guards(
            loop, self.boundaries, self.replay, self.checkpoints, planner
        )
        foreign = self.boundaries.captures.foreign
        self._walks = Walks(foreign, scope.StepLog(), verifies=loop.settings.verify)
        self._walks.keeps_nodes = planner.measures
        self._state: Crossing | None = self.boundaries.first
        self._segment: Segment | None = None
        self._position, self._ended = 0, False

    def run(self) -> tuple[ForwardResult, Nest]:
        """Returns the result and the final state.

        A failure frees the stored states.
        """
        inner = dataclasses.replace(
            scope.current(), log=self._walks.log, foreign=self._walks.foreign
        )
        try:
            with (
                running_steps(inner),
                self.replay.state.learning(),
                watching_gradients(self._before_gradient),
                watching_retain_grad(self.boundaries.retained.note),
                self.loop.progress_bar("forward", self.loop.known_length) as advance_bar,
            ):
                self._store()
                while not self._follow(self._planner.schedule, advance_bar):
                    pass
                return self._finish()
        except BaseException as error:
            self._segment = None
            self.boundaries.abandon()
            self.checkpoints.close(keep_start=False)
            self.replay.state.after_failure(error)
            raise

    def hand_back(self, tensors: list[Tensor], outputs: NodeOutputs, node: Node) -> Any:
        """The final state as the caller gets it, once `tensors` have their graph."""
        assert self._state is not None
        return self.boundaries.hand_back(self._state, tensors, outputs, node)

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
            state = self.boundaries.peek(self._segment)
        self.replay.state.adopt(state.nest.structure.values())
        snapshot = self.replay.state.save() if self._position else Snapshot()
        identities = self.boundaries.originals.note(state)
        self.checkpoints.store(self._position, state.nest, snapshot, identities)

    def _step_towards(self, stop: int, *, record: bool) -> int:
        """Makes one call of the block. Returns the number of steps that it ran."""
        block, start = self.loop.block, self._position
        builds_graph = record or block.needs_graph(start)
        segment = self._segment
        if segment is None or bool(segment.recorded) != record or (builds_graph and not record):
            del segment
            segment = self._open(range(start, stop) if record else range(0))
        stop = min(stop, start + self._steps_per_call(segment), self.loop.axis.length or stop)
        with self._planner.watching(start), block.walked_by(segment.walker):
            self._extend(segment, block.record if record else block.advance, stop)
        self._position = segment.stop
        self._ended = segment.stop < stop or stop == self.loop.axis.length
        if self._position > start:
            self._report(segment, start, builds_graph)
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
        """Runs the steps up to `stop`, or for as long as the loop's condition holds."""
        loop, start, draws = self.loop, segment.stop, self.replay.condition_draws
        observing = self.replay.state.writes.observing(
            segment.carry, may_be_new=not loop.settings.compile or loop.block.needs_graph(start)
        )
        if loop.condition is None:
            with observing:
                ys = self._call(segment, call, stop)
            self.outputs.write(ys, start, stop)
            return
        with observing:
            while segment.stop < stop and draws.evaluate(lambda: self._goes_on(segment)):
                step = segment.stop
                self.outputs.write(self._call(segment, call, step + 1), step, step + 1)
                draws.after_step(step)

    def _call(self, segment: Segment, call: BlockCall, stop: int) -> list[Tensor]:
        first_leaf = self.loop.block.stacker.first_leaf(segment.stop)
        return segment.extend(call, self.loop.x_windows(segment.stop, stop), stop, first_leaf)

    def _goes_on(self, segment: Segment) -> bool:
        assert self.loop.condition is not None
        if (items := self.loop.block.items) is None:
            return self.loop.condition(segment.carry)
        # What the iterable computes is no part of the segment's graph, nor are its casts.
        known = len(items.tensors)
        torch.clear_autocast_cache()
        has_item = self.loop.condition(segment.carry)
        torch.clear_autocast_cache()
        self.boundaries.captures.expect(items.latest_tensors(known))
        return has_item

    def _report(self, segment: Segment, start: int, built_graph: bool) -> None:
        graph = segment.new_graph() if built_graph else Graph()
        steps = Steps(
            start, self._walks.log.take(), graph=self.boundaries.with_carried(segment, graph)
        )
        self.boundaries.after_steps(segment, steps)
        for guard in self._guards:
            guard.after_steps(segment, steps)
        self.replay.state.settle()
        if built_graph:
            self._planner.measure(self, segment, steps)

    def _before_gradient(self, *arguments: Any) -> None:
        for guard in self._guards:
            guard.before_gradient(*arguments)

    def _open(self, recorded: range) -> Segment:
        state, self._state = self._close(), None
        segment = self._segment = self.boundaries.open(state, self._position, recorded, self._walks)
        for guard in self._guards:
            guard.enter(segment)
        return segment

    def _close(self, *, as_tail: bool = False) -> Crossing:
        """Ends the open segment, if there is one, and returns the working state without a graph."""
        if self._segment is not None:
            for guard in self._guards:
                guard.exit(self._segment)
            self._state = self.boundaries.close(self._segment)
            if as_tail:
                self.checkpoints.tail = self._segment.seal(self.replay.outer_scope.proxies)
            self._segment = None
            torch.clear_autocast_cache()
            self.boundaries.after_release(self._state)
            for guard in self._guards:
                guard.after_release()
        assert self._state is not None
        return self._state

    def _finish(self) -> tuple[ForwardResult, Nest]:
        loop, segment, captures = self.loop, self._segment, self.boundaries.captures
        has_tail = segment is not None and bool(segment.recorded) and segment.stop > segment.start
        del segment
        state, direct, *_ = self._close(as_tail=has_tail)
        captures.finish()
        if (
            captures.has_written_initial
        ):  # That graph may lead to a history which the tensor has lost.
            self.checkpoints.tail = None
        self.boundaries.originals.finish(captures.tensors)
        for guard in self._guards:
            guard.finish()
        self._planner.finish()
        loop.block.finish()
        self.outputs.finish()
        self.replay.state.finish(captures.tensors.values())
        if self._position > 1:  # A replay of the later steps takes these from the cache.
            captures.add_cached(self.replay.state.parametrizations.tensors.values())
        self.checkpoints.tier.flush()
        if self._kept.values is not None:
            axis, span = loop.block.stacker.axis, self._planner.schedule.span
            self._kept.values.take_results(state, self.outputs.ys, axis, span)
        self._kept.checks.append(HooksStillThere(self._walks.removed_hooks))
        self._tell_enclosing_loop()
        # A tensor that has come through every step untouched is returned as it is.
        untouched = self.boundaries.initial.untouched()
        tensors = [untouched.get(index, tensor) for index, tensor in enumerate(state.tensors)]
        computed = self.boundaries.computed(tensors, direct)
        ys = dict(sorted(self.outputs.differentiable.items()))
        result = ForwardResult(
            loop=loop,
            schedule=self._planner.schedule,
            length=self._position,
            inputs=self.boundaries.node_inputs(),
            outputs=NodeOutputs(computed, ys, state.structure.places()),
            checkpoints=self.checkpoints,
            originals=self.boundaries.originals,
            captures=captures,
            retained=self.boundaries.retained,
            replay=self.replay,
            guards=self._kept,
            foreign_nodes=captures.outside_nodes(),
            shapes=self._walks.shapes,
            reader=self._walks.reader,
            has_convolution=self._walks.has_convolution or self.replay.state.calls_a_convolution,
            tail_hooks=self.boundaries.hooks.taken,
            has_surrogate=self._walks.log.has_surrogate,
        )
        return result, state._replace(tensors=tensors)

    def _tell_enclosing_loop(self) -> None:
        """Our surrogate losses and graphs are also those of the step that this loop runs in."""
        if (outer := self.replay.outer_scope.log) is not None:
            outer.has_surrogate |= self._walks.log.has_surrogate
            if self._kept.values is not None and self._kept.graphs is not None:
                outer.losses += self._kept.values.surrogates.totals()
                outer.inner_shapes.append(self._kept.graphs.digest())


def take_apart(carry: Any) -> tuple[Nest, list[Any], bool]:
    """The state that a loop is given, its containers, and whether it has been given proxies.

    In an enclosing loop's replay, the state may hold a tensor that has a proxy.
    """
    containers: list[Any] = []
    state = flatten(carry, open_modules=False, containers=containers)
    for value in state.structure.values():
        if isinstance(value, nn.Module):
            keep_whole(value)
    tensors = scope.with_proxies(state.tensors)
    has_proxies = any(map(operator.is_not, tensors, state.tensors))
    return state._replace(tensors=tensors), containers, has_proxies
