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

from ..._internals.compiler import inductor_kernel
from ..._replay.streams import global_streams
from ..purity import Untraceable
from ..trace import Layout, Ref
from .audit import Audited, warn_unfused
from .cuda_graphs import Kernel, replayed
from .graphs import Step, Unrolled, batchable, differentiable
from .program import Program
from .rules import options_for, refine

T = TypeVar("T")
Flags = tuple[bool, ...]

_UNROLLS = (8, 4, 2)
_MOST_NODES = 1200  # in a chunk's graphs: compile time grows faster than they do
_MOST_PROGRAMS, _MOST_PATTERNS = 32, 16
_MOST_VARIANTS = 8  # of one listing, in nothing but its numbers

_lock = threading.RLock()
_cache: collections.OrderedDict[Any, "Kernels"] = collections.OrderedDict()


@functools.cache
def _compiler(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One lasting thread: torch 2.11 crashes after one that has made fake tensors has ended."""
    return concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="checkpointing-compiler")


def aside(work: Callable[[], T]) -> T:
    """Runs the compiler clear of the caller's modes, autocast and random streams."""
    saved = [(stream, stream.save()) for stream in global_streams()]
    threads = torch.get_num_threads()

    def run() -> T:
        if torch.get_num_threads() != threads:  # each thread keeps a count, and kernels follow it
            torch.set_num_threads(threads)
        with torch.no_grad():
            return work()

    try:
        with _lock:
            return _compiler(os.getpid()).submit(run).result()
    finally:
        for stream, state in saved:
            stream.load(state)


def describe(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


class Backward(NamedTuple):
    kernel: Kernel
    batched: Kernel  # for cotangents under `vmap`
    tangents: list[tuple[int, Layout]]  # which cotangents it takes, by the index of the output
    grads: list[int]  # which gradients it returns, by the index of the input


class Chunk:
    """The kernels for a number of steps."""

    def __init__(self, step: Step, count: int, cuda_graphs: bool) -> None:
        self._program, self._count, self._cuda_graphs = step.program, count, cuda_graphs
        self.graphs = Unrolled(step, count)
        self.sources = self.graphs.halves.sources
        self.forward = self._compile(self.graphs.halves.forward)

    def _compile(self, graph: fx.GraphModule) -> Kernel:
        kernel = inductor_kernel(refine(graph), options_for(graph, unrolled=self._count > 1))
        return Audited(replayed(kernel) if self._cuda_graphs else kernel, graph)

    def backward(self, present: Flags, wanted: Flags) -> Backward:
        """For the outputs that have a cotangent, and the inputs whose gradient has a use."""
        program, carried = self._program, len(self._program.carried)
        reached, seeds = _reach(program, present, self._count)
        inputs = [*program.carried, *program.xs, *program.shared]
        grads = [i for i, e in enumerate(inputs) if e.grad and e.ref in reached and wanted[i]]
        outputs = [i for i, o in enumerate((*program.following, *program.ys)) if o.cotangent]
        given = [place for place, index in enumerate(outputs) if present[index]]
        graph = self.graphs.halves.backward(
            given,
            [place for place, flag in enumerate(seeds, len(outputs)) if flag],
            [differentiable(inputs).index(inputs[index]) for index in grads],
        )
        kernel: Kernel = graph.forward
        # Cotangents spread through the state once a loop, which is not worth a kernel.
        if grads and sum(index < carried for index in grads) <= sum(present[:carried]):
            try:
                kernel = self._compile(graph)
            except Exception as error:
                warn_unfused(f"Inductor failed on its backward ({describe(error)})")
        tangents = [(outputs[at], self.graphs.tangents[at]) for at in given]
        return Backward(kernel, batchable(graph), tangents, grads)


def _reach(program: Program, present: Flags, count: int) -> tuple[set[Ref], list[bool]]:
    """The inputs, and each step's seeds, that autograd would get to through `count` steps."""
    carried = {entry.ref for entry in program.carried}
    roots = [output for flag, output in zip(present, program.following) if flag]
    ys = [output for flag, output in zip(present[len(carried) :], program.ys) if flag]
    reached: set[Ref] = set()
    seeds: list[bool] = []
    for _ in range(count):
        here = {ref for output in (*roots, *ys) for ref in output.reaches}
        reached = (reached - carried) | here
        seeds[:0] = [seed.ref in here for seed in program.seeds]
        roots = [o for e, o in zip(program.carried, program.following) if e.grad and e.ref in here]
    return reached, seeds


class Kernels:
    """One step and several are always compiled together, so no other length compiles again."""

    def __init__(self, program: Program, cuda_graphs: bool) -> None:
        self.program, self._step, self._cuda_graphs = program, Step(program), cuda_graphs
        self.chunks = {1: Chunk(self._step, 1, cuda_graphs)}
        self._backward: dict[tuple[Flags, Flags], dict[int, Backward]] = {}

    def unroll(self, room: int) -> int:
        """Prepares the longest chunk whose activations fit in `room` bytes."""
        nodes, size = self._step.size, self.chunks[1].graphs.halves.nbytes
        count = next((n for n in _UNROLLS if n * nodes <= _MOST_NODES and n * size <= room), 1)
        if count not in self.chunks:
            self.chunks[count] = aside(lambda: Chunk(self._step, count, self._cuda_graphs))
        return count

    def backward(self, count: int, present: Flags, wanted: Flags) -> Backward:
        known = self._backward.get((present, wanted), {})
        if count not in known:
            with _lock:
                if len(self._backward) >= _MOST_PATTERNS:
                    self._backward.clear()
                known = self._backward.setdefault((present, wanted), {})
                for size in self.chunks.keys() - known.keys():
                    known[size] = aside(
                        functools.partial(self.chunks[size].backward, present, wanted)
                    )
        return known[count]


def kernels_for(program: Program, room: int, cuda_graphs: bool) -> tuple[Kernels, int]:
    """The kernels of `program`, and how many steps to run in one call."""
    inputs = (*program.carried, *program.xs, *program.shared)
    outline = tuple(call.op for call in program.calls), tuple(entry.layout for entry in inputs)
    key = (outline, repr(program), cuda_graphs, torch.get_num_threads(), torch.get_default_dtype())
    with _lock:
        if key not in _cache and sum(other[0] == outline for other in _cache) >= _MOST_VARIANTS:
            raise Untraceable(
                f"has been compiled for {_MOST_VARIANTS} values of a Python number already; "
                "make that number a tensor"
            )
        try:
            kernels = _cache.get(key) or aside(lambda: Kernels(program, cuda_graphs))
            count = kernels.unroll(room)
        except Exception as error:
            raise Untraceable(f"could not be compiled ({describe(error)})") from error
        _cache[key] = kernels
        _cache.move_to_end(key)
        if len(_cache) > _MOST_PROGRAMS:
            _cache.popitem(last=False)
    return kernels, count
