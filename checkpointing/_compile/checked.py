"""Compilers have faults, so a kernel's first results are compared with its unfused graph's."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._errors import warn
from .cuda_graphs import Kernel
from .in_place import with_copies
from .opaque import only_once
from .specs import TensorSpec, conform

_TRIALS, _MARGIN = 8, 4


def warn_unfused(reason: str) -> None:
    warn(f"compile=True: a part of this loop runs unfused, as {reason}.")


def unfused(graph: fx.GraphModule) -> Kernel:
    """Runs `graph` by PyTorch's own operators, and gives its results a kernel's layouts."""
    specs, graph = _output_specs(graph), fx.GraphModule(graph, copy.deepcopy(graph.graph))
    for node in graph.graph.nodes:
        if node.target is torch.ops.prims.convert_element_type.default:  # That runs in Python.
            node.op, node.target = "call_method", "to"
    graph.recompile()
    return lambda *inputs: list(map(conform, graph.forward(*inputs), specs))


def _output_specs(graph: fx.GraphModule) -> list[TensorSpec]:
    outputs: Any = graph.graph.output_node().args[0]
    return [TensorSpec.of(node.meta["val"]) for node in outputs]


class CheckedKernel:
    """Calls `kernel` if it agrees with `graph` at the first call, and otherwise calls `graph`.

    The layouts must agree too, since one kernel's results go unchecked into the next. The first
    call leaves alone the inputs that the kernel has `updated`.
    """

    def __init__(self, kernel: Kernel, graph: fx.GraphModule, updated: Sequence[int] = ()) -> None:
        self._kernel, self._graph, self._updated = kernel, graph, updated
        self._chosen: Kernel | None = None

    def is_right(self, inputs: Callable[[], Sequence[Tensor]]) -> bool:
        """Whether the kernel has passed. If it has not been called yet, it is, on those inputs."""
        if self._chosen is None:
            self(*inputs())
        return self._chosen is self._kernel

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._chosen is not None:
            return self._chosen(*inputs)
        with only_once() as rewind:
            expected = self._graph.forward(*inputs)
            rewind()
            results = self._kernel(*with_copies(inputs, self._updated))
            specs = _output_specs(self._graph)
            if all(map(TensorSpec.describes, specs, results)) and self._agrees(
                inputs, results, expected, rewind
            ):
                self._chosen = self._kernel
                return results
        warn_unfused("Inductor's kernel gave other results than PyTorch's operators")
        self._chosen = unfused(self._graph)
        return list(map(conform, expected, specs))

    def _agrees(
        self,
        inputs: Sequence[Tensor],
        results: Sequence[Tensor],
        expected: Sequence[Tensor],
        rewind: Callable[[], None],
    ) -> bool:
        errors = _distances(results, expected)
        values = [node.meta.get("val") for node in self._graph.graph.nodes]
        eps = max((torch.finfo(t.dtype).eps for t in values if _rounds(t)), default=0)
        allowed = [eps**0.5 * _largest(tensor) for tensor in expected]
        generator = torch.Generator().manual_seed(0)
        for _ in range(_TRIALS):
            if all(map(operator.le, errors, allowed)):
                break
            # A result that cancels or sits on a threshold is sensitive to rounding. Allow it as
            # much error as a tiny perturbation of the inputs causes.
            perturbed = [_perturb(tensor, eps**0.75, generator) for tensor in inputs]
            rewind()
            moves = _distances(self._graph.forward(*perturbed), expected)
            allowed = [max(most, _MARGIN * move) for most, move in zip(allowed, moves)]
        return all(map(operator.le, errors, allowed))


def _rounds(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _largest(tensor: Tensor) -> float:
    """The largest magnitude among the finite elements."""
    return float(tensor.abs().nan_to_num_(0, 0).max()) if _rounds(tensor) and tensor.numel() else 0


def _distances(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """The largest differences. Of indices and masks, it is the number of elements that differ."""
    pairs = zip(results, expected)
    return [_largest(a - b) if _rounds(b) else int((a != b).sum()) for a, b in pairs]


def _perturb(tensor: Tensor, size: float, generator: torch.Generator) -> Tensor:
    if not _rounds(tensor):
        return tensor
    noise = torch.empty(tensor.shape, device="cpu").uniform_(-size, size, generator=generator)
    return tensor.addcmul(tensor, noise.to(tensor))
