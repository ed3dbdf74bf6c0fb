"""Compiles graphs when they are first needed, and keeps a bounded number of them."""

import collections
import concurrent.futures
import functools
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, fx

from ..._internals import inductor_kernel
from ..._replay.streams import global_streams
from ..purity import Untraceable
from ..trace import Ref
from .cuda_graphs import replayed
from .graphs import Step, Unrolled, differentiable
from .program import Program

T = TypeVar("T")
Kernel = Callable[..., Sequence[Tensor]]

_MOST_PROGRAMS, _MOST_PATTERNS = 32, 16
_MOST_VARIANTS = 8  # of one listing, in nothing but its numbers

_lock = threading.RLock()
_cache: collections.OrderedDict[Any, "Kernels"] = collections.OrderedDict()


def aside(work: Callable[[], T]) -> T:
    """Runs the compiler clear of the caller's modes, autocast and random streams."""
    saved = [(stream, stream.save()) for stream in global_streams()]
    try:
        with _lock, concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(torch.no_grad()(work)).result()
    finally:
        for stream, state in saved:
            stream.load(state)


def describe(error: Exception) -> str:
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"


class Backward(NamedTuple):
    kernel: Kernel
    tangents: list[int]  # which it takes
    grads: list[int]  # which it returns, by the index of the input


class Chunk:
    """The kernels for a number of steps."""

    def __init__(self, step: Step, count: int, cuda_graphs: bool) -> None:
        self.program, self.count, self._cuda_graphs = step.program, count, cuda_graphs
        self.graphs = Unrolled(step, count)
        self.forward = self._compile(self.graphs.halves.forward)
        self._backward: dict[Any, Backward] = {}

    def _compile(self, graph: fx.GraphModule) -> Kernel:
        kernel = inductor_kernel(graph)
        return replayed(kernel) if self._cuda_graphs else kernel

    def backward(self, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> Backward:
        """For the outputs that have a cotangent, and the inputs whose gradient has a use."""
        if (known := self._backward.get((present, wanted))) is None:
            if len(self._backward) >= _MOST_PATTERNS:
                self._backward.clear()
            known = self._backward[present, wanted] = aside(lambda: self._build(present, wanted))
        return known

    def _build(self, present: tuple[bool, ...], wanted: tuple[bool, ...]) -> Backward:
        program, carried = self.program, len(self.program.carried)
        reached, seeds = _reach(program, present, self.count)
        inputs = [*program.carried, *program.xs, *program.shared]
        grads = [i for i, e in enumerate(inputs) if e.grad and e.ref in reached and wanted[i]]
        outputs = (*program.following, *program.ys)
        flags = [flag for flag, output in zip(present, outputs) if output.cotangent] + seeds
        tangents = [index for index, flag in enumerate(flags) if flag]
        places = [differentiable(inputs).index(inputs[index]) for index in grads]
        graph = self.graphs.halves.backward(tangents, places)
        kernel: Kernel = graph.forward
        # Cotangents spread through the state once a loop, which is not worth a kernel.
        if sum(index < carried for index in grads) <= sum(present[:carried]):
            try:
                kernel = self._compile(graph)
            except Exception as error:
                _warn("backward runs unfused", error)
        return Backward(kernel, tangents, grads)


def _reach(program: Program, present: tuple[bool, ...], count: int) -> tuple[set[Ref], list[bool]]:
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


def _warn(outcome: str, error: Exception) -> None:
    warnings.warn(f"compile=True: {outcome}, as Inductor failed ({describe(error)}).", stacklevel=3)


class Kernels:
    def __init__(self, program: Program, cuda_graphs: bool) -> None:
        self.step = Step(program)
        self._cuda_graphs = cuda_graphs
        self.single = Chunk(self.step, 1, cuda_graphs)
        self._chunks = {1: self.single}

    def chunk(self, count: int) -> Chunk:
        """For `count` steps, or for one if that cannot be compiled."""
        if count not in self._chunks:
            try:
                make = functools.partial(Chunk, self.step, count, self._cuda_graphs)
                self._chunks[count] = aside(make)
            except Exception as error:
                self._chunks[count] = self.single
                _warn("steps are not unrolled", error)
        return self._chunks[count]


def kernels_for(program: Program, cuda_graphs: bool) -> Kernels:
    outline = tuple(call.op for call in program.calls), tuple(e.layout for e in program.carried)
    key = (outline, program.key, cuda_graphs, torch.get_num_threads())
    with _lock:
        if key not in _cache:
            if sum(other[0] == outline for other in _cache) >= _MOST_VARIANTS:
                raise Untraceable(
                    f"has been compiled for {_MOST_VARIANTS} values of a Python number already; "
                    "make that number a tensor"
                )
            try:
                _cache[key] = aside(lambda: Kernels(program, cuda_graphs))
            except Exception as error:
                raise Untraceable(f"could not be compiled ({describe(error)})") from error
            if len(_cache) > _MOST_PROGRAMS:
                _cache.popitem(last=False)
        _cache.move_to_end(key)
        return _cache[key]
