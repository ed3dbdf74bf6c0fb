"""Compiles graphs when they are first needed, and keeps a bounded number of them."""

import collections
import concurrent.futures
import functools
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from .checked import warn_unfused
from .graph_break import GraphBreak, Remedy, describe
from .graphs import inputs_of, primals_of
from .halves import Halves
from .in_place import with_copies
from .program import Program
from .stepper import Column, Stepper, as_stack
from .totals import Totals

T = TypeVar("T")
Flags = tuple[bool, ...]

_MOST_PROGRAMS, _MOST_PATTERNS = 32, 16
_MOST_VARIANTS = 8  # This limits the programs that differ only in their Python numbers.

_lock = threading.RLock()
_cache: collections.OrderedDict[Any, "Kernels"] = collections.OrderedDict()


@functools.cache
def _compiler(process: int) -> concurrent.futures.ThreadPoolExecutor:
    """One thread that lasts: torch 2.11 crashes when a thread that made fake tensors ends."""
    return concurrent.futures.ThreadPoolExecutor(1, thread_name_prefix="checkpointing-compiler")


def on_compiler_thread(work: Callable[[], T]) -> T:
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


class Backward:
    """A step's backward, for the outputs that have a cotangent and the inputs that are `wanted`.

    It `repeats` if it gives the step before it the same pattern of cotangents.
    """

    def __init__(self, kernels: "Kernels", present: Flags, wanted: Flags) -> None:
        program, halves = kernels.program, kernels.halves
        first, last = len(program.carried), len(program.carried) + len(program.xs)
        outputs = (*program.following, *program.ys)
        reached = {ref for flag, output in zip(present, outputs) if flag for ref in output.reaches}
        inputs = [*program.carried, *program.xs, *program.shared]
        having = [index for index, entry in enumerate(inputs) if entry.grad]
        self._grads = grads = [i for i in having if inputs[i].ref in reached and wanted[i]]
        specs = {index: o.cotangent.spec for index, o in enumerate(outputs) if o.cotangent}
        # These two hold the index of each output that has a cotangent, and that cotangent's spec.
        self.carried = [(i, spec) for i, spec in specs.items() if present[i] and i < first]
        self.ys = [(i, spec) for i, spec in specs.items() if present[i] and i >= first]
        handed_on = [index for index in grads if index < first]
        self.repeats = handed_on == [index for index, _ in self.carried]
        graph = halves.backward(
            [list(specs).index(index) for index, _ in self.carried],
            [list(specs).index(index) for index, _ in self.ys],
            [at for at, mask in enumerate(program.masks, len(specs)) if mask.ref in reached],
            list(map(having.index, grads)),
        )
        shared = len(halves.saved_shared)
        self._totals = totals = Totals(graph, [index for index in grads if index >= last], shared)
        carried, width = len(totals.sums) + len(handed_on), len(inputs_of(totals.graph))
        self._xs = sum(first <= index < last for index in grads)
        self._kept = [*range(width + carried, width + carried + self._xs), *totals.operands]
        self.stepper = Stepper(totals.graph, carried, shared, self._kept, backwards=True)
        # A pattern in which cotangents still spread through the state occurs once in a loop, so
        # it is not worth compiling.
        if grads and len(handed_on) <= len(self.carried):
            try:
                self.stepper.compile(kernels.cuda_graphs)
            except Exception as error:
                warn_unfused(f"Inductor failed on its backward ({describe(error)})")

    def run(
        self,
        cotangents: Sequence[Tensor],
        xs: Sequence[Column],
        shared: Sequence[Tensor],
        count: int,
        totals: dict[int, Tensor],
        like: Tensor | None,
    ) -> dict[int, Tensor]:
        """The gradients of the carried tensors and the xs, each under the index of its input.

        Those of the shared tensors are added to `totals`. `like` is a batched cotangent, if any.
        """
        if not self._grads:
            return {}
        first, batched = len(self._totals.sums), like is not None
        copies = with_copies(cotangents, [index - first for index in self.stepper.updated])
        given = [*self._totals.start(totals, like), *copies]
        carried, columns = self.stepper.run(given, xs, shared, count, self._kept, batched=batched)
        stacks = list(map(as_stack, columns))
        self._totals.finish(totals, carried[:first], stacks[self._xs :], like)
        return dict(zip(self._grads, (*carried[first:], *stacks[: self._xs])))


class Kernels:
    """The forward and the backward steps of one program. They are made on the compiler's thread."""

    def __init__(self, program: Program, cuda_graphs: bool) -> None:
        self.program, self.halves, self.cuda_graphs = program, Halves(program), cuda_graphs
        carried = len(program.carried)
        first = len(primals_of(program)) + carried
        self.ys = list(range(first, first + len(program.ys)))  # These are places for `forward`.
        shared, kept = len(program.shared), self.ys + self.halves.saved
        self.forward = Stepper(self.halves.forward, carried, shared, kept, backwards=False)
        self.forward.compile(cuda_graphs)
        self._backward: dict[tuple[Flags, Flags], Backward] = {}
        self._is_timed = False

    def take_untimed(self) -> tuple[Flags, Flags] | None:
        """The pattern of a backward that has run for many steps. It is given only once."""
        patterns = [key for key, known in list(self._backward.items()) if known.repeats]
        if self._is_timed or not patterns:
            return None
        self._is_timed = True
        return patterns[0]

    def backward(self, present: Flags, wanted: Flags) -> Backward:
        if (known := self._backward.get((present, wanted))) is None:
            if len(self._backward) >= _MOST_PATTERNS:
                self._backward.clear()
            known = on_compiler_thread(lambda: Backward(self, present, wanted))
        return self._backward.setdefault((present, wanted), known)


def kernels_for(program: Program, cuda_graphs: bool) -> Kernels:
    inputs = (*program.carried, *program.xs, *program.shared)
    outline = tuple(call.op for call in program.calls), tuple(entry.spec for entry in inputs)
    key = (outline, repr(program), cuda_graphs, torch.get_num_threads(), torch.get_default_dtype())
    with _lock:
        if key not in _cache and sum(other[0] == outline for other in _cache) >= _MOST_VARIANTS:
            reason = f"has been compiled for {_MOST_VARIANTS} values of a Python number already"
            raise GraphBreak(reason, Remedy.TENSOR)
        try:
            kernels = _cache.get(key) or on_compiler_thread(lambda: Kernels(program, cuda_graphs))
        except Exception as error:
            raise GraphBreak(f"could not be compiled ({describe(error)})") from error
        _cache[key] = kernels
        _cache.move_to_end(key)
        if len(_cache) > _MOST_PROGRAMS:
            _cache.popitem(last=False)
    return kernels
