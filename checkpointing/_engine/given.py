"""The caller's own state tensors, which the body meets only as aliases."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CheckpointError
from .._internals.graph import Node
from .._internals.objects import set_version, version
from .._state import containers_of
from .cut import anchor

_OVERWRITTEN = (
    "backward reached a tensor that was given to a loop as its state and that the body then "
    "updated in place. Use the state that the loop returned, or give the loop a clone."
)


class Given:
    """Follows each given tensor through the cuts, to leave it as the plain loop would."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.tensors = tensors
        self._places = dict(enumerate(range(len(tensors))))  # where those still in the state are
        self._aliases: dict[int, tuple[Tensor, Node, bool]] = {}
        self._rewritten: set[int] = set()  # by an in-place update that autograd recorded

    def entered(self, state: Sequence[Tensor]) -> None:
        for index, place in self._places.items():
            alias = state[place]
            self._aliases[index] = (alias, alias.grad_fn, alias.requires_grad)

    def left(self, state: Sequence[Tensor]) -> int | None:
        """Returns the index of a leaf that was rewritten, which autograd forbids."""
        if not self._aliases:
            return None
        places = {id(tensor): place for place, tensor in enumerate(state)}
        aliases, self._aliases, self._places = self._aliases, {}, {}
        for index, (alias, node, required) in aliases.items():
            if alias.grad_fn is not node:
                self._rewritten.add(index)
                if self.tensors[index].is_leaf and self.tensors[index].requires_grad:
                    return index
            if id(alias) in places and (
                index in self._rewritten or alias.requires_grad == required
            ):
                self._places[index] = places[id(alias)]
        return None

    def untouched(self) -> dict[int, Tensor]:
        """The given tensors that are still in the state with their own history, by their place."""
        return {p: self.tensors[i] for i, p in self._places.items() if i not in self._rewritten}

    def write_back(self, results: list[Tensor]) -> None:
        """Gives each rewritten tensor the history of the numbers that it now holds."""
        for index in sorted(self._rewritten):
            tensor, place = self.tensors[index], self._places.get(index)
            count = version(tensor)
            _Rewrite.apply(tensor, anchor() if place is None else results[place], place is None)
            set_version(tensor, count)  # no number has changed
            if place is not None:
                results[place] = tensor


class GivenContainers:
    """Follows the caller's containers through the cuts, at each of which the body gets copies.

    Those that stay in the state end up as the plain loop leaves them: a cache is filled.
    """

    def __init__(self, init: Any) -> None:
        self.by_place = dict(enumerate(containers_of(init)))
        self._copies: list[Any] = []
        self._moved: set[int] = set()

    def entered(self, carry: Any, *, static: bool) -> None:
        if static:  # such steps rebuild every container, where the last eager step left it
            self.by_place = {p: c for p, c in self.by_place.items() if p not in self._moved}
        elif self.by_place:
            self._copies = containers_of(carry)

    def left(self, carry: Any) -> None:
        if not self._copies:
            return
        now = containers_of(carry)
        places = {id(container): place for place, container in enumerate(now)}
        moves = {p: places[id(c)] for p, c in enumerate(self._copies) if id(c) in places}
        self.by_place = {moves[p]: c for p, c in self.by_place.items() if p in moves}
        self._moved = {after for before, after in moves.items() if after != before}
        self._copies = []


class _Rewrite(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, history: Tensor, lost: bool) -> Tensor:
        ctx.lost = lost
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.lost and grads[0] is not None:
            raise CheckpointError(_OVERWRITTEN)
        return None, grads[0], None


class _Handles(Function):
    @staticmethod
    def forward(ctx: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        return tuple(
            torch.empty((), dtype=t.dtype, device=t.device).expand(t.shape).detach()
            for t in tensors
        )

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return grads


def handle(tensor: Tensor) -> Tensor:
    """A tensor with the present history of `tensor`, and without its memory."""
    return _Handles.apply(tensor)[0]


class _Graft(Function):
    @staticmethod
    def forward(ctx: Any, handle: Tensor, numbers: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return numbers.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        return grads[0], None


def graft(handle: Tensor, numbers: Tensor) -> Tensor:
    """`numbers`, with the history that `handle` holds."""
    return _Graft.apply(handle, numbers.detach())
