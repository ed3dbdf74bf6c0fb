"""Runs a few steps through the engine's own forward and backward pass, with a clock on them."""

import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._loop.axis import Axis
from .._loop.backward import BackwardPass, Roots
from .._loop.block import Block, BlockResult
from .._loop.forward import ForwardPass
from .._loop.gradients import Cotangents, Wanted
from .._loop.loop import Loop
from .._loop.planner import Planner
from .._loop.result import ForwardResult
from .._loop.segment import Segment, Steps
from .._loop.static import FIRST_STEPS
from .._schedules import Action, Advance, Progress, Store
from .._schedules.passes import backward_by_cuts
from .._storage.streams import accelerator_in_use
from .._torch.graph import Node, Ownership, gradient_shapes, next_node_number, node_number
from .._torch.node_names import name_of
from .._tree import Structure
from .meter import Meter
from .report import BackwardNode
from .sizing import copy_bytes, saved_storages, storage_bytes


class Times(NamedTuple):
    """The seconds that one step takes, followed by the three `Overheads`."""

    forward: float
    backward: float
    accumulate: float
    measuring: float
    boundary: float
    recording: float


class TimedBlock(Block):
    """Notes how long each call takes, and which autograd nodes the latest step has made."""

    def __init__(
        self, step_fn: Callable[[Any, Any], Any], x_structure: Structure, axis: Axis
    ) -> None:
        node_numbers = self.node_numbers = [0, 0]

        def numbered_step(carry: Any, x: Any) -> Any:
            first, result = next_node_number(), step_fn(carry, x)
            node_numbers[:] = first, next_node_number()
            return result

        super().__init__(numbered_step, x_structure, axis)
        self.seconds: list[float] = []

    def record(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        began = clock()
        result = super().record(carry, xs, start, stop)
        self.seconds.append(clock() - began)
        return result


@dataclass(frozen=True)
class _TrialSchedule:
    """Backward records all the timed steps at once, and then each of the first steps alone."""

    length: int
    span: int = 1

    def forward(self, at: Progress) -> Iterator[Action]:
        return iter([Advance(FIRST_STEPS), Store(FIRST_STEPS), Advance(self.length)])

    def backward(self, at: Progress) -> Iterator[Action]:
        return backward_by_cuts(at, lambda a, b, _: range(a + 1, min(b, FIRST_STEPS + 1)))


class _TimedPlanner(Planner):
    """Measures each step as `memory_budget` does, and notes when that begins and ends."""

    measures = True

    def __init__(self, length: int) -> None:
        super().__init__(_TrialSchedule(length))
        self.meter = Meter()
        self.spans: list[tuple[float, float]] = []

    def watching(self, step: int) -> AbstractContextManager[None]:
        return self.meter.watching(step)

    def measure(self, forward: ForwardPass, segment: Segment, steps: Steps) -> None:
        began = clock()
        self.meter.measure(forward, segment, steps)
        self.spans.append((began, clock()))


class _TimedBackward(BackwardPass):
    """Times autograd on each recording. `inspect` is shown the roots of the timed steps first."""

    def __init__(
        self, result: ForwardResult, cotangents: Cotangents, inspect: Callable[[Roots], None]
    ) -> None:
        super().__init__(result, cotangents, Wanted(result.inputs, itertools.repeat(True)))
        self.seconds: list[float] = []
        self._inspect = inspect

    def backpropagate(
        self, segment: Segment, roots: Roots, targets: list[GradientEdge]
    ) -> Sequence[Tensor | None]:
        if segment.start == FIRST_STEPS:
            self._inspect(roots)
        began = clock()
        grads = super().backpropagate(segment, roots, targets)
        self.seconds.append(clock() - began)
        return grads


class Trial:
    """Runs the forward pass of a short loop. The steps after `FIRST_STEPS` are the timed ones."""

    def __init__(self, loop: Loop, block: TimedBlock, init: Any) -> None:
        assert loop.axis.length is not None
        self._block, self._planner = block, _TimedPlanner(loop.axis.length)
        forward = ForwardPass(loop, init, self._planner)
        self._result, state = forward.run()
        outputs = self._result.outputs
        self._cotangents = Cotangents(
            {index: torch.ones_like(state.tensors[index]) for index in outputs.state},
            {index: torch.ones_like(forward.outputs.ys[index]) for index in outputs.ys},
        )
        self.meter = self._planner.meter
        self.state_bytes = copy_bytes(state.tensors)
        self.captured = list(self._result.inputs.captured.values())

    def __enter__(self) -> "Trial":
        return self

    def __exit__(self, *_: object) -> None:
        self._result.checkpoints.close(keep_start=False)
        self._result.replay.state.roll_back()

    def times(self) -> Times:
        """Runs a backward pass, and divides the time of both passes among their parts."""
        block, spans = self._block, self._planner.spans[FIRST_STEPS - 1 :]
        count = self._result.length - FIRST_STEPS
        measuring = statistics.median(ended - began for began, ended in spans[1:])
        between_steps = (after[0] - before[1] for before, after in itertools.pairwise(spans))
        advancing = statistics.median(between_steps)

        block.seconds.clear()
        began = clock()
        autograd, grads = self._backward(lambda roots: None)
        overhead = clock() - began - sum(block.seconds) - sum(autograd)
        forward = block.seconds[0] / count
        accumulate = _addition_seconds(grads[len(grads) - len(self.captured) :])
        # Within the recording, autograd has added up the gradients of all steps but one.
        backward = max(0.0, autograd[0] - accumulate * (count - 1)) / count
        boundary = max(0.0, advancing - forward)
        advanced = len(block.seconds) - len(autograd)
        recording = max(0.0, overhead - advanced * boundary) / len(autograd)
        return Times(forward, backward, accumulate, measuring, boundary, recording)

    def nodes(self) -> list[BackwardNode]:
        """Runs another backward pass, to time each node of the last step."""
        rows: list[BackwardNode] = []
        stamps: dict[int, list[float]] = defaultdict(list)

        def inspect(roots: Roots) -> None:
            first, last = self._block.node_numbers
            graph: list[Node] = Ownership().walk([edge[:2] for edge, _ in roots])[0]
            for node in sorted(graph, key=node_number):
                # What several nodes save is charged to the earliest, even to an earlier step's.
                saved = storage_bytes(self.meter.claim(saved_storages([node])))
                if first <= node_number(node) < last:

                    def stamp(*_: Any, index: int = len(rows)) -> None:
                        stamps[index].append(clock())

                    node.register_prehook(stamp)
                    node.register_hook(stamp)
                    shape = next((tuple(shape) for shape, _ in gradient_shapes(node)), ())
                    rows.append(BackwardNode(name_of(node), shape, 0.0, saved))

        self._backward(inspect)
        for index, (began, ended) in stamps.items():
            rows[index] = rows[index]._replace(seconds=ended - began)
        return rows[::-1]

    def _backward(self, inspect: Callable[[Roots], None]) -> tuple[list[float], list[Any]]:
        self._result.check_replayable()
        backward = _TimedBackward(self._result, self._cotangents, inspect)
        with torch.no_grad(), self._result.replay.state.backward_pass():
            return backward.seconds, backward.run()


def _addition_seconds(gradients: Sequence[Tensor | None]) -> float:
    """How long it takes to add those gradients to their sums."""
    pairs = [(gradient.clone(), gradient) for gradient in gradients if gradient is not None]
    began = clock()
    for total, gradient in pairs:
        total.add_(gradient)
    return clock() - began if pairs else 0.0


def clock() -> float:
    """The time at which all work so far is done."""
    if accelerator_in_use() is not None:
        torch.accelerator.synchronize()
    return time.perf_counter()
