"""Calls the kernels for a range of steps, as one autograd node."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._loop.gradients import Sum
from .._tensors import resolved
from .._torch.graph import is_wanted, take_saved
from .._torch.objects import is_batched, without_autocast
from . import opaque
from .kernels import Chunk
from .program import Binding, Program
from .specs import conform


class KernelCalls(NamedTuple):
    """The chunks that make up one call of a compiled block.

    Its inputs are the carried tensors, the xs with the steps first, and the shared tensors.
    """

    program: Program
    chunks: list[Chunk]
    binding: Binding

    def forward(self, inputs: Sequence[Tensor], saved: list[Tensor] | None = None) -> list[Tensor]:
        """Returns the carried tensors and the ys. Appends to `saved` what backward needs."""
        program, sizes = self.program, [chunk.count for chunk in self.chunks]
        first, last = len(program.carried), len(program.carried) + len(program.xs)
        carried, shared, ys = inputs[:first], inputs[last:], []
        windows = [x.split_with_sizes(sizes) for x in inputs[first:last]]
        draws = [draw.make for draw in self.binding.draws]
        with opaque.calling(self.binding.opaques):
            for chunk, *xs in zip(self.chunks, *windows):
                given = (*carried, *xs, *shared, *[draw() for draw in draws * chunk.count])
                results = chunk.forward(*given)
                if saved is not None:
                    saved += map((*given, *results).__getitem__, chunk.sources)
                carried = results[:first]
                ys.append(results[first : first + len(program.ys)])
                del given, results
        # The compiler returns one tensor for results that are equal.
        owners = set({t.untyped_storage(): index for index, t in enumerate(carried)}.values())
        carried = [t if index in owners else t.clone() for index, t in enumerate(carried)]
        return [*carried, *map(torch.cat, zip(*ys))]


class KernelNode(Function):
    """Runs the forward kernels of `KernelCalls`, and in backward their backward kernels."""

    @staticmethod
    def forward(ctx: Any, calls: KernelCalls, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.calls, program = calls, calls.program
        ctx.set_materialize_grads(False)
        saved: list[Tensor] = []
        outputs = [result.detach() for result in calls.forward(inputs, saved)]
        ctx.save_for_backward(*saved)
        kinds = (*program.following, *program.ys)
        ctx.mark_non_differentiable(*[t for t, kind in zip(outputs, kinds) if not kind.cotangent])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        (program, chunks, binding), saved = ctx.calls, take_saved(ctx)
        sizes = [chunk.count for chunk in chunks]
        binding.backward_values.check()
        batched = any(grad is not None and is_batched(grad) for grad in grads)
        if not batched:
            grads = tuple([None if grad is None else resolved(grad.to_dense()) for grad in grads])
        first, last = len(program.carried), len(program.carried) + len(program.xs)
        wanted = (True,) * first + tuple(is_wanted(node) for node, _ in ctx.next_functions[first:])
        carried, stop = list(grads[:first]), sum(sizes)
        ys = [None if y is None else y.split_with_sizes(sizes) for y in grads[first:]]
        x_grads: dict[int, Tensor] = {}  # This is keyed by the index of the input.
        sums = [Sum() for _ in wanted[last:]]
        with without_autocast(), opaque.calling(binding.opaques):
            for number, (chunk, size) in reversed(list(enumerate(zip(chunks, sizes)))):
                cotangents = carried + [None if y is None else y[number] for y in ys]
                present = tuple([cotangent is not None for cotangent in cotangents])
                fused, unfused, cotangent_inputs, indices = chunk.backward(present, wanted)
                kernel = unfused if batched else fused
                given = [conform(cotangents[index], spec) for index, spec in cotangent_inputs]
                kept = len(saved) - len(chunk.sources)
                results = kernel(*saved[kept:], *given) if indices else ()
                del saved[kept:]
                carried = [None] * first
                for index, grad in zip(indices, results):
                    if index < first:
                        carried[index] = grad
                    elif index < last:
                        if index not in x_grads:
                            x_grads[index] = grad.new_zeros((sum(sizes), *grad.shape[1:]))
                        x_grads[index][stop - size : stop] = grad
                    else:
                        sums[index - last].add(grad)
                stop -= size
        totals = [total.result() for total in sums]
        return None, *carried, *map(x_grads.get, range(first, last)), *totals
