"""Runs the kernel of one step for many steps, forward or backward."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._native import implementation
from .._tensors import SMALL
from .._torch.compiler import inductor_kernel
from .checked import CheckedKernel, unfused
from .cuda_graphs import Kernel, replayed
from .graphs import batchable, extract, inputs_of, loop_invariant, needed, outputs_of
from .in_place import compile_in_place, updated_inputs, with_copies
from .native_loop import NativeLoop
from .rules import OPTIONS, refine
from .specs import TensorSpec, fitted

Column = Tensor | list[Tensor]  # This has one tensor for each step, in a stack or in a list.
Results = tuple[list[Tensor], list[Column]]

_FEWEST_NATIVE = 6  # Fewer steps do not pay for setting up the native loop.
_MOST_SCRATCH = 4  # The native loop holds all its temporaries at once: this many steps' outputs.
_TENSOR_BYTES = 450  # A tensor takes this much host memory beside its elements.


class Stepper:
    """A graph that takes carried tensors, a step's own tensors, and then `shared` ones.

    Its first `carried` outputs are the next step's first inputs. `kept` are the places that `run`
    may be asked for. It runs unfused until `compile`.
    """

    def __init__(
        self, graph: fx.GraphModule, carried: int, shared: int, kept: Sequence[int], backwards: bool
    ) -> None:
        self._carried, self._backwards = carried, backwards
        prologue, self._graph = _hoist(graph, shared)
        self._hoisted, self._width = len(outputs_of(prologue)), len(inputs_of(graph))
        self._prologue, self._kernel = unfused(prologue), unfused(self._graph)
        self._inputs, self._outputs = (
            [TensorSpec.of(node.meta["val"]) for node in nodes(self._graph)]
            for nodes in (inputs_of, outputs_of)
        )
        self._own = len(self._inputs) - shared - self._hoisted  # The shared inputs begin here.
        places = self._places(kept)
        self.updated = updated_inputs(self._graph, carried, places)
        # A carried tensor that is kept as an input and as an output is stored once.
        indices = {p if p < carried else p - len(self._inputs) for p in places}
        self._kept = [spec for index, spec in enumerate(self._outputs) if index in indices]
        self._native: tuple[NativeLoop, CheckedKernel] | None = None
        self._captured: Callable[..., Kernel] | None = None

    @property
    def nbytes(self) -> int:
        """The memory that the new outputs of one step take."""
        return self._bytes([s for i, s in enumerate(self._outputs) if i not in self.updated])

    @property
    def kept_bytes(self) -> int:
        """The most that one step adds to what `run` returns."""
        return self._bytes(self._kept)

    def _bytes(self, specs: Sequence[TensorSpec]) -> int:
        return max(1, sum(spec.nbytes + (0 if self._native else _TENSOR_BYTES) for spec in specs))

    def compile(self, cuda_graphs: bool) -> None:
        kernel, launches = compile_in_place(
            lambda graph: inductor_kernel(graph, OPTIONS, implementation()),
            refine(self._graph),
            self.updated,
        )
        self._kernel = checked = CheckedKernel(kernel, self._graph, self.updated)
        if cuda_graphs:
            self._captured = functools.cache(lambda *a: replayed(functools.partial(self._flat, *a)))
        elif launches and all(spec.is_dense for spec in self._inputs[: self._own] + self._outputs):
            sizes = len(self._inputs), self._carried
            native = NativeLoop(launches, *sizes, self._outputs, self.updated)
            if native.nbytes <= _MOST_SCRATCH * self.nbytes + SMALL:
                self._native = native, checked

    def run(
        self,
        carried: Sequence[Tensor],
        xs: Sequence[Column],
        shared: Sequence[Tensor],
        count: int,
        kept: Sequence[int],
        *,
        batched: bool = False,
    ) -> Results:
        """Returns the last carried tensors, and a column for each of `kept`.

        Those are places among the graph's inputs followed by its outputs. The carried tensors at
        the indices `updated` may be overwritten.
        """
        places = self._places(kept)
        if self._captured and not batched:
            stacks = map(stacked, xs, self._inputs[len(carried) :])
            results = self._captured(len(carried), count, places)(*carried, *stacks, *shared)
            return list(results[: self._carried]), list(results[self._carried :])
        shared = self._with_hoisted(shared)
        if self._native and count >= _FEWEST_NATIVE and not batched:
            (native, checked), first = self._native, -1 if self._backwards else 0
            steps = list(map(_by_steps, xs, self._inputs[len(carried) :]))
            if checked.is_right(lambda: (*carried, *(x[first] for x in steps), *shared)):
                last, found = native.run(carried, steps, shared, count, places, self._backwards)
                return last, [found[place] for place in places]
        kernel = batchable(self._graph) if batched else self._kernel
        return self._in_python(kernel, carried, xs, shared, count, places)

    def _places(self, kept: Sequence[int]) -> tuple[int, ...]:
        """The hoisted inputs come before the outputs."""
        return tuple(place + self._hoisted * (place >= self._width) for place in kept)

    def _with_hoisted(self, shared: Sequence[Tensor]) -> list[Tensor]:
        hoisted = self._prologue(*shared) if self._hoisted else ()
        return [*shared, *map(fitted, hoisted, self._inputs[self._width :])]

    def _in_python(
        self,
        kernel: Kernel,
        carried: Sequence[Tensor],
        xs: Sequence[Column],
        shared: Sequence[Tensor],
        count: int,
        kept: Sequence[int],
    ) -> Results:
        given = dict(enumerate(xs, len(carried)))
        columns: dict[int, Any] = {place: [] for place in kept if place not in given}
        steps = list(zip(*xs)) if xs else [()] * count
        for own in reversed(steps) if self._backwards else steps:
            values = [*carried, *own, *shared]
            values += kernel(*values)
            for place, column in columns.items():
                column.append(values[place])
            carried = values[len(self._inputs) :][: self._carried]
            del values
        for column in columns.values() if self._backwards else ():
            column.reverse()
        return list(carried), [{**given, **columns}[place] for place in kept]

    def _flat(self, carried: int, count: int, kept: Sequence[int], *inputs: Tensor) -> list[Tensor]:
        """Those steps as one kernel, which a CUDA graph can capture."""
        xs, shared = inputs[carried : self._own], self._with_hoisted(inputs[self._own :])
        first = with_copies(inputs[:carried], self.updated)
        last, columns = self._in_python(self._kernel, first, xs, shared, count, kept)
        specs = self._inputs + self._outputs
        return [*last, *(stacked(column, specs[place]) for column, place in zip(columns, kept))]


def as_stack(column: Column) -> Tensor:
    return column if isinstance(column, Tensor) else torch.stack(column)


def stacked(column: Column, spec: TensorSpec) -> Tensor:
    return fitted(as_stack(column), spec.stacked(len(column)))


def _by_steps(column: Column, spec: TensorSpec) -> Tensor:
    """A stack of tensors of that spec, however far apart they are."""
    is_ready = isinstance(column, Tensor) and spec.describes(column[0])
    return as_stack(column) if is_ready else stacked(column, spec)


def _hoist(graph: fx.GraphModule, count: int) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Splits off constants and what depends only on the last `count` inputs, as further inputs."""
    inputs, outputs = inputs_of(graph), outputs_of(graph)
    shared = inputs[len(inputs) - count :]
    invariant = loop_invariant(graph, shared).difference(shared)
    chosen = {node for node in invariant if not _is_free_when_fused(node)}
    chosen.update(graph.graph.find_nodes(op="get_attr", sort=False))
    used = needed(outputs, chosen.__contains__)
    hoisted = [node for node in graph.graph.nodes if node in chosen and node in used]
    return extract(graph, shared, hoisted), extract(graph, inputs + hoisted, outputs)


def _is_free_when_fused(node: Any) -> bool:
    """Whether that node is a view, or elementwise and so large that storing it would cost more."""
    op = node.args[0].target if node.target is operator.getitem else node.target
    is_elementwise = getattr(op, "namespace", "") == "aten" and torch.Tag.pointwise in op.tags
    value = node.meta.get("val")
    is_large = isinstance(value, Tensor) and value.nbytes > SMALL
    return getattr(op, "is_view", False) or (is_elementwise and is_large)
