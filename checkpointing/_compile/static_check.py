"""Decides from a loop's first steps whether the rest are static, and so can be compiled.

A step is static if it changes no Python object, reads no tensor's value, and returns a state like
the one it was given: the same structure, shapes, strides and `requires_grad`, and the same Python
values but for counters. Every later step then performs the same operations on the same tensors.
"""

import enum
import itertools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError, warn
from .._loop.block import Block, BlockResult
from .._loop.boundary.containers import SharedContainers
from .._loop.loop import Settings
from .._tensors import is_plain, overlap, sharing_storage, storage_of, strides_of
from .._torch.graph import Ownership, edges_of, is_leaf_node
from .._tree import Nest, flatten, tensors_in
from .contents import Held, changes
from .counters import changed_numbers, check_items, with_numbers
from .graph_break import GraphBreak, Remedy, summary
from .program import RealStep
from .purity import PurityCheck
from .runner import Runner
from .tracer import OPAQUE_CALL

_MOST_WARM_UP = 16  # `requires_grad` and strides get this many steps to spread through the state.


class _Phase(enum.Enum):
    WATCHING = enum.auto()  # The next step is watched for Python side effects.
    TRACING = enum.auto()  # The next step runs under the tracer.
    DONE = enum.auto()


class StaticCheck:
    """Is shown one real step at a time, until it `is_done`.

    The first step shows which Python code runs. A later one is watched for Python side effects.
    The next runs under the tracer, and only if no step has met a graph break is the body called
    once more, to trace it together with its backward. Otherwise one warning names all the breaks.
    """

    def __init__(
        self, block: Block, body: Callable[..., Any], settings: Settings, length: int | None
    ) -> None:
        self.runner: Runner | None = None
        self.compiled = range(0)
        self.traced: set[int] = set()  # The real steps that have run under the tracer.
        self._block: Block = weakref.proxy(block)  # The block holds this object.
        self._body, self._settings, self._length = body, settings, length
        self._purity: PurityCheck | None = None
        self._python: list[Held] = []  # The Python objects after the latest watched step.
        self._breaks: list[GraphBreak] = []
        self._has_counters = False
        self._shared = SharedContainers(body)
        self._initial: weakref.WeakSet[Any] = weakref.WeakSet()  # The initial state's storages.
        self._phase = _Phase.WATCHING

    @property
    def is_done(self) -> bool:
        return self._phase is _Phase.DONE

    def observe(
        self, carry: Any, xs: Sequence[Tensor], step: int, run: Callable[[], BlockResult]
    ) -> BlockResult:
        """Calls `run`, which runs that step, exactly once."""
        containers: list[Any] = []
        state, results = flatten(carry, containers=containers), list[BlockResult]()
        shared = tuple(self._shared.among(dict(enumerate(containers))).values())
        held = tensors_in(shared)
        self._initial.update(() if step else map(storage_of, state.tensors))

        def run_step() -> BlockResult:
            results.append(run())
            if list(map(id, tensors_in(shared))) != list(map(id, held)):
                self._breaks.append(GraphBreak("changes a state container that it also captures"))
            return results[0]

        self._purity = purity = self._purity or PurityCheck([self._body, *state.structure.values()])
        is_traced = self._phase is _Phase.TRACING
        try:
            if is_traced:
                self._trace_step(purity, state, xs, step, run_step)
            else:
                self._watch_step(purity, state, step, run_step)
        except GraphBreak as graph_break:
            self._breaks.append(graph_break.with_traceback(None))
            # After a graph break, trace one more step, so that the warning can name every cause.
            self._phase = _Phase.DONE if is_traced else _Phase.TRACING
        if self.is_done or purity.is_blinded:
            self.finish()
        return results[0] if results else run()

    def finish(self) -> None:
        self._phase, breaks, self._breaks = _Phase.DONE, self._breaks, []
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
        self, purity: PurityCheck, state: Nest, step: int, run: Callable[[], BlockResult]
    ) -> None:
        known, metadata = purity.code_count, _metadata(state)
        before = purity.snapshot() if step else None
        with purity.calls():
            carry, _ = run()
        # The first step may do things that later steps do not, such as filling a cache.
        self._breaks += purity.breaks if step or purity.is_blinded else ()
        if before is None:
            return
        if known != purity.code_count:
            if step >= _MOST_WARM_UP:
                raise GraphBreak("runs other code at each step")
            return
        self._breaks += purity.compare(before)[0] + purity.unseen_closures(before)
        repeats = _repeats(state, metadata, after := flatten(carry), step)
        counters = changed_numbers(state.structure, after.structure)
        self._has_counters = bool(counters) or self._block.items is not None
        if repeats or self._breaks:
            self._phase = _Phase.TRACING
        if repeats and not self._breaks and self._length is None:
            self._python = purity.snapshot()

    def _trace_step(
        self,
        purity: PurityCheck,
        state: Nest,
        xs: Sequence[Tensor],
        step: int,
        run: Callable[[], BlockResult],
    ) -> None:
        self._phase, block = _Phase.DONE, self._block
        if changed := changes(self._python):  # `cond_fn` has changed them.
            self._breaks += map(purity.as_break, changed)
        metadata, real = _metadata(state), RealStep(block, state, xs, step)
        self.traced.add(step)
        ownership = Ownership.from_now()
        if purity.has_excused_an_operator or self._has_counters:
            # A counter may send this step down a new branch, which the trace would run once more.
            known, before = purity.code_count, purity.snapshot()
            with purity.calls(OPAQUE_CALL):
                carry, ys = real.run(run)
            if known == purity.code_count:
                self._breaks += purity.compare(before)[0]
            self._breaks += purity.breaks
            if known != purity.code_count and not self._breaks:
                self._phase = _Phase.WATCHING
                return
        else:
            carry, ys = real.run(run)
        after = flatten(carry)
        self._breaks += real.breaks
        if not block.stacker.stacks:
            self._breaks.append(GraphBreak("has its ys returned as a list", Remedy.STACK_YS))
        if block.items is not None:
            check_items(block.items)
        if not _repeats(state, metadata, after, step):
            if not self._breaks:  # Strides or `requires_grad` have begun to spread again.
                self._phase = _Phase.WATCHING
            return
        if self._breaks or step + 1 == self._length:
            return
        program, binding = real.trace(purity, changed_numbers(state.structure, after.structure))
        if binding.left_results and self._length is None:
            raise binding.left_results[0]  # The last step is not known beforehand.
        self._breaks += binding.counters.broken_guards(after.structure, step + 1, self._length)
        if self._breaks:
            return
        # A kernel returns neither a leaf nor a view, so the last step is eager where it matters.
        given = set(map(id, state.tensors))
        new = [tensor for tensor in after.tensors if id(tensor) not in given]
        carried = [after.tensors[index] for index in binding.carried]
        captured = {storage_of(tensor) for tensor in binding.captured}
        is_tied = any((t.requires_grad and t.is_leaf) or storage_of(t) in captured for t in carried)
        if (is_tied and self._length is None) or any(storage_of(t) in self._initial for t in new):
            raise GraphBreak("returns a new leaf, or a view of an outside tensor", Remedy.CLONE)
        is_last_eager = is_tied or bool(binding.left_results)
        if is_last_eager and _reads_its_own_leaf(
            ownership, [*new, *ys], [*state.tensors, *xs, *binding.captured]
        ):
            raise GraphBreak(
                "computes a result from a leaf that it makes and may keep", Remedy.DETACH
            )
        stop = sys.maxsize if self._length is None else self._length - is_last_eager
        self.runner = Runner(program, binding, block.axis, self._settings)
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
    parting = len(one.places()) == len(other.places()) and len(then) < len(now)  # As from (h, h).
    if step >= (_MOST_WARM_UP if spreading or parting else 2):
        raise GraphBreak(f"{change} from step to step", Remedy.PREALLOCATE)
    return False


def _reads_its_own_leaf(step: Ownership, results: list[Tensor], given: list[Tensor]) -> bool:
    """A replay makes such a leaf anew. Only an eager loop gives the first one that gradient."""
    exits = step.walk(edges_of(tensor for tensor in results if not tensor.is_leaf))[1]
    leaves = {id(node.variable) for node, _ in exits if is_leaf_node(node)}
    return not leaves.issubset(map(id, given))


def _require_separate_memory(results: list[Tensor], inputs: list[Tensor]) -> None:
    """A kernel returns each result in memory of its own, so a view would stop being one."""
    invariant = set(map(id, inputs))
    for group in sharing_storage(results):
        made = [result for result in group if id(result) not in invariant]
        others = [[result] for result in group if id(result) in invariant] or [[]]
        if made and any(overlap(made + other) for other in others):
            raise GraphBreak("returns state tensors that share memory", Remedy.CLONE)
