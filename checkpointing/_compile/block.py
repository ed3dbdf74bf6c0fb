"""A block that runs eagerly until its steps are known to be static, and as kernels from then on.

A step is static if it changes no Python object, reads no tensor's value, and returns a state like
the one it was given: the same structure, Python values, shapes, strides and `requires_grad`. Every
later step then performs the same operations on the same captured tensors.
"""

import itertools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._engine.axis import Axis
from .._engine.block import Block
from .._engine.loop import Settings
from .._errors import CheckpointError
from .._tensors import is_plain, overlap, sharing_storage, strides_of
from .._torch.graph import edge_of, function_of, new_nodes, next_node_number
from .._tree import Nest, Structure, flatten
from .graph_break import GraphBreak
from .program import Scout
from .purity import Contents, PythonWatch, check_unchanged
from .runner import Runner

_MOST_WARM_UP = 16  # `requires_grad` and strides get this many steps to spread through the state.
_STEPS_PER_CALL = 256

Result = tuple[Any, list[Tensor]]


class CompiledBlock(Block):
    """Examines one step at a time, and falls back to eager steps with a warning at a graph break.

    The first step shows which Python code runs. A later one is watched for Python side effects.
    The next runs under the tracer, and only if that meets no graph break is the body called once
    more, to trace it together with its backward.
    """

    def __init__(
        self,
        step_fn: Callable[[Any, Any], Any],
        x_structure: Structure,
        axis: Axis,
        body: Callable[..., Any],
        settings: Settings,
        has_condition: bool,
    ) -> None:
        super().__init__(step_fn, x_structure, axis)
        self._body, self._settings, self._has_condition = body, settings, has_condition
        self._examining = True
        self._watch: PythonWatch | None = None
        self._python: Contents | None = None  # The Python objects after the first static step.
        self._runner: Runner | None = None
        self._compiled_from = 0

    @property
    def static(self) -> bool:
        return self._runner is not None

    def steps_per_call(self, start: int, state_bytes: int, room: int) -> int:
        if self._examining or start < self._compiled_from:
            return 1
        return _STEPS_PER_CALL if self.static else super().steps_per_call(start, state_bytes, room)

    def record(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> Result:
        return self._run(carry, xs, start, stop, record=True)

    def advance(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> Result:
        return self._run(carry, xs, start, stop, record=False)

    def finish(self) -> None:
        super().finish()
        self._stop_examining()

    def _stop_examining(self) -> None:
        self._examining, self._watch, self._python = False, None, None

    def _run(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int, *, record: bool
    ) -> Result:
        if self._examining:
            return self._examine(carry, xs, start, stop)
        if self._runner is None:
            return self.run_eagerly(carry, xs, start, stop)
        if stop <= (first := self._compiled_from):
            return self._warm_up(carry, xs, start, stop)
        if start < first:
            windows = [self.axis.divide(x, [first - start, stop - first]) for x in xs]
            carry, early = self._warm_up(carry, [x[0] for x in windows], start, first)
            carry, late = self._run(carry, [x[1] for x in windows], first, stop, record=record)
            return carry, [self.axis.unite(leaf) for leaf in zip(early, late)]
        if self._has_condition:
            self._check_condition()
        state = flatten(carry)
        tensors, ys = self._runner.run(state, xs, stop - start, record=record)
        if not record:
            tensors = [
                new if new is old else new.detach().requires_grad_(old.requires_grad)
                for new, old in zip(tensors, state.tensors)
            ]
        return state.with_tensors(tensors), ys

    def _check_condition(self) -> None:
        """In the forward pass, `cond_fn` has just run, and the kernels would miss its effects."""
        if self._watch is None or self._python is None:
            return
        try:
            check_unchanged(self._python, self._watch.snapshot())
        except GraphBreak:
            raise CheckpointError(
                "cond_fn changed a Python object that body_fn can read, after body_fn had been "
                "compiled. Carry that value in the state as a tensor, or use compile=False."
            ) from None

    def _warm_up(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> Result:
        """Runs eager steps, which compiled steps may follow in the same graph.

        Compiled steps are one node with an edge to every tensor of the state. Autograd would then
        run a custom Function of these steps on zeros, even if the loss does not depend on it.
        """
        first = next_node_number()
        with self.surveyed_by(None):  # The tracer would see the walk's own operators.
            carry, ys = self.run_eagerly(carry, xs, start, stop)
        roots = [edge_of(tensor) for tensor in flatten(carry).tensors if tensor.requires_grad]
        for node in new_nodes(roots, first, {None})[0]:
            if function_of(node) is not None:
                node.register_hook(_none_without_cotangents)
        return carry, ys

    def _examine(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> Result:
        """Runs exactly one step, and learns from it."""
        state, result = flatten(carry), None
        if self._watch is None:
            self._watch = PythonWatch([self._body, *state.structure.values()])
        watch = self._watch
        try:
            if self._python is None:
                known, before = watch.code_count, watch.snapshot() if start else None
                metadata = _metadata(state)
                with watch.calls():
                    result = self._warm_up(carry, xs, start, stop)
                if watch.graph_break is not None and (start or watch.break_is_certain):
                    raise GraphBreak(watch.graph_break)
                if before is not None and known == watch.code_count:
                    check_unchanged(before, after := watch.snapshot())
                    if _repeats(state, metadata, flatten(result[0]), start):
                        self._python = after
                elif start >= _MOST_WARM_UP:
                    raise GraphBreak("runs other code at each step")
            else:
                check_unchanged(self._python, watch.snapshot())
                scout = Scout(self, state, xs, start)
                result = scout.run(lambda: self._warm_up(carry, xs, start, stop))
                self._runner = Runner(*scout.trace(watch), self.axis, self._settings)
                self._examining, self._compiled_from = False, stop
        except GraphBreak as reason:
            self._stop_examining()
            message = f"compile=True: this loop runs eagerly, because the body {reason}."
            warnings.warn(message, stacklevel=2)
        return result or self._warm_up(carry, xs, start, stop)


def _none_without_cotangents(
    grads: Sequence[Any], cotangents: Sequence[Any]
) -> tuple[None, ...] | None:
    return (None,) * len(grads) if all(cotangent is None for cotangent in cotangents) else None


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
    now, structure = _metadata(after), before.structure
    if structure != after.structure:
        leaves = zip(structure.paths("state"), after.structure.paths("state"))
        path = next((one[0] for one, other in leaves if one != other), "state")
        change = f"changes a Python value or the structure at {path}"
    elif now != then:
        index = next(i for i, (one, other) in enumerate(zip(then, now)) if one != other)
        path = structure.path("state", index)
        change = f"changes the shape, strides, type or requires_grad of {path}"
    else:
        _require_separate_memory(after.tensors, before.tensors)
        return True
    spreading = [entry.fixed for entry in then] == [entry.fixed for entry in now] and now != then
    if step >= (_MOST_WARM_UP if spreading else 2):
        raise GraphBreak(f"{change} from step to step")
    return False


def _require_separate_memory(results: list[Tensor], inputs: list[Tensor]) -> None:
    """A kernel returns each result in memory of its own, so a view would stop being one."""
    invariant = set(map(id, inputs))
    for group in sharing_storage(results):
        for pair in itertools.combinations(group, 2):
            if not invariant.issuperset(map(id, pair)) and overlap(*pair):
                raise GraphBreak("returns state tensors that share memory")
