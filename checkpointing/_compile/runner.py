"""Runs a loop's static steps through the kernels of their program."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._engine.axis import Axis
from .._engine.loop import Settings
from .._errors import CheckpointError
from .._storage import duplicate
from .._tensors import SMALL, resolved
from .._torch.objects import without_autocast
from .._tree import Nest
from .graphs import conform, stacked
from .kernels import kernels_for
from .node import KernelCalls, KernelNode
from .program import Binding, Program

# A chunk with more bytes of activations than this gains nothing from further unrolling.
_MOST_BYTES = 8 << 20


class Runner:
    """Feeds one loop's tensors to the kernels of its program, and puts the results in place."""

    def __init__(self, program: Program, binding: Binding, axis: Axis, settings: Settings) -> None:
        self._program, self._binding, self._axis = program, binding, axis
        room = _MOST_BYTES
        if settings.memory_budget is not None:
            room = min(room, settings.memory_budget // 16)
        elif settings.checkpoints is not None:  # That option promises about one step's activations.
            room //= 32
        self._kernels, self._unroll = kernels_for(
            self._program, room, settings.compile == "cuda-graphs"
        )

    def run(
        self, state: Nest, xs: Sequence[Tensor], count: int, *, record: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Runs `count` steps. Returns the state's tensors and the windows of `ys`."""
        binding, tensors = self._binding, list(state.tensors)
        whole, rest = divmod(count, self._unroll)
        sizes = [1] * rest + [self._unroll] * whole
        calls = KernelCalls(
            self._kernels, sizes, [draw.make for draw in binding.draws], binding.backward_values
        )
        with torch.set_grad_enabled(record), without_autocast():
            inputs = self._inputs(tensors, xs, count, record)
            results = KernelNode.apply(calls, *inputs) if record else calls.forward(inputs)
            ys = results[len(self._program.carried) :]
            stacks = [self._in_order(y).movedim(0, self._axis.dim) for y in ys]
        for index, tensor in zip(binding.carried, results):
            tensors[index] = tensors[index].copy_(tensor) if index in binding.in_place else tensor
        for (buffer, counted), values in zip(binding.buffers, results[len(binding.carried) :]):
            (buffer if counted else buffer.data).copy_(values)
        return tensors, stacks

    def _inputs(
        self, state: list[Tensor], xs: Sequence[Tensor], count: int, record: bool
    ) -> list[Tensor]:
        binding, program = self._binding, self._program
        # What is updated in place at the end goes in as a copy, which backward may still need.
        tensors = [state[i].clone() if i in binding.in_place else state[i] for i in binding.carried]
        tensors += [buffer.clone() for buffer, _ in binding.buffers]
        inputs = [conform(resolved(t), entry.spec) for t, entry in zip(tensors, program.carried)]
        for x, entry in zip(xs, program.xs):
            steps_first = self._in_order(resolved(x).movedim(self._axis.dim, 0))
            inputs.append(conform(steps_first, stacked(entry.spec, count)))
        invariant = [state[index] for index in binding.invariant]
        for tensor, entry in zip((*invariant, *binding.captured), program.shared):
            if (tensor.shape, tensor.dtype) != (entry.spec.shape, entry.spec.dtype):
                raise CheckpointError(  # A kernel would read out of bounds.
                    f"a captured tensor of shape {entry.spec.shape} has been given another shape "
                    "or type since the loop ran. Call backward before that."
                )
            given = resolved(tensor if entry.grad else tensor.detach())
            # A kernel's backward may read a tensor that eager steps would not save, and that the
            # user is therefore free to update.
            copied = record and not given.requires_grad and given.nbytes <= SMALL
            inputs.append(conform(duplicate(given) if copied else given, entry.spec))
        return inputs

    def _in_order(self, steps_first: Tensor) -> Tensor:
        return steps_first.flip(0) if self._axis.reverse else steps_first
