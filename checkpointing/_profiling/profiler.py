"""`profile`: repeats short trials of a step, and takes the median of each figure."""

import dataclasses
import inspect
import os
import statistics
from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import nn

from .._engine import Loop
from .._engine.meter import FIRST_STEPS
from .._errors import CheckpointError
from .._internals.objects import active_transform
from .._launch import WORTH_WATCHING, make_loop, sequence_of
from .._options import Settings, integer, require_callable, settings_of
from .._state import Nest, flatten
from .._steps import Axis
from .._tensors import nbytes
from .names import tensor_names
from .report import Leaf, Overheads, Profile
from .sandbox import copy_of, sandbox
from .trial import Times, Trial, clock, skim_seconds

# Small steps are timed several in a row, as a loop runs them.
_FEWEST_TIMED, _MOST_TIMED, _TIMED_BYTES = 2, 8, 1 << 23
_SECONDS, _MOST_ROUNDS = 0.5, 15
_STATIC_SEARCH = 5  # steps after the first few, within which static steps are found to be so


def profile(
    step_fn: Callable[..., Any],
    init: Any,
    xs: Any = None,
    *,
    dim: int = 0,
    offload: Literal["cpu", "disk"] | os.PathLike[str] | None = "cpu",
    preserve: Iterable[Any] = (),
) -> Profile:
    """Measures the time and memory of one step, once the first few are past. Print the result.

    Up to eleven steps run from a copy of `init`, several times over, with `is_recomputing()` true.
    Random streams, buffers and `.grad` are left as they were, and the hooks of captured tensors do
    not fire. An accelerator is synchronised.

    Args:
        step_fn: A step of `scan`. Without `xs`, a function that can be called with one argument is
            taken for the `body_fn` of `gradient_checkpointing` or `while_loop`.
        init: The first state.
        xs: As for `scan`. Only the first slices are used, in turn if there are few.
        dim: Where the steps lie in `xs`.
        offload: As the loop will be given it. It decides what a stored state costs.
        preserve: As the loop will be given it.

    Returns:
        An object with `forward_seconds`, `backward_seconds`, `accumulate_seconds`, `state_bytes`,
        `saved_bytes`, `leaves` (the captured tensors that receive gradients: `name`, `shape`,
        `nbytes`) and `nodes` (in backward's order: `name`, `shape`, `seconds`, `saved_bytes`).
    """
    require_callable(step_fn, "step_fn")
    dim = integer(dim, "dim")
    if torch.is_inference_mode_enabled() or active_transform() is not None:
        raise CheckpointError(
            "profile needs ordinary autograd. Call it outside inference mode, torch.func "
            "transforms and forward-mode differentiation."
        )
    settings = settings_of({"offload": offload, "preserve": preserve})
    state, inputs = flatten(init), _inputs(xs, dim)

    def trial(timed: int) -> Trial:
        axis = Axis(FIRST_STEPS + timed, dim)
        return Trial(_short_loop(step_fn, inputs, axis, settings), copy_of(state))

    with sandbox(step_fn, state, settings.preserve):
        with trial(_FEWEST_TIMED) as survey:
            survey.times()  # warms up
        costs = survey.meter.costs
        most = min([_MOST_TIMED, *(x.shape[dim] - FIRST_STEPS for x in inputs.tensors)])
        timed = max(_FEWEST_TIMED, min(most, _TIMED_BYTES // costs.step))
        rounds: list[Times] = []
        graphs, deadline = [], clock() + _SECONDS
        while not rounds or (clock() < deadline and len(rounds) < _MOST_ROUNDS):
            with trial(timed) as attempt:
                rounds.append(attempt.times())
                graphs.append(attempt.nodes())
        axis = Axis(FIRST_STEPS + max(timed, _STATIC_SEARCH), dim)
        beginning = _short_loop(step_fn, inputs, axis, settings, as_if=WORTH_WATCHING)
        skim = skim_seconds(beginning, copy_of(state), len(rounds))

    times = Times(*map(statistics.median, zip(*rounds)))
    alike = [graph for graph in graphs if len(graph) == len(graphs[0])]
    nodes = tuple(
        rows[0]._replace(seconds=statistics.median(row.seconds for row in rows))
        for rows in zip(*alike)
    )
    names = tensor_names(step_fn)
    order = {key: place for place, key in enumerate(names)}
    captured = sorted(attempt.captured, key=lambda tensor: order.get(id(tensor), len(order)))
    return Profile(
        times.forward,
        times.backward,
        times.accumulate,
        survey.state_bytes,
        sum(node.saved_bytes for node in nodes),
        tuple(Leaf(names.get(id(t)), tuple(t.shape), nbytes([t])) for t in captured),
        nodes,
        costs,
        Overheads(
            max(0.0, times.first - times.forward - times.cutting), times.cutting, times.block
        ),
        skim,
    )


def _inputs(xs: Any, dim: int) -> Nest:
    if xs is None:
        return flatten(None)
    nest, length = sequence_of(xs, None, dim)
    if length == 0:
        raise ValueError(f"xs must hold at least one step along dim={dim}")
    return nest


def _short_loop(
    step_fn: Callable[..., Any], xs: Nest, axis: Axis, settings: Settings, as_if: int = 0
) -> Loop:
    """The beginning of a loop. Its steps run as those of a loop of length `as_if` would."""
    assert axis.length is not None
    slices = [
        axis.join(
            [x.detach().select(axis.dim, i % x.shape[axis.dim]) for i in range(axis.length)]
        ).requires_grad_(x.requires_grad)
        for x in xs.tensors
    ]
    is_body = not xs.tensors and _takes_one_argument(step_fn)
    step = (lambda state, _: (step_fn(state), None)) if is_body else step_fn
    loop = make_loop(step_fn, step, xs._replace(tensors=slices), Axis(as_if, axis.dim), settings)
    return dataclasses.replace(loop, axis=axis)


def _takes_one_argument(fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).bind(None)
    except TypeError:
        return False
    except ValueError:  # a builtin, such as `torch.sin`
        pass
    return True
