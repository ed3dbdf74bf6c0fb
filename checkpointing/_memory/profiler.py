"""Profiles a step: repeats short trials of it, and takes the median of each figure."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._errors import CheckpointError
from .._loop.axis import Axis
from .._loop.loop import Loop, Settings
from .._loop.static import FIRST_STEPS
from .._tensors import nbytes
from .._tree import Nest
from .._tree.objects import nearest
from .report import Leaf, Overheads, Profile
from .sandbox import copy_of, sandbox
from .trial import TimedBlock, Times, Trial, clock

# Small steps are timed several in a row, as a loop runs them.
_FEWEST_TIMED, _MOST_TIMED, _TIMED_BYTES = 2, 8, 1 << 23
_SECONDS, _MOST_ROUNDS = 0.5, 15


def measure_step(
    body: Callable[..., Any],
    step_fn: Callable[[Any, Any], Any],
    state: Nest,
    xs: Nest,
    dim: int,
    settings: Settings,
) -> Profile:
    """`body` is the user's function, and `step_fn` is that function in the form of a scan step."""

    def trial(timed: int) -> Trial:
        block = TimedBlock(step_fn, xs.structure, Axis(FIRST_STEPS + timed, dim))
        slices = [_first_slices(x, block.axis) for x in xs.tensors]
        return Trial(Loop(body, block, slices, settings, is_trial=True), block, copy_of(state))

    with sandbox(body, state, settings.preserve):
        try:
            with trial(_FEWEST_TIMED) as warm_up:
                warm_up.times()
        except CheckpointError:  # A step whose replay differs can still be measured.
            settings = dataclasses.replace(settings, verify=False)
            with trial(_FEWEST_TIMED) as warm_up:
                warm_up.times()
        costs = warm_up.meter.costs
        most = min([_MOST_TIMED, *(x.shape[dim] - FIRST_STEPS for x in xs.tensors)])
        timed = max(_FEWEST_TIMED, min(most, _TIMED_BYTES // costs.step))
        rounds: list[Times] = []
        graphs, deadline = [], clock() + _SECONDS
        while not rounds or (clock() < deadline and len(rounds) < _MOST_ROUNDS):
            with trial(timed) as attempt:
                rounds.append(attempt.times())
                graphs.append(attempt.nodes())

    times = Times(*map(statistics.median, zip(*rounds)))
    alike = [graph for graph in graphs if len(graph) == len(graphs[0])]
    nodes = tuple(
        rows[0]._replace(seconds=statistics.median(row.seconds for row in rows))
        for rows in zip(*alike)
    )
    return Profile(
        times.forward,
        times.backward,
        times.accumulate,
        warm_up.state_bytes,
        sum(node.saved_bytes for node in nodes),
        _leaves(body, attempt.captured),
        nodes,
        costs,
        Overheads(times.measuring, times.boundary, times.recording),
    )


def _first_slices(x: Tensor, axis: Axis) -> Tensor:
    """A copy of the first `axis.length` slices of `x`. They repeat if `x` has fewer."""
    assert axis.length is not None
    slices = [x.detach().select(axis.dim, i % x.shape[axis.dim]) for i in range(axis.length)]
    return axis.join(slices).requires_grad_(x.requires_grad)


def _leaves(body: Callable[..., Any], captured: list[Tensor]) -> tuple[Leaf, ...]:
    """Names the captured tensors as the body knows them, nearest first."""
    unnamed, named = {id(tensor): tensor for tensor in captured}, []
    for found in nearest([body]):
        if id(found.item) in unnamed:
            named.append((found.path, unnamed.pop(id(found.item))))
    named += [(None, tensor) for tensor in unnamed.values()]
    return tuple(Leaf(name, tuple(tensor.shape), nbytes([tensor])) for name, tensor in named)
