"""Cuts a state from its past, so that the past can be freed and is never silently missed."""

import enum
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.autograd.graph import GradientEdge, get_gradient_edge

from .._errors import CheckpointError
from .._internals.graph import Edge, Node, is_wanted

ESCAPED = (
    "backward reached a tensor that left the loop's body other than as state or y (through a list "
    "or an attribute, say), and its graph was freed to save memory. Carry it in the state, return "
    "it as a y of scan, add its loss with surrogate_loss, or detach it."
)
_REACHES_BACK = (
    "a gradient taken inside the body reaches back into earlier steps, whose graph was freed to "
    "save memory. Differentiate with respect to the step's own state (carry the weights in the "
    "state), detach the state first, or run the plain loop with block_size=0."
)


def gradient_edge(tensor: Tensor) -> GradientEdge:
    """An edge that keeps its node alive, also for sparse tensors, which have no views."""
    if tensor.layout == torch.strided:
        return get_gradient_edge(tensor)
    with torch.enable_grad():
        owner: Node = tensor.clone().grad_fn
    return GradientEdge(owner.next_functions[0][0], tensor.output_nr, owner)


def edge_of(tensor: Tensor) -> Edge:
    node = tensor.grad_fn
    return (gradient_edge(tensor).node, 0) if node is None else (node, tensor.output_nr)


def anchor() -> Tensor:
    """An input that makes a Function's outputs require grad."""
    return torch.empty(0, device="cpu", requires_grad=True)


class _Link(Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class Past:
    """Stands in the graph for all earlier steps, with an edge to whatever they may depend on.

    Autograd skips a node that leads to nothing it was asked for. With these edges it cannot skip
    a cut (invariant 3).
    """

    def __init__(self, given: Sequence[Tensor], xs: Sequence[Tensor] = ()) -> None:
        self.of_xs = Past(xs) if xs else None  # no step has had a part in them
        given = [*given, *xs]
        self.link = _Link.apply(anchor(), *given)
        self.sources = {edge_of(tensor)[0] for tensor in given}  # what the state does depend on

    def add(self, tensors: Sequence[Tensor]) -> None:
        if tensors:
            self.link = _Link.apply(self.link, *tensors)


class Phase(enum.Enum):
    RUNNING = enum.auto()
    REVERSING = enum.auto()
    SHUT = enum.auto()


class Cut:
    """The place where one segment's tensors enter."""

    def __init__(self) -> None:
        self.phase = Phase.SHUT

    def enter(
        self, tensors: Sequence[Tensor], past: Past | None, ancestors: Iterable[Tensor] = ()
    ) -> Sequence[Tensor]:
        """Aliases that require grad, are no leaves, and may be updated in place."""
        links = () if past is None else (past.link, *ancestors)
        return Entry.apply(self, past, tensors, anchor(), *links)

    def crossed(self, past: Past | None, below: Sequence[Node]) -> None:
        """`below` are the nodes of the anchor, the link and the ancestors."""
        if self.phase is Phase.SHUT:
            raise CheckpointError(ESCAPED)
        if self.phase is Phase.REVERSING:
            return
        # Crossing is harmless if it only leads to a weight that no earlier step has used.
        if past is None or any(map(is_wanted, (below[0], *below[2:], *past.sources))):
            raise CheckpointError(_REACHES_BACK)


class Entry(Function):
    @staticmethod
    def forward(
        ctx: Any, cut: Cut, past: Past | None, tensors: Sequence[Tensor], *_: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.cut, ctx.past = cut, past
        ctx.set_materialize_grads(False)
        return tuple([tensor.detach() for tensor in tensors])

    @staticmethod
    def backward(ctx: Any, *_: Any) -> tuple[None, ...]:
        ctx.cut.crossed(ctx.past, [node for node, _ in ctx.next_functions])
        return (None,) * len(ctx.needs_input_grad)
