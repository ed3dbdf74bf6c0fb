"""Keeps a loop within `memory_budget`: measures each step of the first pass, and plans."""

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor

from .._errors import CheckpointError
from .._internals import AccumulateGrad, Node, version
from .._schedules import Mixed, OnlineMixed, Schedule, Uniform
from .._sizes import format_bytes
from .._tensors import dense_part, nbytes
from .meter import (
    NODE_BYTES,
    TENSOR_BYTES,
    Allocations,
    Storage,
    gradients_in_flight,
    saved_storages,
    storage_of,
)
from .segment import Segment
from .tape import Tape

_WATCHED_STEPS = 2  # the first differs from the rest where the state starts without grad
_HEADROOM = 1.25  # for steps that have grown, so that they need not be planned for one by one


@dataclass(frozen=True)
class Costs:
    """Bytes on the compute device."""

    state: int = 0  # each stored state
    step: int = 1  # each recorded step
    fixed: int = 0  # the working state, gradients and temporaries

    @property
    def least(self) -> int:
        return self.fixed + self.state + self.step

    def schedule(self, budget: int, length: int | None) -> Schedule:
        if length is None:
            return OnlineMixed(budget - self.fixed, self.state, self.step)
        return Mixed(length, budget - self.fixed, self.state, self.step)

    def covers(self, other: "Costs") -> bool:
        return self.state >= other.state and self.step >= other.step and self.fixed >= other.fixed

    def widened(self, other: "Costs", factor: float = 1.0) -> "Costs":
        pairs = zip(dataclasses.astuple(self), dataclasses.astuple(other))
        return Costs(*(int(new * factor) if new > old else old for old, new in pairs))


def too_small(budget: int, costs: Costs, where: str = "") -> str:
    return (
        f"memory_budget={budget} ({format_bytes(budget)}) is too small{where}. The smallest that "
        f"would do is {costs.least} bytes ({format_bytes(costs.least)}): "
        f"{format_bytes(costs.step)} for one step's activations, {format_bytes(costs.state)} for "
        f"the first state, and {format_bytes(costs.fixed)} for the working state and gradients."
    )


class Budget:
    """`schedule` is replaced whenever the steps turn out to need more than was planned for."""

    def __init__(self, limit: int, length: int | None) -> None:
        self.limit, self._length = limit, length
        self.schedule: Schedule = Uniform(1, 1, keep_last=True)  # records a step, to measure it
        self.costs = Costs()  # the most that was measured
        self.saved_bytes = 0  # a step's activations, without the graph around them
        self._planned = Costs()
        self._device = "cpu"
        self._allocations: Allocations | None = None
        self._old: weakref.WeakSet[Storage] = weakref.WeakSet()  # counted, or not the loop's
        self._first_saved: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()
        self._given: dict[Storage, int] = {}
        self._flight = self._temporaries = 0

    @contextlib.contextmanager
    def metering(self, step: int) -> Iterator[None]:
        self._allocations = Allocations() if step < _WATCHED_STEPS else None
        with self._allocations or contextlib.nullcontext():
            yield

    def measure(
        self, tape: Tape, given: Sequence[Tensor], segment: Segment, nodes: list[Node], start: int
    ) -> None:
        """Takes in the steps from `start` to the end of `segment`, whose nodes those are."""
        state, saved = segment.state.tensors, saved_storages(nodes)
        if start == 0:
            self._given = {storage_of(tensor): version(tensor) for tensor in given}
            self._old.update(map(storage_of, [*tape.loop.xs, *tape.ambient.tensors.values()]))
        kinds = {item.device.type for item in (*state, *saved)} - {"cpu"}
        self._device = min(kinds, default=self._device)
        if start == 1:  # what both steps saved was there before them
            again = sum(self._first_saved.get(storage, 0) for storage in saved - _storages(state))
            self.costs = dataclasses.replace(self.costs, step=max(1, self.costs.step - again))
        new = [s for s in saved if s not in self._old and s.device.type == self._device]
        if start == 0:
            new = [storage for storage in new if storage not in self._given]
            self._first_saved.update({storage: storage.nbytes() for storage in new})
        self._old.update(saved)
        count = segment.stop - start
        self.saved_bytes = -(-sum(storage.nbytes() for storage in new) // count)
        step = self.saved_bytes
        if self._device == "cpu":
            step += -(-(NODE_BYTES * len(nodes) + TENSOR_BYTES * len(new)) // count)
        if start < _WATCHED_STEPS or step > self.costs.step:
            self._flight = max(self._flight, gradients_in_flight(nodes, _is_leaf) // count)
        if self._allocations is not None:
            made = self._allocations.peaks.get(self._device, 0)
            self._temporaries = max(self._temporaries, made - self.saved_bytes)
        self.costs = self.costs.widened(self._costs(tape, state, max(1, step)))
        self._plan(tape, segment, start)

    def _costs(self, tape: Tape, state: Sequence[Tensor], step: int) -> Costs:
        here = [tensor for tensor in state if tensor.device.type == self._device]
        tier = tape.checkpoints.tier
        leaving = nbytes(t for t in here if tier.offloads(t))
        riding = nbytes(
            t for t in here if not tier.offloads(t) and self._given.get(storage_of(t)) == version(t)
        )
        working = nbytes(here)
        stored = working - leaving - riding
        captured = [t for t in tape.captures.known() if t.device.type == self._device]
        sizes = [dense_part(t).numel() * max(4, t.element_size()) for t in captured]
        # The sums, a block's own sums, and one more term of the largest.
        gradients = 2 * sum(sizes) + max(sizes, default=0)
        gradients += nbytes(t for t in here if t.requires_grad)
        fixed = working + riding + tier.in_flight * leaving + gradients
        fixed += max(self._flight, self._temporaries)
        if self._device == "cpu":
            stored += tape.ambient.nbytes + TENSOR_BYTES * (len(state) + 3)
            fixed += tape.jumps.nbytes
        return Costs(stored, step, fixed)

    def _plan(self, tape: Tape, segment: Segment, start: int) -> None:
        costs, settled = self.costs, start >= _WATCHED_STEPS
        if settled and self._planned.covers(costs):
            return
        if costs.least > self.limit:
            if start > 0:
                where = f" for step {start}, as the steps have grown" if settled else ""
                raise CheckpointError(too_small(self.limit, costs, where))
            self.schedule = Uniform(2, 2)  # one more step shows which tensors were there anyway
            return
        earlier = (len(tape.checkpoints) * self._planned.state, self._planned.step)
        held = (
            earlier[0] + earlier[1] * (start - segment.start) + costs.step * (segment.stop - start)
        )
        if settled and held > self.limit:
            warnings.warn(
                f"step {start} was much larger than those before it and took the loop over its "
                f"memory_budget, to about {format_bytes(held)}. The rest is planned for its size.",
                stacklevel=2,
            )
        roomy = self._planned.widened(costs, _HEADROOM) if settled else costs
        planned = roomy if roomy.least <= self.limit else costs
        if planned != self._planned:
            self._planned, self.schedule = planned, planned.schedule(self.limit, self._length)

    def finish(self) -> None:
        self._given.clear()
        if self.costs.least > self.limit:
            raise CheckpointError(too_small(self.limit, self.costs))


def _is_leaf(node: Node) -> bool:
    return type(node) is AccumulateGrad


def _storages(tensors: Iterable[Tensor]) -> set[Storage]:
    return set(map(storage_of, tensors))
