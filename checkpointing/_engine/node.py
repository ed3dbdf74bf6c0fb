"""The one autograd node that stands for a whole loop."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CheckpointError
from .._internals import after_backward, is_wanted, retains_graph, tensor_hooks
from .backward import BackwardPass
from .cut import anchor
from .gradients import Cotangents, Wanted
from .higher_order import differentiable_backward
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
        cotangents = Cotangents.of(tape, grads[1:])
        if grads[0] is not None:
            cotangents = Cotangents.of(tape, _or_zeros(grads[1:], ctx.differentiated))
        wanted = Wanted(tape, [is_wanted(node) for node, _ in ctx.next_functions])
        live = tape.ambient.save(live=True)
        try:
            if not (cotangents.state or cotangents.ys):
                results = wanted.arrange({}, {}, {})
            elif torch.is_grad_enabled():
                tape.check_replayable()
                ctx.differentiated = [
                    g if g is None else (g.shape, g.dtype, g.device) for g in grads[1:]
                ]
                results = differentiable_backward(tape, cotangents, wanted, *ctx.saved_tensors)
            else:
                tape.check_replayable()
                results = BackwardPass(tape, cotangents, wanted).run()
        except BaseException:
            tape.ambient.load(live)
            tape.tail = None
            with contextlib.suppress(CheckpointError):  # the file of state 0 may be the fault
                tape.checkpoints.close(keep_start=True)
            raise
        inputs = [ref() for ref, _ in tape.given] + [tape.loop.xs[i] for i in tape.x_inputs]
        inputs += tape.captures.tensors.values()
        _spare_hooks(t for t, grad in zip(inputs, results) if t is not None and grad is None)
        tape.tail = None
        tape.checkpoints.close(keep_start=retains_graph())
        if not retains_graph():
            ctx.tape = None
        return None, None, *(results or [None])


def _or_zeros(grads: Sequence[Tensor | None], kinds: Sequence[Any]) -> list[Tensor | None]:
    return [
        torch.zeros(kind[0], dtype=kind[1], device=kind[2]) if grad is None and kind else grad
        for grad, kind in zip(grads, kinds)
    ]


def _spare_hooks(unused: Iterable[Tensor]) -> None:
    """Autograd calls the hooks of an input without a gradient, with None. The plain loop's graph
    would not have reached them."""
    for tensor in unused:
        hooks = tensor_hooks(tensor)
        for key, hook in list(hooks.items()):
            hooks[key] = functools.partial(_unless_none, hook)
            after_backward(functools.partial(_put_back, hooks, key))


def _unless_none(hook: Callable[[Tensor], Any], grad: Tensor | None) -> Any:
    return None if grad is None else hook(grad)


def _put_back(hooks: dict[int, Any], key: int) -> None:
    while isinstance(current := hooks.get(key), functools.partial) and current.func is _unless_none:
        hooks[key] = current.args[0]
