"""A node that saves only the inputs of a pure function. Each of its derivatives is another one."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad

from .._errors import CheckpointError
from .._torch.functorch import Results, forward_mode_enabled, in_grad_level, in_vmap_level
from .._torch.graph import backpropagate
from .block_graph import BlockGraph

PullBack = Callable[[list[Tensor], Results], Results]  # It takes inputs and cotangents.


@dataclasses.dataclass(frozen=True)
class Call:
    """A pure function of `count` tensors, whose derivatives are taken by `torch.func`.

    The first is a dummy, the *marker*, which every `vmap` around the loop has batched. It forces
    PyTorch to call our batching rule. A `vmap` that has not batched it came later, as in `jacrev`.
    """

    fn: Callable[[list[Tensor]], Results]
    count: int
    has_surrogate: bool
    is_backward: bool = False

    # That of the steps' first run, which is compared with that of the steps of an enclosing loop.
    graph: BlockGraph | None = dataclasses.field(default=None, kw_only=True)

    graph_varies = False  # See `_verify/nodes.py`.

    def attach(self, inputs: Sequence[Tensor]) -> Results:
        """Its results on `inputs`, with a graph that keeps nothing else."""
        return Recomputed.apply(self, *inputs)

    def wanted(self, ctx: Any) -> Sequence[bool]:
        """Which of its inputs the running backward needs a gradient for."""
        return ctx.needs_input_grad[1 : 1 + self.count]

    def vjp(self, wanted: Sequence[bool], present: Sequence[bool]) -> "Call":
        """From the inputs and the cotangents that are `present` to a gradient for each input."""
        pull_back = self._pull_back(wanted)

        def fn(tensors: list[Tensor]) -> Results:
            return pull_back(tensors[: self.count], spread(tensors[self.count :], present))

        return dataclasses.replace(self, fn=fn, count=self.count + sum(present), is_backward=True)

    def _pull_back(self, wanted: Sequence[bool]) -> PullBack:
        """A transform differentiates only the tensors of its own level, so this opens one."""
        if self.is_backward and self.has_surrogate:
            raise CheckpointError(
                "under torch.func, backward cannot differentiate a gradient that includes a "
                "surrogate loss. Return that loss from the step, or carry its sum in the state."
            )

        def pull_back(inputs: list[Tensor], cotangents: Results) -> Results:
            def in_level(tracked: list[Tensor]) -> Results:
                # Like `torch.func.grad`, this builds a graph, as a level further out may need one.
                roots = roots_of(self.fn(tracked), cotangents)
                return gradients(roots, tracked, wanted, create_graph=True)

            return in_grad_level(in_level, inputs, wanted)

        return pull_back

    def jvp(self, present: Sequence[bool]) -> "Call":
        """From the inputs and the tangents that are `present` to a tangent for each result."""

        def fn(tensors: list[Tensor]) -> Results:
            inputs, defined = tensors[: self.count], list[bool]()

            def of_duals(*duals: Tensor) -> list[Tensor]:
                pairs = zip(inputs, spread(duals, present))
                results = self.fn([t if dual is None else dual for t, dual in pairs])
                defined.extend(result is not None for result in results)
                return [result for result in results if result is not None]

            # A dual tensor cannot be made of an expanded one.
            primals = tuple(t.clone() for t in itertools.compress(inputs, present))
            tangents = torch.func.jvp(of_duals, primals, tuple(tensors[self.count :]))[1]
            return spread(tangents, defined)

        return dataclasses.replace(self, fn=fn, count=self.count + sum(present))

    def batched(
        self, dims: Sequence[int | None], size: int, randomness: str, out_dims: list[int | None]
    ) -> "Call":
        """Its results have their batch at `out_dims`. If that is empty, the first run fills it."""

        def fn(tensors: list[Tensor]) -> Results:
            results = in_vmap_level(self.fn, tensors, dims, size, randomness)
            if not out_dims:
                out_dims.extend(dim for _, dim in results)
            return [
                t if t is None or to is None else _with_batch(t, dim, size).movedim(0, to)
                for (t, dim), to in zip(results, out_dims)
            ]

        return dataclasses.replace(self, fn=fn)


class Recomputed(Function):
    """`apply(call, *inputs)` runs `call`. `apply(call, *inputs, *results)` takes known results."""

    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> tuple[Tensor | None, ...]:
        detached = [tensor.detach() for tensor in tensors]
        if len(tensors) > call.count:
            return tuple(detached[call.count :])
        return tuple(None if t is None else t.contiguous().detach() for t in call.fn(detached))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.call, ctx.inputs_vary, ctx.graph_varies = inputs[0], True, inputs[0].graph_varies
        ctx.block_graph = ctx.call.graph
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1 : 1 + ctx.call.count])
        ctx.save_for_forward(*inputs[1 : 1 + ctx.call.count])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        call, needed = ctx.call, ctx.needs_input_grad
        grads: Results = []
        if given := [cotangent for cotangent in cotangents if cotangent is not None]:
            vjp = call.vjp(call.wanted(ctx), [t is not None for t in cotangents])
            grads = vjp.attach([*ctx.saved_tensors, *given])
        return None, *grads, *[None] * (len(needed) - 1 - len(grads))

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        tangents = tangents[: ctx.call.count]
        call = ctx.call.jvp([tangent is not None for tangent in tangents])
        # PyTorch turns forward mode off here, which would lose the tangents of a `jvp` further out.
        with forward_mode_enabled():
            primals = [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]
            return Recomputed.apply(call, *primals, *(t for t in tangents if t is not None))

    @staticmethod
    def vmap(info: Any, in_dims: Any, call: Call, *tensors: Tensor) -> tuple[Any, Any]:
        dims, out_dims = in_dims[1 : 1 + call.count], list(in_dims[1 + call.count :])
        # Under a `vmap` that came after the loop, every member repeats the loop's own draws.
        randomness = "same" if dims[0] is None else info.randomness
        results = Recomputed.apply(
            call.batched(dims, info.batch_size, randomness, out_dims), *tensors
        )
        return results, tuple(out_dims)


def roots_of(results: Results, cotangents: Results) -> list[tuple[Tensor, Tensor]]:
    """The results that a backward starts from, each with its cotangent."""
    pairs = zip(results, cotangents)
    return [
        (t, grad) for t, grad in pairs if t is not None and t.requires_grad and grad is not None
    ]


def gradients(
    roots: list[tuple[Tensor, Tensor]],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    *,
    create_graph: bool,
) -> Results:
    """A gradient for each of `inputs`, or None if it is not wanted or not reached."""
    results, cotangents = [t for t, _ in roots], [grad for _, grad in roots]
    targets = list(itertools.compress(inputs, wanted))
    return spread(backpropagate(results, cotangents, targets, create_graph=create_graph), wanted)


def _with_batch(tensor: Tensor, dim: int | None, size: int) -> Tensor:
    return tensor.expand(size, *tensor.shape) if dim is None else tensor.movedim(dim, 0)


def spread(items: Results, flags: Sequence[bool]) -> list[Tensor | None]:
    """The inverse of `itertools.compress`, with None in the gaps."""
    rest = iter(items)
    return [next(rest) if flag else None for flag in flags]
