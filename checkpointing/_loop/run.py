"""Runs a loop: with checkpoints if there is a graph to save memory on, and otherwise plainly."""

import itertools
from typing import Any

import torch
from torch import Tensor

from .._derivatives.transformed import TransformedPass
from .._errors import CheckpointError, warn
from .._torch.functorch import has_dual_level_of_its_own, has_graph, transforms
from .._torch.graph import Node
from .._torch.objects import is_capturing_a_graph, is_under_torch_func
from .._tree import tensors_in
from .boundary.listed import Listed
from .boundary.readers import refuse_partial_listed
from .forward import ForwardPass
from .in_region import LoopInRegion
from .loop import Loop
from .node import LoopNode
from .planner import Planner

_STEPS_PER_PLAIN_CALL = 64  # The progress bar is updated between calls.


def run(
    loop: Loop, init: Any, planner: Planner | None, node: type[LoopNode] = LoopNode
) -> tuple[Any, Any]:
    """Returns the final state and the stacked `ys`. Without a `planner`, it is the plain loop."""
    if planner is None or not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        carry, ys = _plain(loop, init)
    elif torch.jit.is_tracing():
        warn(
            "torch.jit.trace records the plain loop, so the traced code saves no memory. Trace the "
            "step, and call it in the loop."
        )
        carry, ys = _plain(loop, init)
    elif is_capturing_a_graph():
        raise CheckpointError(
            "a checkpointed loop cannot run inside a CUDA graph capture, since it reads generators "
            'and waits for the device. Give the loop compile="cuda-graphs" and leave out the '
            "capture, or run the plain loop with block_size=0."
        )
    elif (reason := _unsupported_transform()) is not None:
        carry, ys = _plain(loop, init)
        if any(map(has_graph, (*tensors_in(carry), *ys))):
            warn(f"this loop saves no memory under {reason}.")
    elif is_under_torch_func():
        carry, ys = TransformedPass(loop).run(init)
    else:
        carry, ys = _checkpointed(loop, init, planner, node)
    return carry, loop.block.stacker.build(ys)


def _unsupported_transform() -> str | None:
    if "Functionalize" in transforms():
        return "torch.func.functionalize, which takes no autograd Function"
    if has_dual_level_of_its_own():
        return "forward_ad.dual_level. Use torch.func.jvp, or torch.no_grad if no backward follows"
    return None


def _checkpointed(
    loop: Loop, init: Any, planner: Planner, node: type[LoopNode]
) -> tuple[Any, list[Tensor]]:
    in_region, forward = LoopInRegion(init), ForwardPass(loop, init, planner)
    stacker = loop.block.stacker
    listed = stacker.listed = None if stacker.stacks else Listed()
    result, state = forward.run()
    tensors, ys, outputs = list(state.tensors), forward.outputs.ys, result.outputs
    if listed is not None:
        stacker.listed = None
        listed.put_back(ys)
    made: Node = None
    if values := [tensors[i] for i in outputs.state] + [ys[i] for i in outputs.ys]:
        in_region.record(result, state)
        results = node.attach(result, values, forward.boundaries)
        attached, made = iter(results), results[0].grad_fn
        for index, tensor in zip(outputs.state, attached):
            tensors[index] = tensor
        for index, tensor in zip(outputs.ys, attached):
            ys[index] = tensor
    else:
        result.checkpoints.close(keep_start=False)
    carry = forward.hand_back(tensors, outputs, made)
    if listed is not None and made is not None:
        made.escaped.exempt(listed.unread_views())
        own = listed.hand_back(ys, tensors, result.inputs.tensors())
        made.result_hooks.add_listed(made, own, listed.read)
        listed.retain_grads(own)
        refuse_partial_listed(made, listed.read.intersection(own), outputs)
    return carry, ys


def _plain(loop: Loop, carry: Any) -> tuple[Any, list[Tensor]]:
    call, axis = loop.block.run_eagerly, loop.axis
    pieces = []
    with loop.progress_bar("forward", loop.known_length) as advance_bar:
        if loop.condition is not None:
            for step in itertools.islice(itertools.count(), axis.length):
                if not loop.condition(carry):
                    break
                carry, ys = call(carry, [], step, step + 1)
                pieces += [ys] if ys else []
                advance_bar(1)
            return carry, loop.block.stacker.unite(pieces)
        assert axis.length is not None
        starts = range(0, axis.length, _STEPS_PER_PLAIN_CALL)

        def size_at(start: int) -> int:
            return min(_STEPS_PER_PLAIN_CALL, starts.stop - start)

        # Split once: the backward of each `narrow` would fill a gradient as large as all of `xs`.
        windows = [axis.divide(x, list(map(size_at, starts))) for x in loop.xs]
        for number, start in enumerate(starts):
            size = size_at(start)
            carry, ys = call(carry, [x[number] for x in windows], start, start + size)
            pieces += [ys] if ys else []
            advance_bar(size)
    return carry, loop.block.stacker.unite(pieces)
