"""The inputs and outputs of the loop's node, and the gradients that belong to them."""

import itertools
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.graph import Edge, Node


@dataclass(frozen=True)
class NodeInputs:
    """The inputs of the loop's node, in this order (invariant 2)."""

    # A handle for each initial state tensor that requires grad, keyed by that tensor's index.
    handles: Mapping[int, Tensor]
    xs: Mapping[int, Tensor]  # The leaves that require grad, keyed by their index.
    captured: Mapping[Edge, Tensor]
    # The tensor behind each handle, and the node that it had when the loop began.
    initial: list[tuple[weakref.ref[Tensor], Node]]

    def tensors(self) -> list[Tensor]:
        return [*self.handles.values(), *self.xs.values(), *self.captured.values()]

    def originals(self) -> list[Tensor | None]:
        """Like `tensors`, with the caller's own tensor for each handle, or None if it is gone."""
        return [*(ref() for ref, _ in self.initial), *self.xs.values(), *self.captured.values()]


@dataclass(frozen=True)
class NodeOutputs:
    """The outputs of the loop's node, in this order."""

    state: list[int]  # Indices of the final state's tensors.
    ys: dict[int, int]  # Indices of the leaves of `ys`. See `Outputs.differentiable`.
    places: list[int]  # `Structure.places` of the final state.


class Cotangents(NamedTuple):
    """The gradients that arrive for the final state and for the `ys`, keyed by tensor index."""

    state: dict[int, Tensor]
    ys: dict[int, Tensor]

    @classmethod
    def of(cls, outputs: NodeOutputs, grads: Sequence[Tensor | None]) -> "Cotangents":
        rest = iter(grads)
        state, ys = (
            {index: grad for index, grad in zip(indices, rest) if grad is not None}
            for indices in (outputs.state, outputs.ys)
        )
        return cls(state, ys)


class Wanted:
    """The inputs whose gradients the running backward needs. `flags` has one flag per input."""

    def __init__(self, inputs: NodeInputs, flags: Iterable[bool]) -> None:
        self._inputs, flags = inputs, iter(flags)
        self.flags = list(itertools.islice(flags, len(inputs.tensors())))
        self.is_full = next(flags, False)  # Only a backward to every leaf wants the node's anchor.
        rest = iter(self.flags)
        self.state = {index for index, flag in zip(inputs.handles, rest) if flag}
        self.xs = {index for index, flag in zip(inputs.xs, rest) if flag}
        self.captured = [edge for edge, flag in zip(inputs.captured, rest) if flag]

    def arrange(
        self,
        state: Mapping[int, Tensor | None],
        xs: Mapping[int, Tensor | None],
        captured: Mapping[Edge, Tensor | None],
    ) -> list[Tensor | None]:
        """Lists the gradients in the order of the node's inputs."""
        inputs = self._inputs
        return [
            *map(state.get, inputs.handles),
            *map(xs.get, inputs.xs),
            *map(captured.get, inputs.captured),
        ]


class Sum:
    """A running sum of gradients.

    It is None until it has a term, and sparse while all terms are. Terms in half precision are
    added in single precision.
    """

    def __init__(self) -> None:
        self._total: Tensor | None = None
        self._dtype: torch.dtype | None = None
        self._owned = False  # The first term may be a tensor that others still use.

    def add(self, term: Tensor | None) -> None:
        total = self._total
        if term is None:
            return
        if total is None:
            self._total, self._dtype = term, term.dtype
        elif self._owned and not torch.is_grad_enabled():
            total.add_(term)
        else:
            if total.is_floating_point() and total.element_size() < 4:
                total = total.float()
            dense_first = total.layout == torch.strided
            self._total = (
                total + term.to(total.dtype) if dense_first else term.to(total.dtype) + total
            )
            self._owned = self._total.layout == torch.strided

    def result(self) -> Tensor | None:
        return None if self._total is None else self._total.to(self._dtype)
