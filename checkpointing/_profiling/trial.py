"""A few steps through the engine's first pass, and the timing of replays from where they lead."""

import itertools
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from .._engine import Budget, FirstPass, Loop
from .._engine.meter import FIRST_STEPS
from .._engine.segment import Segment
from .._engine.sizing import copy_bytes, saved_storages, storage_bytes
from .._engine.tape import Tape, stepping
from .._internals.graph import Node, gradient_shapes, node_number
from .._internals.objects import tensor_hooks
from .._replay import scope
from .._replay.fingerprint import fingerprint, sketch_steps
from .._replay.stand_ins import stand_in
from .._schedules import Uniform
from .._state import flatten
from .report import BackwardNode


class Times(NamedTuple):
    """Seconds."""

    first: float  # a step of the first pass, measured and then dropped
    forward: float
    backward: float
    accumulate: float
    cutting: float
    block: float


class _Probe(Budget):
    """Measures as `memory_budget` does, but holds one step at a time and notes when each ends."""

    def __init__(self, length: int) -> None:
        super().__init__(sys.maxsize, length)
        self.schedule = Uniform(length, FIRST_STEPS)
        self.ends: list[float] = []

    def measure(
        self, tape: Tape, given: Sequence[Tensor], segment: Segment, nodes: list[Node], start: int
    ) -> None:
        self.meter.measure(tape, given, segment, nodes, start)
        self.ends.append(clock())


class Trial:
    """Runs `loop`, which is longer than `FIRST_STEPS`. The steps after those are the timed ones."""

    def __init__(self, loop: Loop, init: Any) -> None:
        assert loop.axis.length is not None
        self._loop = loop
        self._probe = _Probe(loop.axis.length)
        first = FirstPass(loop, init, self._probe)
        self.state_bytes = copy_bytes(first.run().tensors)
        self._tape = first.tape
        self.meter = self._probe.meter
        self.captured = list(self._tape.captures.tensors.values())
        # Backward must neither fire a hook nor enter, and so free, the caller's graph.
        self._stand_ins = {
            id(tensor): stand_in(tensor)
            for tensor in self.captured
            if not tensor.is_leaf or tensor_hooks(tensor)
        }

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        self._tape.checkpoints.close(keep_start=False)
        self._tape.ambient.load({})

    def times(self) -> Times:
        """Per step, from one run of several, over which the cost of entering autograd spreads."""
        self._tape.check_replayable()
        count = self._tape.length - FIRST_STEPS
        began = clock()
        segment = self._open()
        opened = clock()
        ys = self._run(segment, self._tape.length)
        ran = clock()
        Segment(segment.leave(), segment.stop)
        cut = clock()
        fingerprint(segment.state)
        checked = clock()
        self._keep_books(segment, ys)
        booked = clock()
        backward, gradients = self._reverse(segment, ys)
        accumulate = self._accumulate(gradients)
        # Autograd has summed the gradients of all steps but one.
        backward = max(0.0, backward - accumulate * (count - 1)) / count
        ends = self._probe.ends[FIRST_STEPS - 1 :]
        first = statistics.median(after - before for before, after in itertools.pairwise(ends))
        block = opened - began + 2 * (checked - cut) + booked - checked
        return Times(first, (ran - opened) / count, backward, accumulate, cut - ran, block)

    def _keep_books(self, segment: Segment, ys: list[Tensor]) -> None:
        """What else backward does for a recording, beside loading, checking and running it."""
        tape = self._tape
        tape.checkpoints.store(segment.stop, segment.state, tape.ambient.save())
        tape.checkpoints.free(segment.stop)
        tape.ambient.load(tape.ambient.save(live=True))
        for _ in ("advance", "record"):
            with tape.replaying(self._stand_ins, scope.Witness()):
                self._loop.windows(self._loop.xs, segment.start, segment.stop)
        for y in ys:
            sketch_steps(y, self._loop.axis.dim)

    def nodes(self) -> list[BackwardNode]:
        """The graph of the second timed step. The first shows what that step finds saved."""
        segment = self._open()
        self._run(segment, segment.stop + 1)
        self.meter.claim(saved_storages(self._graph(segment)))
        segment = Segment(segment.leave(), segment.stop)
        ys = self._run(segment, segment.stop + 1)
        nodes = self._graph(segment)
        self.meter.exempt_casts(nodes)
        saved = [storage_bytes(self.meter.claim(saved_storages([node]))) for node in nodes]
        stamps: dict[int, list[float]] = defaultdict(list)
        for index, node in enumerate(nodes):

            def stamp(*_: Any, index: int = index) -> None:
                stamps[index].append(clock())

            node.register_prehook(stamp)
            node.register_hook(stamp)
        self._reverse(segment, ys)
        rows = []
        for index, node in enumerate(nodes):
            began, ended = stamps.get(index, (0.0, 0.0))
            shape = next((tuple(shape) for shape, _ in gradient_shapes(node)), ())
            name = node.name().rpartition("::")[2]
            rows.append(BackwardNode(name, shape, ended - began, saved[index]))
        return rows[::-1]

    def _open(self) -> Segment:
        state, snapshot = self._tape.checkpoints.load(FIRST_STEPS)
        self._tape.ambient.load(snapshot)
        return Segment(state, FIRST_STEPS)

    def _run(self, segment: Segment, stop: int) -> list[Tensor]:
        loop = self._loop
        with self._tape.replaying(self._stand_ins, scope.Witness()):
            return segment.run(loop.steps.run, loop.windows(loop.xs, segment.stop, stop), stop)

    def _graph(self, segment: Segment) -> list[Node]:
        """The nodes of a segment's one step, in the order of their making."""
        nodes, _, _ = segment.survey(self._tape.captures.foreign)
        # The loop, not the step, slices `xs` and stacks `ys`.
        stacks = {window.edge.node for window in segment.y_windows}
        entries = {window.edge.node for window in segment.x_windows}
        own = [
            node
            for node in nodes
            if node not in stacks and not any(child in entries for child, _ in node.next_functions)
        ]
        return sorted(own, key=node_number)

    def _reverse(self, segment: Segment, ys: list[Tensor]) -> tuple[float, list[Tensor]]:
        """How long backward takes, and the gradients of the captured tensors."""
        state = segment.state.tensors
        roots = [(w.edge, torch.ones_like(ys[w.index])) for w in segment.y_windows]
        roots += [(e, torch.ones_like(state[i])) for i, e in segment.seal(self._stand_ins).items()]
        targets = [get_gradient_edge(self._stand_ins.get(id(t), t)) for t in self.captured]
        targets += [*segment.entries.values(), *(window.edge for window in segment.x_windows)]
        began = clock()
        gradients = segment.reverse(roots, targets)[: len(self.captured)]
        return clock() - began, [grad for grad in gradients if grad is not None]

    def _accumulate(self, gradients: list[Tensor]) -> float:
        sums = [gradient.clone() for gradient in gradients]
        began = clock()
        for total, gradient in zip(sums, gradients):
            total.add_(gradient)
        return clock() - began if sums else 0.0


def skim_seconds(loop: Loop, init: Any, repeats: int) -> float | None:
    """The time of a step that needs no graph, if the steps of `loop` turn out to be static."""
    assert loop.axis.length is not None
    steps, state, position = loop.steps, flatten(init), 0
    with stepping(scope.current()):
        while not steps.static:
            if position == loop.axis.length - 1:
                return None
            segment, position = Segment(state, position), position + 1
            segment.run(steps.run, loop.windows(loop.xs, segment.stop, position), position)
            state = segment.leave()
        carry, times = state.with_tensors(state.tensors), []
        xs = loop.windows(loop.xs, position, loop.axis.length)
        for _ in range(repeats):
            began = clock()
            steps.skim(carry, xs, position, loop.axis.length)
            times.append(clock() - began)
    return statistics.median(times) / (loop.axis.length - position)


def clock() -> float:
    """The time at which all work so far is done."""
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        backend = torch.get_device_module(accelerator)
        if getattr(backend, "is_initialized", backend.is_available)():
            torch.accelerator.synchronize()
    return time.perf_counter()
