"""Sorts the flat gradients of the loop's node by what they belong to, and back."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from .._torch.graph import Edge
from .result import NodeInputs, NodeOutputs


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
        self._inputs, rest = inputs, iter(flags)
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
