"""Runs a loop: checkpointed where there is a graph to save, and plainly where there is none."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._internals.objects import active_transform
from .._schedules import Schedule
from .budget import Budget
from .first_pass import FirstPass
from .loop import Loop
from .node import LoopNode

_PLAIN_RUN = 64  # steps between updates of the progress bar


def run(
    loop: Loop, init: Any, plan: Schedule | Budget | None, node: type[LoopNode] = LoopNode
) -> tuple[Any, Any]:
    """Returns the final state and the stacked `ys`. Without a `plan`, it is the plain loop."""
    if plan is None or not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        carry, ys = _plain(loop, init)
    elif (transform := active_transform()) is not None:
        raise CheckpointError(
            f"a checkpointed loop cannot run under {transform}. Use torch.autograd.grad around the "
            "loop, move the transform into the body, or run the plain loop with block_size=0."
        )
    else:
        carry, ys = _checkpointed(loop, init, plan, node)
    structure = loop.steps.outputs
    return carry, None if structure is None else structure.build(ys)


def _plain(loop: Loop, carry: Any) -> tuple[Any, list[Tensor]]:
    steps, axis = loop.steps.eager, loop.axis
    pieces = []
    with loop.progress("forward", None if loop.condition else axis.length) as advance_bar:
        if loop.condition is not None:
            for step in itertools.islice(itertools.count(), axis.length):
                if not loop.condition(carry):
                    break
                carry, _ = steps.run(carry, [], step, step + 1)
                advance_bar(1)
            return carry, []
        # Split once: the backward of each `narrow` would fill a gradient as large as all of `xs`.
        assert axis.length is not None
        starts = range(0, axis.length, _PLAIN_RUN)
        sizes = [min(_PLAIN_RUN, axis.length - start) for start in starts]
        windows = [axis.divide(x, sizes) for x in loop.xs]
        for number, (start, size) in enumerate(zip(starts, sizes)):
            carry, ys = steps.run(carry, [x[number] for x in windows], start, start + size)
            pieces.append(ys)
            advance_bar(size)
    return carry, [axis.unite(leaf) for leaf in zip(*pieces)]


def _checkpointed(
    loop: Loop, init: Any, plan: Schedule | Budget, node: type[LoopNode]
) -> tuple[Any, list[Tensor]]:
    first = FirstPass(loop, init, plan)
    state = first.run()
    tape, ys = first.tape, first.outputs.ys
    untouched = first.given.untouched()
    tensors = [untouched.get(place, tensor) for place, tensor in enumerate(state.tensors)]
    tape.state_outputs = [
        i for i, t in enumerate(tensors) if t.requires_grad and i not in untouched
    ]
    tape.y_outputs = sorted(first.outputs.differentiable)
    if results := [tensors[i] for i in tape.state_outputs] + [ys[i] for i in tape.y_outputs]:
        attached = iter(node.attach(tape, results))
        for index, tensor in zip(tape.state_outputs, attached):
            tensors[index] = tensor
        for index, tensor in zip(tape.y_outputs, attached):
            ys[index] = tensor
    else:
        tape.checkpoints.close(keep_start=False)
    first.given.write_back(tensors)
    return state.into(first.containers.by_place, tensors), ys
