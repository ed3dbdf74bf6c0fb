"""Sorts the node's flat gradients by what they belong to, and back."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from .._internals.graph import Edge
from .tape import Tape


class Cotangents(NamedTuple):
    """The gradients of the results that have one, by their index."""

    state: dict[int, Tensor]
    ys: dict[int, Tensor]

    @classmethod
    def of(cls, tape: Tape, grads: Sequence[Tensor | None]) -> "Cotangents":
        rest = iter(grads)
        state, ys = (
            {index: grad for index, grad in zip(indices, rest) if grad is not None}
            for indices in (tape.state_outputs, tape.y_outputs)
        )
        return cls(state, ys)


def relocated(items: dict[int, Any], old: list[int], new: list[int]) -> dict[int, Any]:
    """Gradients or lists by state tensor, for the same state with tensors at the `new` places.

    A captured tensor that is at two places is one tensor, unless a cut made one of them an alias.
    """
    if old == new:
        return items
    twins = dict(zip(old, new))
    moved: dict[int, Any] = {}
    for index, item in items.items():
        if (twin := twins.get(index)) is not None:
            moved[twin] = moved[twin] + item if twin in moved else item
    return moved


class Wanted:
    """The inputs whose gradients the running backward has a use for."""

    def __init__(self, tape: Tape, flags: Sequence[bool]) -> None:
        self._inputs = list(tape.handles), tape.x_inputs, list(tape.captures.tensors)
        rest = iter(flags)
        self.state = {index for index, flag in zip(self._inputs[0], rest) if flag}
        self.xs = {index for index, flag in zip(self._inputs[1], rest) if flag}
        self.captured = [edge for edge, flag in zip(self._inputs[2], rest) if flag]

    def arrange(
        self,
        state: Mapping[int, Tensor | None],
        xs: Mapping[int, Tensor | None],
        captured: Mapping[Edge, Tensor | None],
    ) -> list[Tensor | None]:
        """In the order of the node's inputs."""
        in_state, in_xs, in_captured = self._inputs
        return [*map(state.get, in_state), *map(xs.get, in_xs), *map(captured.get, in_captured)]
