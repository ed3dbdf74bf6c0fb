"""Calls the kernels for a range of steps, as one autograd node."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._tensors import resolved
from .._torch.graph import is_wanted, take_saved
from .._torch.objects import is_batched, without_autocast
from .._tree import flatten
from . import opaque
from .in_place import with_copies
from .kernels import Flags, Kernels
from .program import Binding
from .specs import conform
from .stepper import as_stack


class KernelCalls(NamedTuple):
    """The steps of one call of a compiled block. They run in windows of those `sizes`.

    Its inputs are the carried tensors, the xs with the steps first, and the shared tensors.
    """

    kernels: Kernels
    sizes: list[int]
    binding: Binding
    room: int  # This limits the bytes that backward keeps for the steps that it takes together.

    def forward(self, inputs: Sequence[Tensor], saved: list[Any] | None = None) -> list[Tensor]:
        """Returns the carried tensors and the ys.

        Appends to `saved` what backward needs: the shared tensors, and each window's columns.
        """
        kernels, program, draws = self.kernels, self.kernels.program, self.binding.draws
        first, last = len(program.carried), len(program.carried) + len(program.xs)
        carried = with_copies(inputs[:first], kernels.forward.updated)
        shared, kept, ys = inputs[last:], kernels.ys, []
        windows = [x.split_with_sizes(self.sizes) for x in inputs[first:last]]
        if saved is not None:
            saved.append([shared[index] for index in kernels.halves.saved_shared])
            kept = kept + kernels.halves.saved
        with opaque.calling(self.binding.opaques):
            for size, *xs in zip(self.sizes, *windows):
                noise = [draw.make() for draw in draws * size]
                xs += [noise[index :: len(draws)] for index in range(len(draws))]
                carried, columns = kernels.forward.run(carried, xs, shared, size, kept)
                ys.append(list(map(as_stack, columns[: len(program.ys)])))
                if saved is not None:
                    saved.append(columns[len(program.ys) :])
                del noise, xs, columns
        # A kernel may return a view, or one tensor for results that are equal.
        taken, owned = {tensor.untyped_storage() for tensor in inputs}, []
        for tensor in carried:
            storage = tensor.untyped_storage()
            is_own = storage not in taken and storage.nbytes() == tensor.nbytes
            owned.append(tensor if is_own else tensor.clone())
            taken.add(storage)
        return [*owned, *map(torch.cat, zip(*ys))]

    def backward(
        self, saved: list[Any], grads: Sequence[Any], wanted: Flags
    ) -> list[Tensor | None]:
        """The gradients of the `wanted` inputs. It takes each window out of `saved` as it goes."""
        (kernels, sizes, binding, room), program = self, self.kernels.program
        like = next((grad for grad in grads if grad is not None and is_batched(grad)), None)
        if like is None:
            grads = [None if grad is None else resolved(grad.to_dense()) for grad in grads]
        first = len(program.carried)
        carried, stop = list(grads[:first]), sum(sizes)
        totals: dict[int, Tensor] = {}  # Of the xs and the shared tensors, by the input's index.
        with without_autocast(), opaque.calling(binding.opaques):
            for size in reversed(sizes):
                columns = saved.pop()
                while size:
                    cotangents = (*carried, *grads[first:])
                    backward = kernels.backward(tuple(c is not None for c in cotangents), wanted)
                    most = max(1, room // backward.stepper.kept_bytes)
                    count = math.ceil(size / math.ceil(size / most)) if backward.repeats else 1
                    steps = slice(stop - count, stop)
                    given = [conform(cotangents[i], spec) for i, spec in backward.carried]
                    xs = [column[size - count : size] for column in columns]
                    xs += [conform(grads[i][steps], s.stacked(count)) for i, s in backward.ys]
                    results = backward.run(given, xs, saved[0], count, totals, like)
                    carried = [results.pop(index, None) for index in range(first)]
                    for index, grad in results.items():
                        if index not in totals:
                            totals[index] = grad.new_zeros((sum(sizes), *grad.shape[1:]))
                        totals[index][steps] = grad
                    size, stop = size - count, stop - count
                    del xs, results
        # Autograd converts a total in single precision to its tensor's type.
        return [*carried, *map(totals.get, range(first, len(wanted)))]


class KernelNode(Function):
    """Runs the forward kernel for `KernelCalls`, and in backward the backward kernels."""

    @staticmethod
    def forward(ctx: Any, calls: KernelCalls, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.calls, program = calls, calls.kernels.program
        ctx.set_materialize_grads(False)
        saved: list[Any] = []
        outputs = [result.detach() for result in calls.forward(inputs, saved)]
        ctx.structure = (nest := flatten(saved)).structure
        ctx.save_for_backward(*nest.tensors)
        kinds = (*program.following, *program.ys)
        ctx.mark_non_differentiable(*[t for t, kind in zip(outputs, kinds) if not kind.cotangent])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.structure.build(take_saved(ctx))
        ctx.calls.binding.backward_values.check()
        first = len(ctx.calls.kernels.program.carried)
        wanted = (True,) * first + tuple(is_wanted(node) for node, _ in ctx.next_functions[first:])
        return None, *ctx.calls.backward(saved, grads, wanted)
