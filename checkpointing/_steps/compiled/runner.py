"""Runs a loop's steady steps through the kernels of their program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._errors import CheckpointError
from ..._internals.objects import without_autocast
from ..._options import Settings
from ..._state import Nest
from ..._storage import duplicate
from ..._tensors import SMALL, resolved
from ..eager import EagerSteps
from ..purity import PythonWatch, Untraceable
from .graphs import conform, stacked
from .kernels import describe, kernels_for
from .node import Run, RunNode
from .program import rehearse

_MOST_BYTES = 8 << 20  # of a chunk's activations: beyond, a call's overhead no longer matters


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
            self._program, self._binding = rehearse(eager, state, xs, step, watch)
        except Exception as error:  # the real step is yet to run, and raises it again if it must
            raise Untraceable(f"could not be traced ({describe(error)})") from error
        room = _MOST_BYTES
        if settings.memory_budget is not None:
            room = min(room, settings.memory_budget // 16)
        elif settings.checkpoints is not None:  # which promises the activations of about one step
            room //= 32
        self._axis = eager.axis
        self._kernels, self._unroll = kernels_for(
            self._program, room, settings.compile == "cuda-graphs"
        )

    def skim(
        self, state: Nest, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        return self._run(state, xs, stop - start, keep=False)

    def record(
        self, state: Nest, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[list[Tensor], list[Tensor]]:
        return self._run(state, xs, stop - start, keep=True)

    def _run(
        self, state: Nest, xs: Sequence[Tensor], count: int, *, keep: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        binding, tensors = self._binding, list(state.tensors)
        whole, rest = divmod(count, self._unroll)
        sizes = [1] * rest + [self._unroll] * whole
        run = Run(
            self._kernels, sizes, [draw.make for draw in binding.draws], binding.backward_values
        )
        with torch.set_grad_enabled(keep), without_autocast():
            inputs = self._inputs(tensors, xs, count, keep)
            results = RunNode.apply(run, *inputs) if keep else run.forward(inputs)
            ys = results[len(self._program.carried) :]
            stacks = [self._in_order(y).movedim(0, self._axis.dim) for y in ys]
        for index, tensor in zip(binding.moving, results):
            tensors[index] = tensors[index].copy_(tensor) if index in binding.in_place else tensor
        for (buffer, counted), values in zip(binding.buffers, results[len(binding.moving) :]):
            (buffer if counted else buffer.data).copy_(values)
        return tensors, stacks

    def _inputs(
        self, state: list[Tensor], xs: Sequence[Tensor], count: int, keep: bool
    ) -> list[Tensor]:
        binding, program = self._binding, self._program
        # What is updated in place at the end goes in as a copy, which backward may still need.
        tensors = [state[i].clone() if i in binding.in_place else state[i] for i in binding.moving]
        tensors += [buffer.clone() for buffer, _ in binding.buffers]
        inputs = [conform(resolved(t), entry.layout) for t, entry in zip(tensors, program.carried)]
        for x, entry in zip(xs, program.xs):
            steps_first = self._in_order(resolved(x).movedim(self._axis.dim, 0))
            inputs.append(conform(steps_first, stacked(entry.layout, count)))
        riders = [state[index] for index in binding.riding]
        for tensor, entry in zip((*riders, *binding.captured), program.shared):
            if (tensor.shape, tensor.dtype) != (entry.layout.shape, entry.layout.dtype):
                raise CheckpointError(  # a kernel would read out of bounds
                    f"a captured tensor of shape {entry.layout.shape} has been given another shape "
                    "or type since the loop ran. Call backward before that."
                )
            given = resolved(tensor if entry.grad else tensor.detach())
            # A kernel's backward may read what eager steps would not save, and the user may update.
            copied = keep and not given.requires_grad and given.nbytes <= SMALL
            inputs.append(conform(duplicate(given) if copied else given, entry.layout))
        return inputs

    def _in_order(self, steps_first: Tensor) -> Tensor:
        return steps_first.flip(0) if self._axis.reverse else steps_first
