"""Decides from a loop's first steps whether the rest are static, and so can be compiled.

A step is static if it changes no Python object, reads no tensor's value, and returns a state like
the one it was given: the same structure, shapes, strides and `requires_grad`, and the same Python
values but for counters. Every later step then performs the same operations on the same tensors.
"""

import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError, warn
from .._loop.block import Block, BlockResult
from .._loop.loop import Settings
from .._tensors import is_plain, overlap, sharing_storage, strides_of
from .._tree import Nest, flatten
from .contents import Held, changes
from .counters import changed_numbers, check_items, with_numbers
from .graph_break import GraphBreak, Remedy, summary
from .program import Scout
from .purity import PythonWatch
from .runner import Runner
from .tracer import OPAQUE_CALL

_MOST_WARM_UP = 16  # `requires_grad` and strides get this many steps to spread through the state.


class Examiner:
    """Is shown one real step at a time, until it `is_done`.

    The first step shows which Python code runs. A later one is watched for Python side effects.
    The next runs under the tracer, and only if no step has met a graph break is the body called
    once more, to trace it together with its backward. Otherwise one warning names all the breaks.
    """

    def __init__(
        self, block: Block, body: Callable[..., Any], settings: Settings, length: int | None
    ) -> None:
        self.is_done = False
        self.runner: Runner | None = None
        self.compiled = range(0)
        self._block: Block = weakref.proxy(block)  # The block holds this object.
        self._body, self._settings, self._length = body, settings, length
        self._watch: PythonWatch | None = None
        self._python: list[Held] = []  # The Python objects after the latest watched step.
        self._breaks: list[GraphBreak] = []
        self._has_counters = False
        self._is_ready = False  # Whether the next step is to run under the tracer.

    def examine(
        self, carry: Any, xs: Sequence[Tensor], step: int, run: Callable[[], BlockResult]
    ) -> BlockResult:
        """Calls `run`, which runs that step, exactly once."""
        state, results = flatten(carry), list[BlockResult]()

        def run_step() -> BlockResult:
            results.append(run())
            return results[0]

        self._watch = watch = self._watch or PythonWatch([self._body, *state.structure.values()])
        try:
            if self._is_ready:
                self._scout(watch, state, xs, step, run_step)
            else:
                self._watch_step(watch, state, step, run_step)
        except GraphBreak as graph_break:
            self._breaks.append(graph_break.with_traceback(None))
            self.is_done, self._is_ready = self._is_ready, True
        if self.is_done or watch.is_blinded:
            self.finish()
        return results[0] if results else run()

    def finish(self) -> None:
        self.is_done, breaks, self._breaks = True, self._breaks, []
        if breaks:
            self._python = []
            warn(summary(breaks, self._body))

    def check_condition(self) -> None:
        """In the forward pass, `cond_fn` has just run, and the kernels would miss its effects."""
        if changes(self._python):
            raise CheckpointError(
                "cond_fn changed a Python object that body_fn can read, after body_fn had been "
                "compiled. Carry that value in the state, or use compile=False."
            )

    def _watch_step(
        self, watch: PythonWatch, state: Nest, step: int, run: Callable[[], BlockResult]
    ) -> None:
        known, metadata = watch.code_count, _metadata(state)
        before = watch.snapshot() if step else None
        with watch.calls():
            carry, _ = run()
        # The first step may do things that later steps do not, such as filling a cache.
        self._breaks += watch.breaks if step or watch.is_blinded else ()
        if before is None:
            return
        if known == watch.code_count:
            self._breaks += watch.compare(before)[0] + watch.unseen_closures(before)
            self._is_ready = _repeats(state, metadata, after := flatten(carry), step)
            counters = changed_numbers(state.structure, after.structure)
            self._has_counters = bool(counters) or self._block.items is not None
        elif step >= _MOST_WARM_UP:
            raise GraphBreak("runs other code at each step")
        self._is_ready |= bool(self._breaks) and known == watch.code_count
        if self._is_ready and not self._breaks and self._length is None:
            self._python = watch.snapshot()

    def _scout(
        self,
        watch: PythonWatch,
        state: Nest,
        xs: Sequence[Tensor],
        step: int,
        run: Callable[[], BlockResult],
    ) -> None:
        self.is_done, block = True, self._block
        if changed := changes(self._python):  # `cond_fn` has changed them.
            self._breaks += map(watch.as_break, changed)
        metadata, scout = _metadata(state), Scout(block, state, xs, step)
        if watch.has_excused_an_operator or self._has_counters:
            # A counter may send this step down a new branch, which the trace would run once more.
            known, before = watch.code_count, watch.snapshot()
            with watch.calls(OPAQUE_CALL):
                after = flatten(scout.run(run)[0])
            if known == watch.code_count:
                self._breaks += watch.compare(before)[0]
            self._breaks += watch.breaks
            if known != watch.code_count and not self._breaks:
                self.is_done = self._is_ready = False
                return
        else:
            after = flatten(scout.run(run)[0])
        self._breaks += scout.breaks
        if not block.stacker.stacks:
            self._breaks.append(GraphBreak("has its ys returned as a list", Remedy.STACK_YS))
        if block.items is not None:
            check_items(block.items)
        if not _repeats(state, metadata, after, step):
            if not self._breaks:  # Strides or `requires_grad` have begun to spread again.
                self.is_done = self._is_ready = False
            return
        if self._breaks or step + 1 == self._length:
            return
        program, binding = scout.trace(watch, changed_numbers(state.structure, after.structure))
        if binding.left_results and self._length is None:
            raise binding.left_results[0]  # The last step is not known beforehand.
        self._breaks += binding.counters.broken_guards(after.structure, step + 1, self._length)
        if self._breaks:
            return
        stop = sys.maxsize if self._length is None else self._length - bool(binding.left_results)
        self.runner = Runner(program, binding, block.axis, self._settings, self._length)
        self.compiled = range(step + 1, stop)


class _Metadata(NamedTuple):
    fixed: tuple[torch.Size, torch.dtype, torch.device]
    # These two take a few steps to spread through a state.
    strides: list[int]
    requires_grad: bool


def _metadata(state: Nest) -> list[_Metadata]:
    if not all(map(is_plain, state.tensors)):
        raise GraphBreak("carries a sparse, nested or subclassed tensor")
    return [
        _Metadata((t.shape, t.dtype, t.device), strides_of(t), t.requires_grad)
        for t in state.tensors
    ]


def _repeats(before: Nest, then: list[_Metadata], after: Nest, step: int) -> bool:
    """Whether a step returned a state like the one it was given. Raises if no step is likely to."""
    counters, now = changed_numbers(before.structure, after.structure), _metadata(after)
    one, other = (with_numbers(n.structure, counters, itertools.repeat(0)) for n in (before, after))
    if one != other or list(map(type, one.values())) != list(map(type, other.values())):
        leaves = zip(one.paths("state"), other.paths("state"))
        path = next((a[0] for a, b in leaves if a != b), "state")
        change = f"changes a Python value or the structure at {path}"
    elif now != then:
        index = next(i for i, (a, b) in enumerate(zip(then, now)) if a != b)
        change = f"changes the shape, strides, type or requires_grad of {one.path('state', index)}"
    else:
        _require_separate_memory(after.tensors, before.tensors)
        return True
    spreading = [entry.fixed for entry in then] == [entry.fixed for entry in now] and now != then
    if step >= (_MOST_WARM_UP if spreading else 2):
        raise GraphBreak(f"{change} from step to step", Remedy.PREALLOCATE)
    return False


def _require_separate_memory(results: list[Tensor], inputs: list[Tensor]) -> None:
    """A kernel returns each result in memory of its own, so a view would stop being one."""
    invariant = set(map(id, inputs))
    for group in sharing_storage(results):
        made = [result for result in group if id(result) not in invariant]
        others = [[result] for result in group if id(result) in invariant] or [[]]
        if made and any(overlap(made + other) for other in others):
            raise GraphBreak("returns state tensors that share memory", Remedy.CLONE)
