"""The boundary between a segment's graph and the steps before it (invariant 3).

The earlier steps' graph is freed, so a backward that needs it must fail rather than stop early.
"""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._errors import CheckpointError
from ..._torch.graph import Node, edge_of, is_wanted

_ESCAPED = (
    "backward reached a tensor that left the loop's body other than as state or y (through a list "
    "or an attribute, say), and its graph was freed to save memory. Return it as a y of scan, "
    "carry it in the state, add its loss with surrogate_loss, or detach it. Or use "
    "checkpointing.rematerialize around the plain loop."
)
REACHES_BACK = (
    "a gradient taken inside the body reaches back into earlier steps, whose graph was freed to "
    "save memory. Differentiate with respect to the step's own state (carry the weights in the "
    "state), detach the state first, or use checkpointing.rematerialize around the plain loop."
)


def anchor() -> Tensor:
    """An empty input that makes a Function's outputs require grad."""
    return torch.empty(0, device="cpu", requires_grad=True)


class _Link(Function):
    """Gives an empty tensor an edge to each input, and passes no gradient along them."""

    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class History:
    """Represents all earlier steps in the graph, with an edge to every tensor that they used.

    Autograd skips a node that leads to none of the tensors that it was asked about. These edges
    make it run a boundary's node whenever the plain loop's backward would have gone on from there.
    """

    def __init__(self, initial: Sequence[Tensor], xs: Sequence[Tensor] = ()) -> None:
        self.of_xs = History(xs) if xs else None  # A window of `xs` depends on no earlier step.
        tensors = [*initial, *xs]
        self._link, self._added = _Link.apply(anchor(), *tensors), list[Tensor]()
        # The nodes that the state depends on. This leaves out those used only for a `y`.
        self.sources = {edge_of(tensor)[0] for tensor in tensors}

    def add(self, tensors: Sequence[Tensor]) -> None:
        self._added += tensors

    @property
    def link(self) -> Tensor:
        if self._added:
            self._link, self._added = _Link.apply(self._link, *self._added), []
        return self._link


class Phase(enum.Enum):
    """Who can be running a backward that reaches a boundary."""

    RUNNING = enum.auto()  # The body, while the segment's steps run.
    REVERSING = enum.auto()  # The engine, which collects the gradients at the boundary.
    CLOSED = enum.auto()  # The caller, through a tensor that has escaped from the body.


class Boundary:
    """The place where the state and the `xs` enter one segment's graph."""

    def __init__(self) -> None:
        self.phase = Phase.CLOSED

    def enter(
        self, tensors: Sequence[Tensor], history: History | None, parents: Iterable[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Returns aliases that require grad and are not leaves, so they may be updated in place.

        `parents` are tensors of the same state from which `tensors` were computed.
        """
        links = () if history is None else (history.link, *parents)
        return Entry.apply(self, history, tensors, anchor(), *links)

    def check_crossing(self, history: History | None, below: Sequence[Node]) -> None:
        """`below` are the entry node's children: the anchor, the history's link and the parents."""
        if self.phase is Phase.CLOSED:
            raise CheckpointError(_ESCAPED)
        if self.phase is Phase.REVERSING:
            return
        # Crossing is harmless if it leads only to a weight that the state does not depend on yet.
        if history is None or any(map(is_wanted, (below[0], *below[2:], *history.sources))):
            raise CheckpointError(REACHES_BACK)


class Entry(Function):
    """The autograd node of a boundary. It passes nothing on: `BackwardPass` reads its edges."""

    @staticmethod
    def forward(
        ctx: Any, boundary: Boundary, history: History | None, tensors: Sequence[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.boundary, ctx.history = boundary, history
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[None, ...]:
        if any(grad is not None for grad in grads) or ctx.boundary.phase is Phase.RUNNING:
            ctx.boundary.check_crossing(ctx.history, [node for node, _ in ctx.next_functions])
        return (None,) * len(ctx.needs_input_grad)
