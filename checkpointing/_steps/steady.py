"""Steps that run eagerly until they are known to repeat, and by a faster way from then on.

A step is steady if it is pure Python, reads no tensor's value, and returns a state of the kind it
was given: the same structure, Python values, shapes, strides and `requires_grad`. Every later step
then performs the same operations on the same captured tensors.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._internals.graph import function_of, next_node_number, node_number, walk
from .._state import Nest, Structure, flatten
from .._tensors import is_plain, overlap, sharing_storage, strides_of
from .eager import EagerSteps
from .purity import PythonWatch, Untraceable, check_unchanged
from .rollback import rolled_back_on_failure

_MOST_WARM_UP = 16  # steps for `requires_grad` and strides to spread through the state
_STRIDE = 256


# From a state and windows of `xs`, for a range of steps, to the state's tensors and the `ys`.
Way = Callable[[Nest, Sequence[Tensor], int, int], tuple[list[Tensor], list[Tensor]]]


class Fast(Protocol):
    """Faster ways to run steady steps."""

    @property
    def skim(self) -> Way:
        """Its results need no graph."""

    @property
    def record(self) -> Way | None:
        """Under autograd. None if eager steps are as fast."""


# Rehearses a step, given the state and a window of one step. Raises `Untraceable`.
Prepare = Callable[[EagerSteps, Nest, Sequence[Tensor], int, PythonWatch], Fast]


class SteadySteps:
    def __init__(
        self, eager: EagerSteps, body: Any, prepare: Prepare, *, requested: bool, conditional: bool
    ) -> None:
        """If the fast way was `requested`, the search goes further and a failure is a warning."""
        self.eager = eager
        self._body, self._prepare = body, prepare
        self._requested, self._conditional = requested, conditional
        self._watch: PythonWatch | None = None
        self._python: Any = None  # the snapshot after the first steady step
        self._searching = True
        self._fast: Fast | None = None
        self._ready = 0  # the first step that is fast

    @property
    def outputs(self) -> Structure | None:
        return self.eager.outputs

    @property
    def static(self) -> bool:
        return self._fast is not None

    def stride(self, start: int, state_bytes: int, room: int) -> int:
        if self._searching or start < self._ready:
            return 1
        return _STRIDE if self.static else self.eager.stride(start, state_bytes, room)

    def run(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int, *, keep: bool = True
    ) -> tuple[Any, list[Tensor]]:
        if self._searching:
            return self._search(carry, xs, start, stop)
        way = None if self._fast is None else self._fast.record if keep else self._fast.skim
        if way is None:
            return self.eager.run(carry, xs, start, stop)
        if stop <= self._ready:
            return self._warm_up(carry, xs, start, stop)
        if start < self._ready:
            axis, sizes = self.eager.axis, [self._ready - start, stop - self._ready]
            windows = [axis.divide(x, sizes) for x in xs]
            carry, early = self._warm_up(carry, [x[0] for x in windows], start, self._ready)
            carry, late = self.run(carry, [x[1] for x in windows], self._ready, stop, keep=keep)
            return carry, [axis.unite(leaf) for leaf in zip(early, late)]
        if self._conditional and self._watch is not None:  # in the first pass, after `cond_fn`
            self._check_condition(self._watch)
        state = flatten(carry)
        tensors, ys = way(state, xs, start, stop)
        if not keep:
            tensors = [
                new if new is old else new.detach().requires_grad_(old.requires_grad)
                for new, old in zip(tensors, state.tensors)
            ]
        return state.with_tensors(tensors), ys

    def skim(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        return self.run(carry, xs, start, stop, keep=False)

    def finish(self) -> None:
        self.eager.finish()
        self._searching, self._watch, self._python = False, None, None

    def _check_condition(self, watch: PythonWatch) -> None:
        try:
            check_unchanged(self._python, watch.snapshot())
        except Untraceable:
            raise CheckpointError(
                "cond_fn changed a Python object that body_fn can read, after body_fn had been "
                "compiled. Carry that value in the state as a tensor, or use compile=False."
            ) from None

    def _warm_up(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        """Eager steps, on whose graph compiled ones may build.

        Those are one node with an edge to all of the state, so autograd would run a Function here
        on zeros even if the loss ignores its part.
        """
        first = next_node_number()
        carry, ys = self.eager.run(carry, xs, start, stop)
        if self._requested:
            ends = {tensor.grad_fn for tensor in flatten(carry).tensors} - {None}
            roots = [node for node in ends if first <= node_number(node) < next_node_number()]
            for node in walk(roots, first, {None})[0]:
                if function_of(node) is not None:
                    node.register_hook(_nothing_from_nothing)
        return carry, ys

    def _search(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        """Runs one step. The first shows its code, a later one is watched, the next rehearsed."""
        state = flatten(carry)
        if self._watch is None:
            values = [leaf.detail for _, leaf in state.structure.leaves("") if leaf.kind == "value"]
            self._watch = PythonWatch([self._body, *values], 100_000 if self._requested else 3000)
        watch, result = self._watch, None
        try:
            if self._python is not None:
                check_unchanged(self._python, watch.snapshot())
                with rolled_back_on_failure(watch.roots()):
                    self._fast = self._prepare(self.eager, state, xs, start, watch)
                self._searching, self._ready = False, stop
            else:
                known, before = watch.code_count, watch.snapshot() if start else None
                kinds = _kinds(state)
                with watch.calls():
                    result = self._warm_up(carry, xs, start, stop)
                if watch.obstacle is not None and (start or watch.final):
                    raise Untraceable(watch.obstacle)
                if before is not None and known == watch.code_count:
                    check_unchanged(before, after := watch.snapshot())
                    if _repeats(state.structure, kinds, following := flatten(result[0]), start):
                        _require_apart(following.tensors, state.tensors)
                        self._python = after
                elif start >= _MOST_WARM_UP:
                    raise Untraceable("runs other code at each step")
        except Untraceable as obstacle:
            self._searching, self._watch, self._python = False, None, None
            if self._requested:
                _warn_eager(obstacle)
        return result or self._warm_up(carry, xs, start, stop)


def _nothing_from_nothing(results: Sequence[Any], given: Sequence[Any]) -> tuple[None, ...] | None:
    return (None,) * len(results) if all(grad is None for grad in given) else None


def _warn_eager(obstacle: Untraceable) -> None:
    reason = obstacle.explain()
    warnings.warn(f"compile=True: this loop runs eagerly, because {reason}.", stacklevel=2)


class _Kind(NamedTuple):
    fixed: tuple[torch.Size, torch.dtype, torch.device]
    # These two take a few steps to spread through a state.
    strides: list[int]
    requires_grad: bool


def _kinds(state: Nest) -> list[_Kind]:
    if not all(map(is_plain, state.tensors)):
        raise Untraceable("carries a sparse, nested or subclassed tensor")
    return [
        _Kind((t.shape, t.dtype, t.device), strides_of(t), t.requires_grad) for t in state.tensors
    ]


def _require_apart(results: list[Tensor], given: list[Tensor]) -> None:
    """Fast steps return tensors of their own, which would undo a view."""
    riders = set(map(id, given))
    for group in sharing_storage(results):
        for pair in itertools.combinations(group, 2):
            if not riders.issuperset(map(id, pair)) and overlap(*pair):
                raise Untraceable("returns state tensors that share memory")


def _repeats(structure: Structure, kinds: list[_Kind], after: Nest, step: int) -> bool:
    """Whether a step returned the kind of state that it was given. Raises if none is likely to."""
    now = _kinds(after)
    if structure != after.structure:
        leaves = zip(structure.leaves("state"), after.structure.leaves("state"))
        path = next((one[0] for one, other in leaves if one != other), "state")
        change = f"changes a Python value or the structure at {path}"
    elif now != kinds:
        index = next(i for i, (one, other) in enumerate(zip(kinds, now)) if one != other)
        path = structure.path("state", index)
        change = f"changes the shape, strides, type or requires_grad of {path}"
    else:
        return True
    spreading = [kind.fixed for kind in kinds] == [kind.fixed for kind in now] and now != kinds
    if step >= (_MOST_WARM_UP if spreading else 2):
        raise Untraceable(f"{change} from step to step")
    return False
