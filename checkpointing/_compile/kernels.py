"""Compiles graphs when they are first needed, and keeps a bounded number of them."""

import collections
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import fx

from .._torch.compiler import inductor_kernel
from .checked import CheckedKernel, unfused, warn_unfused
from .cuda_graphs import Kernel, replayed
from .graph_break import GraphBreak, Remedy, describe
from .graphs import Step, Unrolled, batchable, differentiable
from .program import Program
from .rules import options_for, refine
from .specs import Ref, TensorSpec

T = TypeVar("T")
Flags = tuple[bool, ...]

_UNROLLS = (8, 4, 2)
_MOST_NODES = 1200  # This limits a chunk's graphs, as compile time grows faster than their size.
_MOST_PROGRAMS, _MOST_PATTERNS = 32, 16
_MOST_VARIANTS = 8  # This limits the programs that differ only in their Python numbers.
_TENSOR_BYTES = 450  # A saved tensor takes this much host memory beside its elements.

_lock = threading.RLock()
_cache: collections.OrderedDict[Any, "Kernels"] = collections.OrderedDict()


@functools.cache
def _compiler(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One thread that lasts: torch 2.11 crashes when a thread that made fake tensors ends."""
    return concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="checkpointing-compiler")


def _on_compiler_thread(work: Callable[[], T]) -> T:
    """Keeps the compiler apart from the caller's modes, autocast and profile hook."""
    threads = torch.get_num_threads()

    def run() -> T:
        # The number of CPU threads is set for each Python thread, and is built into the kernels.
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)
        with torch.no_grad():
            return work()

    with _lock:
        return _compiler(os.getpid()).submit(run).result()


class Backward(NamedTuple):
    """A chunk's backward, for one pattern of cotangents and wanted gradients."""

    kernel: Kernel
    batched: Kernel  # The same graph, unfused, for cotangents under `vmap`.
    cotangent_inputs: list[tuple[int, TensorSpec]]  # Each has the index of its output.
    grads: list[int]  # The indices of the inputs whose gradients it returns.


class Chunk:
    """The kernels for a number of steps. Unless it is `fused`, they are plain graphs."""

    def __init__(self, program: Program, graphs: Unrolled, fused: bool, cuda_graphs: bool) -> None:
        self._program, self._graphs = program, graphs
        self._fused, self._cuda_graphs = fused, cuda_graphs
        self.count, self.sources = graphs.count, graphs.halves.sources
        self.nbytes = graphs.halves.nbytes + _TENSOR_BYTES * (1 + len(self.sources))
        self.forward = self._compile(graphs.halves.forward)
        self._backward: dict[tuple[Flags, Flags], Backward] = {}

    def _compile(self, graph: fx.GraphModule) -> Kernel:
        if not self._fused:
            return unfused(graph)
        refined = refine(graph)
        kernel = inductor_kernel(refined, options_for(refined, unrolled=self.count > 1))
        return CheckedKernel(replayed(kernel) if self._cuda_graphs else kernel, graph)

    def backward(self, present: Flags, wanted: Flags) -> Backward:
        """For the outputs that have a cotangent, and the inputs whose gradient has a use."""
        if (known := self._backward.get((present, wanted))) is None:
            if len(self._backward) >= _MOST_PATTERNS:
                self._backward.clear()
            known = _on_compiler_thread(lambda: self._make_backward(present, wanted))
        return self._backward.setdefault((present, wanted), known)

    def _make_backward(self, present: Flags, wanted: Flags) -> Backward:
        program, carried = self._program, len(self._program.carried)
        reached, masks = _reach(program, present, self.count)
        inputs = [*program.carried, *program.xs, *program.shared]
        grads = [i for i, e in enumerate(inputs) if e.grad and e.ref in reached and wanted[i]]
        outputs = [i for i, o in enumerate((*program.following, *program.ys)) if o.cotangent]
        given = [place for place, index in enumerate(outputs) if present[index]]
        graph = self._graphs.halves.backward(
            given,
            [place for place, flag in enumerate(masks, len(outputs)) if flag],
            [differentiable(inputs).index(inputs[index]) for index in grads],
        )
        kernel = unfused(graph)
        # A pattern in which cotangents still spread through the state occurs once in a loop, so
        # it is not worth compiling.
        if grads and sum(index < carried for index in grads) <= sum(present[:carried]):
            try:
                kernel = self._compile(graph)
            except Exception as error:
                warn_unfused(f"Inductor failed on its backward ({describe(error)})")
        cotangent_inputs = [(outputs[at], self._graphs.cotangent_inputs[at]) for at in given]
        return Backward(kernel, batchable(graph), cotangent_inputs, grads)


def _reach(program: Program, present: Flags, count: int) -> tuple[set[Ref], list[bool]]:
    """The inputs, and each step's masks, that autograd would get to through `count` steps."""
    carried = {entry.ref for entry in program.carried}
    roots = [output for flag, output in zip(present, program.following) if flag]
    ys = [output for flag, output in zip(present[len(carried) :], program.ys) if flag]
    reached: set[Ref] = set()
    masks: list[bool] = []
    for _ in range(count):
        here = {ref for output in (*roots, *ys) for ref in output.reaches}
        reached = (reached - carried) | here
        masks[:0] = [mask.ref in here for mask in program.masks]
        roots = [o for e, o in zip(program.carried, program.following) if e.grad and e.ref in here]
    return reached, masks


class Kernels:
    """The chunks of one program. They are made on the compiler's thread."""

    def __init__(self, program: Program, cuda_graphs: bool) -> None:
        self._step, self._cuda_graphs = Step(program), cuda_graphs
        self._graphs = {1: Unrolled(self._step, 1)}
        self._chunks: dict[tuple[int, bool], Chunk] = {}

    def chunks(self, room: int, multiple: int) -> tuple[Chunk, Chunk]:
        """The chunk of one step, and the longest whose activations fit in `room` bytes."""
        nodes, size = self._step.size, self._graphs[1].halves.nbytes
        count = next((n for n in _UNROLLS if n * nodes <= _MOST_NODES and n * size <= room), 1)
        return self._chunk(1, count == 1 or multiple % count != 0), self._chunk(count, True)

    def _chunk(self, count: int, fused: bool) -> Chunk:
        def make() -> Chunk:
            if count not in self._graphs:
                self._graphs[count] = Unrolled(self._step, count)
            return Chunk(self._step.program, self._graphs[count], fused, self._cuda_graphs)

        if (count, fused) not in self._chunks:
            self._chunks[count, fused] = self._chunks.get((count, True)) or _on_compiler_thread(
                make
            )
        return self._chunks[count, fused]


def kernels_for(
    program: Program, room: int, multiple: int, cuda_graphs: bool
) -> tuple[Chunk, Chunk]:
    """See `Kernels.chunks`. The schedule stops only at multiples of `multiple`, and at the end."""
    inputs = (*program.carried, *program.xs, *program.shared)
    outline = tuple(call.op for call in program.calls), tuple(entry.spec for entry in inputs)
    key = (outline, repr(program), cuda_graphs, torch.get_num_threads(), torch.get_default_dtype())
    with _lock:
        if key not in _cache and sum(other[0] == outline for other in _cache) >= _MOST_VARIANTS:
            reason = f"has been compiled for {_MOST_VARIANTS} values of a Python number already"
            raise GraphBreak(reason, Remedy.TENSOR)
        try:
            kernels = _cache.get(key) or _on_compiler_thread(lambda: Kernels(program, cuda_graphs))
            chunks = kernels.chunks(room, multiple)
        except Exception as error:
            raise GraphBreak(f"could not be compiled ({describe(error)})") from error
        _cache[key] = kernels
        _cache.move_to_end(key)
        if len(_cache) > _MOST_PROGRAMS:
            _cache.popitem(last=False)
    return chunks
