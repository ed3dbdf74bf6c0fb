"""The one autograd node that represents a whole loop."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._derivatives.higher_order import chained_backward
from .._errors import CheckpointError
from .._torch.compiler import outside_dynamo
from .._torch.exchange import become
from .._torch.graph import is_wanted, retains_graph
from .._torch.subclass_dispatch import subclasses_as_now
from .backward import BackwardPass
from .boundary.entry import anchor
from .boundary.result_hooks import refuse_deferred
from .boundary.tracker import Boundaries
from .gradients import Cotangents, Wanted
from .guards.in_place import LostTensors, OverlappingResults
from .result import ForwardResult
from .scope import next_term
from .terms import LoopTerms
from .unused_inputs import spare_hooks


class LoopNode(Function):
    """Connects a loop's results to its inputs.

    The inputs include the tensors that the body captures, which are known only after the forward
    pass. So the node is made last, and its `forward` only hands out finished values.
    """

    @classmethod
    def attach(
        cls, result: ForwardResult, values: list[Tensor], boundaries: Boundaries
    ) -> Sequence[Tensor]:
        # This skips `cls.apply`, to which the public subclasses give signatures of their own.
        outputs = list(super().apply(result, values, *result.inputs.tensors(), anchor()))
        numbers = {index: number for number, index in enumerate(result.outputs.state)}
        become(outputs, {numbers[i]: t for i, t in boundaries.objects.items() if i in numbers})
        if (node := outputs[0].grad_fn) is not None:
            boundaries.escaped.finish(result.foreign_nodes, node)
            node.lost = LostTensors(boundaries.initial.lost())
            joined = [result.outputs.state.index(index) for index in boundaries.joined]
            node.overlaps = OverlappingResults(outputs, boundaries.initial.unwritten(), joined)
        return outputs

    @staticmethod
    def forward(
        ctx: Any, result: ForwardResult, values: list[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.result, ctx.subclasses = result, subclasses_as_now()
        ctx.result_hooks = None  # `Boundaries.hand_back` sets this.
        # A tensor that is captured and carried too may be one input, or two. The last input is
        # always a leaf, so it makes no difference either if a replay has a proxy in the state.
        ctx.inputs_vary = True
        ctx.set_materialize_grads(False)
        ctx.terms = LoopTerms(next_term() if result.has_surrogate else None)
        return tuple(value.detach() for value in values)

    @staticmethod
    @outside_dynamo
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        result: ForwardResult | None = ctx.result
        if result is None:
            raise CheckpointError(
                "Trying to backward through the graph a second time: the first backward freed the "
                "loop's stored states. Give it retain_graph=True."
            )
        ctx.overlaps.check(ctx, grads)
        nodes = [node for node, _ in ctx.next_functions]
        flags = list(map(is_wanted, nodes))
        # An enclosing region may replay the loop to rebuild its stored states, so that comes first.
        result.checkpoints.take_back()
        try:
            with ctx.subclasses(), result.replay.state.backward_pass():
                input_grads = _differentiate(ctx, result, grads, flags)
        except BaseException:
            # The initial state's own file may be what failed, and that error is raised already.
            with contextlib.suppress(CheckpointError):
                result.checkpoints.close(keep_start=True)
            raise
        inputs = result.inputs.originals()
        used = {id(t) for t, grad in zip(inputs, input_grads) if grad is not None and t is not None}
        unused = [i for i, g in enumerate(input_grads) if g is None and id(inputs[i]) not in used]
        spare_hooks([inputs[i] for i in unused], [nodes[i] for i in unused if flags[i]])
        result.checkpoints.close(keep_start=retains_graph())
        if not retains_graph():
            ctx.result = ctx.watch = ctx.escaped = None
        return None, None, *input_grads, None


def _differentiate(
    ctx: Any, result: ForwardResult, grads: Sequence[Tensor | None], flags: Sequence[bool]
) -> list[Tensor | None]:
    cotangents, wanted = Cotangents.of(result.outputs, grads), Wanted(result.inputs, flags)
    if not (cotangents.state or cotangents.ys):
        return wanted.arrange({}, {}, {})
    result.check_replayable()
    ctx.lost.check()
    hooks = ctx.result_hooks.deferred(cotangents)
    # Grad mode means that the caller gave `create_graph=True`.
    if torch.is_grad_enabled() or (result.has_surrogate and ctx.terms.may_repeat):
        result.retained.refuse_if_any()
        ctx.escaped.check()
        refuse_deferred(hooks)
        input_grads = chained_backward(result, cotangents, wanted, ctx.terms, ctx.result_hooks)
    else:
        with torch.inference_mode(False), torch.no_grad():  # A replay has to build a graph.
            backward = BackwardPass(result, cotangents, wanted, hooks)
            ctx.escaped.check(backward.tail)
            input_grads = backward.run()
    return input_grads
