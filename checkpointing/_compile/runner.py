"""Runs a loop's static steps through the kernels of their program."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._loop.axis import Axis
from .._loop.loop import Settings
from .._restore.generators import default_generators
from .._storage import duplicate
from .._tensors import SMALL, resolved
from .._torch.objects import without_autocast
from .._tree import Nest
from .graphs import primals_of
from .kernels import kernels_for
from .node import KernelCalls, KernelNode
from .program import Binding, Program
from .specs import fitted
from .timing import warn_if_slower

_BLOCK_BYTES = 5 << 19  # By default a block grows until its activations take this much.
_CAPTURED_STEPS = 8  # This limits the steps in one CUDA graph.


class FailedCheck(Exception):
    """One of the steps would have raised. Nothing has been changed, so they can be run eagerly."""


class Runner:
    """Feeds one loop's tensors to the kernels of its program, and puts the results in place."""

    def __init__(self, program: Program, binding: Binding, axis: Axis, settings: Settings) -> None:
        self._program, self._binding, self._axis = program, binding, axis
        self._room = room = settings.window_bytes
        is_on_cuda = any(entry.spec.device.type == "cuda" for entry in primals_of(program))
        # A CUDA graph would not repeat the Python of an opaque call.
        cuda_graphs = settings.compile == "cuda-graphs" and is_on_cuda and not binding.opaques
        self._kernels = kernels_for(program, cuda_graphs)
        forward, noise = self._kernels.forward, sum(entry.spec.nbytes for entry in program.noise)
        self._nbytes = forward.nbytes + noise
        most = _CAPTURED_STEPS if cuda_graphs else room
        # Forward's activations get twice the room, since their block would hold them anyway.
        self._window = max(1, min(2 * room // (forward.kept_bytes + 2 * noise), most))

    def block_size(self, default: int) -> int:
        """Where steps are small, a block's bookkeeping costs more than its memory."""
        return max(default, _BLOCK_BYTES // self._nbytes)

    def run(
        self,
        state: Nest,
        xs: Sequence[Tensor],
        start: int,
        stop: int,
        *,
        record: bool,
        checks: bool,
    ) -> tuple[Any, list[Tensor]]:
        """Runs those steps. Returns the carry and the windows of `ys`."""
        binding, tensors = self._binding, list(state.tensors)
        windows = -((start - stop) // self._window)
        sizes = [(stop - start + number) // windows for number in reversed(range(windows))]
        calls = KernelCalls(self._kernels, sizes, binding, self._room)
        checks = checks and binding.passed is not None
        savers = [*default_generators(), *binding.generators] if checks else []
        generators = [(saver, saver.save()) for saver in savers]
        with torch.set_grad_enabled(record), without_autocast():
            structure, feeds = binding.counters.run(state.structure, start, stop)
            xs = [self._in_order(resolved(x).movedim(self._axis.dim, 0)) for x in xs]
            inputs = self._inputs(tensors, [*xs, *feeds], stop - start, record)
            results = KernelNode.apply(calls, *inputs) if record else calls.forward(inputs)
            warn_if_slower(calls, inputs)
            ys = results[len(self._program.carried) :]
            stacks = [self._in_order(y).movedim(0, self._axis.dim) for y in ys]
        buffers = list(zip(binding.buffers, results[len(binding.carried) :]))
        if checks and not all(
            values for (buffer, _), values in buffers if buffer is binding.passed
        ):
            for saver, saved in generators:
                saver.load(saved)
            raise FailedCheck
        for index, tensor in zip(binding.carried, results):
            old = tensors[index]
            new = old.copy_(tensor) if index in binding.in_place else tensor
            keeps = record or new is old
            tensors[index] = new if keeps else new.detach().requires_grad_(old.requires_grad)
        for (buffer, counted), values in buffers:
            (buffer if counted else buffer.data).copy_(values)
        if binding.counters.places:  # A counter may lie in one of the caller's own containers.
            return structure.build(tensors, {}, state.originals), stacks
        return state.with_tensors(tensors), stacks

    def _inputs(
        self, state: list[Tensor], xs: Sequence[Tensor], count: int, record: bool
    ) -> list[Tensor]:
        binding, program = self._binding, self._program
        # What is updated in place at the end goes in as a copy, which backward may still need.
        tensors = [state[i].clone() if i in binding.in_place else state[i] for i in binding.carried]
        tensors += [buffer.clone() for buffer, _ in binding.buffers]
        inputs = [fitted(resolved(t), entry.spec) for t, entry in zip(tensors, program.carried)]
        inputs += [fitted(x, entry.spec.stacked(count)) for x, entry in zip(xs, program.xs)]
        invariant = [state[index] for index in binding.invariant]
        for tensor, entry in zip((*invariant, *binding.captured), program.shared):
            given = resolved(tensor if entry.grad else tensor.detach())
            # A kernel's backward may read a tensor that eager steps would not save, and that the
            # user is therefore free to update.
            copied = record and not given.requires_grad and given.nbytes <= SMALL
            inputs.append(fitted(duplicate(given) if copied else given, entry.spec))
        return inputs

    def _in_order(self, steps_first: Tensor) -> Tensor:
        return steps_first.flip(0) if self._axis.reverse else steps_first
