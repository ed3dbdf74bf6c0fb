"""Compilers have faults, so a kernel's first results are compared with its unfused graph's."""

import operator
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .cuda_graphs import Kernel
from .graphs import conform
from .tracer import TensorSpec

_TRIALS, _MARGIN = 8, 4


def warn_unfused(reason: str) -> None:
    warnings.warn(f"compile=True: a part of this loop runs unfused, as {reason}.", stacklevel=2)


class CheckedKernel:
    """Calls `kernel` if it agrees with `graph` at the first call, and otherwise calls `graph`."""

    def __init__(self, kernel: Kernel, graph: fx.GraphModule) -> None:
        self._kernel, self._graph = kernel, graph
        self._sound: bool | None = None

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if self._sound is None:
            self._sound = self._agrees(inputs)
            if not self._sound:
                warn_unfused("Inductor's kernel gave other results than PyTorch's operators")
        if self._sound:
            return self._kernel(*inputs)
        outputs: Any = self._graph.graph.output_node().args[0]
        pairs = zip(self._graph.forward(*inputs), outputs)
        return [conform(tensor, TensorSpec.of(node.meta["val"])) for tensor, node in pairs]

    def _agrees(self, inputs: Sequence[Tensor]) -> bool:
        expected = self._graph.forward(*inputs)
        errors = _distances(self._kernel(*inputs), expected)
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
            moves = _distances(self._graph.forward(*perturbed), expected)
            allowed = [max(most, _MARGIN * move) for most, move in zip(allowed, moves)]
        return all(map(operator.le, errors, allowed))


def _rounds(value: Any) -> bool:
    return isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex())


def _largest(tensor: Tensor) -> float:
    """The largest magnitude among the finite elements."""
    return float(tensor.abs().nan_to_num_(0, 0).max()) if _rounds(tensor) and tensor.numel() else 0


def _distances(results: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """The largest differences. Indices and masks are exempt, as a tie may go either way."""
    return [_largest(a - b) if _rounds(b) else 0 for a, b in zip(results, expected)]


def _perturb(tensor: Tensor, size: float, generator: torch.Generator) -> Tensor:
    if not _rounds(tensor):
        return tensor
    noise = torch.empty(tensor.shape, device="cpu").uniform_(-size, size, generator=generator)
    return tensor.addcmul(tensor, noise.to(tensor))
