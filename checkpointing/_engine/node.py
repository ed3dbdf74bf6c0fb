"""The one autograd node that stands for a whole loop."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CheckpointError
from .._internals.graph import is_wanted, retains_graph
from .backward import BackwardPass
from .cut import anchor
from .gradients import Cotangents, Wanted
from .higher_order import differentiable_backward
from .hooks import spare_hooks
from .tape import Tape


class LoopNode(Function):
    """Made after the first pass, when the inputs are known. `forward` only hands out results."""

    @classmethod
    def attach(cls, tape: Tape, results: list[Tensor]) -> Sequence[Tensor]:
        inputs = [*tape.handles.values(), *(tape.loop.xs[index] for index in tape.x_inputs)]
        inputs += tape.captures.tensors.values()
        # Subclasses give `apply` a signature of their own.
        _, *outputs = super().apply(tape, results, *(inputs or [anchor()]))
        return outputs

    @staticmethod
    def forward(ctx: Any, tape: Tape, results: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.tape = tape
        ctx.set_materialize_grads(False)
        token = torch.zeros((), device="cpu")  # lets a second derivative find this node
        ctx.save_for_backward(token)
        return token, *(result.detach() for result in results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        tape: Tape | None = ctx.tape
        if tape is None:
            raise CheckpointError(
                "Trying to backward through the graph a second time: the first backward freed the "
                "loop's stored states. Give it retain_graph=True."
            )
        nodes = [node for node, _ in ctx.next_functions]
        live = tape.ambient.save(live=True)
        try:
            with tape.ambient.trainable_as_before():
                results = _differentiate(ctx, tape, grads, [is_wanted(node) for node in nodes])
        except BaseException:
            tape.ambient.load(live)
            tape.tail = None
            with contextlib.suppress(CheckpointError):  # the file of state 0 may be the fault
                tape.checkpoints.close(keep_start=True)
            raise
        inputs = [ref() for ref, _ in tape.given] + [tape.loop.xs[i] for i in tape.x_inputs]
        inputs += tape.captures.tensors.values()
        unused = [index for index, grad in enumerate(results) if grad is None]
        spare_hooks([inputs[i] for i in unused], [nodes[i] for i in unused if is_wanted(nodes[i])])
        tape.tail = None
        tape.checkpoints.close(keep_start=retains_graph())
        if not retains_graph():
            ctx.tape = None
        return None, None, *(results or [None])


def _differentiate(
    ctx: Any, tape: Tape, grads: Sequence[Tensor | None], flags: Sequence[bool]
) -> list[Tensor | None]:
    token, *grads = grads
    cotangents = Cotangents.of(tape, grads if token is None else _or_zeros(grads, ctx.kinds))
    wanted, create_graph = Wanted(tape, flags), torch.is_grad_enabled()
    if not (cotangents.state or cotangents.ys):
        return wanted.arrange({}, {}, {})
    tape.check_replayable()
    if create_graph:
        ctx.kinds = [g if g is None else (g.shape, g.dtype, g.device) for g in grads]
        results = differentiable_backward(tape, cotangents, wanted, *ctx.saved_tensors)
    else:
        with torch.inference_mode(False), torch.no_grad():  # a replay needs its graph
            results = BackwardPass(tape, cotangents, wanted).run()
    captured = zip(reversed(tape.captures.tensors.values()), results[::-1], flags[::-1])
    tape.check_unused([tensor for tensor, grad, flag in captured if flag and grad is None])
    return results


def _or_zeros(grads: Sequence[Tensor | None], kinds: Sequence[Any]) -> list[Tensor | None]:
    return [
        torch.zeros(kind[0], dtype=kind[1], device=kind[2]) if grad is None and kind else grad
        for grad, kind in zip(grads, kinds)
    ]
