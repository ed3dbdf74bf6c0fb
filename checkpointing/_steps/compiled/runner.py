"""Runs steady steps as chunks of compiled kernels, each chunk one autograd node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._internals import is_wanted, without_autocast
from ..._options import Settings
from ..._state import Nest
from ..eager import EagerSteps
from ..purity import PythonWatch, Untraceable
from .graphs import conform, stacked
from .kernels import Chunk, Kernels, describe, kernels_for
from .program import rehearse

_UNROLLS = (8, 4, 2)
_MOST_NODES = 1200  # in a chunk's graphs: compile time grows faster than they do
_MOST_BYTES = 4 << 20  # of a chunk's activations: beyond, a call's overhead no longer matters


class Compiled:
    def __init__(
        self,
        settings: Settings,
        eager: EagerSteps,
        state: Nest,
        xs: Sequence[Tensor],
        step: int,
        watch: PythonWatch,
    ) -> None:
        try:
            program, self._binding = rehearse(eager, state, xs, step, watch)
        except Untraceable:
            raise
        except Exception as error:  # the real step is yet to run, and raises it again if it must
            raise Untraceable(f"could not be traced ({describe(error)})") from error
        self._axis, self._program = eager.axis, program
        self._kernels = kernels_for(program, settings.compile == "cuda-graphs")
        self._unroll = _unroll(self._kernels, settings)

    def run(
        self, state: Nest, xs: Sequence[Tensor], start: int, stop: int, *, keep: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        binding, program, axis = self._binding, self._program, self._axis
        chunks = self._chunks(stop - start)
        tensors = list(state.tensors)
        with torch.set_grad_enabled(keep), without_autocast():
            # What is updated in place at the end goes in as a copy, which backward may then need.
            carried = [
                tensors[i].clone() if i in binding.in_place else tensors[i] for i in binding.moving
            ]
            carried += [buffer.clone() for buffer, _ in binding.buffers]
            carried = [conform(t, entry.layout) for t, entry in zip(carried, program.carried)]
            riders = [conform(tensors[i], e.layout) for i, e in zip(binding.riding, program.shared)]
            shared = [
                tensor if entry.grad and keep else tensor.detach()
                for tensor, entry in zip((*riders, *binding.captured), program.shared)
            ]
            sizes = [chunk.count for chunk in chunks]
            windows = [
                conform(
                    self._in_order(x.movedim(axis.dim, 0)), stacked(e.layout, stop - start)
                ).split(sizes)
                for x, e in zip(xs, program.xs)
            ]
            ys = []
            wanted: list[bool] = []  # found by the first chunk that backward reaches
            for number, chunk in enumerate(chunks):
                noise = [draw.make() for _ in range(chunk.count) for draw in binding.draws]
                inputs = (*carried, *(x[number] for x in windows), *shared, *noise)
                results = _ChunkNode.apply((chunk, wanted), *inputs) if keep else chunk.forward(*inputs)
                carried = results[: len(carried)]
                ys.append(results[len(carried) : chunk.graphs.results])
                del results
            for index, tensor in zip(binding.moving, carried):
                tensors[index] = tensor
            stacks = [self._in_order(torch.cat(leaf)).movedim(0, axis.dim) for leaf in zip(*ys)]
        for index in binding.in_place:
            tensors[index] = state.tensors[index].copy_(tensors[index])
        for (buffer, counted), values in zip(binding.buffers, carried[len(binding.moving) :]):
            (buffer if counted else buffer.data).copy_(values)
        return tensors, stacks

    def _in_order(self, steps_first: Tensor) -> Tensor:
        return steps_first.flip(0) if self._axis.reverse else steps_first

    def _chunks(self, count: int) -> list[Chunk]:
        if count < self._unroll:
            return [self._kernels.single] * count
        chunk = self._kernels.chunk(self._unroll)
        return [chunk] * (count // chunk.count) + [self._kernels.single] * (count % chunk.count)


def _unroll(kernels: Kernels, settings: Settings) -> int:
    room = _MOST_BYTES
    if settings.memory_budget is not None:
        room = min(room, settings.memory_budget // 16)
    elif settings.checkpoints is not None:  # which promises the activations of about one step
        room //= 16
    (results,) = kernels.single.graphs.halves.forward.graph.output_node().args
    size = sum(node.meta["val"].numel() * node.meta["val"].element_size() for node in results)
    fitting = (n for n in _UNROLLS if n * kernels.step.size <= _MOST_NODES and n * size <= room)
    return next(fitting, 1)


class _ChunkNode(Function):
    @staticmethod
    def forward(ctx: Any, run: tuple[Chunk, list[bool]], *inputs: Tensor) -> tuple[Tensor, ...]:
        chunk, ctx.run = run[0], run
        graphs, program = chunk.graphs, chunk.program
        ctx.set_materialize_grads(False)
        results = chunk.forward(*inputs)
        known = (*inputs, *results)
        ctx.save_for_backward(*[known[index] for index in graphs.halves.sources])
        outputs = tuple([result.detach() for result in results[: graphs.results]])
        kinds = (*program.following, *program.ys)
        ctx.mark_non_differentiable(*[t for t, kind in zip(outputs, kinds) if not kind.cotangent])
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        chunk, wanted = ctx.run
        program, layouts = chunk.program, chunk.graphs.tangents
        results: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        present = tuple([grad is not None for grad in grads])
        if any(present):
            if not wanted:
                edges = ctx.next_functions[len(program.carried) :][: len(program.xs + program.shared)]
                wanted += [True] * len(program.carried) + [is_wanted(node) for node, _ in edges]
            kernel, places, indices = chunk.backward(present, tuple(wanted))
            given = [g for g, o in zip(grads, (*program.following, *program.ys)) if o.cotangent]
            tangents = [
                conform(given[i], layouts[i]) if i < len(given) else layouts[i].empty().fill_(1)
                for i in places
            ]
            with without_autocast():
                for index, grad in zip(indices, kernel(*ctx.saved_tensors, *tangents)):
                    results[index + 1] = grad
        return tuple(results)
