"""Leaves the caller's initial tensors and containers as the plain loop would leave them.

The body never sees those objects: at each boundary it gets aliases of the tensors and copies of the
containers. These classes follow them from one segment to the next.
"""

import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._errors import CheckpointError
from ..._torch.graph import Edge, Node, edge_of, edges_of, is_node_of
from ..._torch.objects import set_version, version
from ..._tree import Nest, flatten
from ..block import Block
from ..checkpoints import Checkpoints
from ..segment import Segment
from .entry import Entry, anchor

_OVERWRITTEN = (
    "backward reached a tensor that was given to a loop as its state and that the body then "
    "updated in place. Use the state that the loop returned, or give the loop a clone."
)
_LEAF_UPDATED = (
    "a leaf Variable that requires grad is being used in an in-place operation: the body updates "
    "the state that the loop was given. Give it a clone."
)


class InitialCarry:
    """Follows the tensors of the initial state, which steps may pass on or update in place."""

    def __init__(self, tensors: list[Tensor], checkpoints: Checkpoints) -> None:
        self.tensors, self._checkpoints = tensors, checkpoints
        differentiable = {index: t for index, t in enumerate(tensors) if t.requires_grad}
        self.handles = {index: _Handle.apply(tensor) for index, tensor in differentiable.items()}
        self.origins = {i: (weakref.ref(t), edge_of(t)[0]) for i, t in differentiable.items()}
        # For each initial tensor that is still in the state, its index in the working state.
        self._places = dict(enumerate(range(len(tensors))))
        # For each of those, its alias in the open segment, with its node and `requires_grad`.
        self._aliases: dict[int, tuple[Tensor, Node, bool]] = {}
        self._rewritten: set[int] = set()  # Autograd has recorded an in-place update of these.

    def enter(self, segment: Segment) -> None:
        for index, place in self._places.items():
            alias = segment.state.tensors[place]
            self._aliases[index] = (alias, alias.grad_fn, alias.requires_grad)

    def exit(self, segment: Segment) -> None:
        if not self._aliases:
            return
        places = {id(tensor): place for place, tensor in enumerate(segment.state.tensors)}
        aliases, self._aliases, self._places = self._aliases, {}, {}
        for index, (alias, node, required) in aliases.items():
            if alias.grad_fn is not node:
                self._rewritten.add(index)
                self._refuse_if_leaf(index)
            if id(alias) in places and (
                index in self._rewritten or alias.requires_grad == required
            ):
                self._places[index] = places[id(alias)]

    def untouched(self) -> dict[int, Tensor]:
        """The initial tensors that are still in the state with their own history, by place."""
        return {p: self.tensors[i] for i, p in self._places.items() if i not in self._rewritten}

    def write_back(self, results: list[Tensor]) -> None:
        """Gives each tensor that was updated in place the history of the values it now holds."""
        for index in sorted(self._rewritten):
            tensor, place = self.tensors[index], self._places.get(index)
            count = version(tensor)
            _Rewrite.apply(tensor, anchor() if place is None else results[place], place is None)
            set_version(tensor, count)  # Its values have not changed.
            if place is not None:
                results[place] = tensor

    def _refuse_if_leaf(self, index: int) -> None:
        """Autograd would have refused the update, but saw only an alias. Undo it, and refuse."""
        if (tensor := self.tensors[index]).is_leaf and tensor.requires_grad:
            with torch.no_grad():
                tensor.copy_(self._checkpoints.load(0)[0].tensors[index])
            raise RuntimeError(_LEAF_UPDATED)


class InitialContainers:
    """Follows the containers of the initial state, such as a cache that the body fills.

    `by_place` holds those that are still in the state, keyed by their number in its structure.
    """

    def __init__(self, containers: list[Any], init: Nest, block: Block) -> None:
        # A container without tensors is not copied, until a step puts a tensor into it.
        self.by_place = dict(enumerate(containers))
        self.copied = [c for number, c in self.by_place.items() if number not in init.originals]
        self._block = block
        self._copies: list[Any] = []
        self._moved: set[int] = set()

    def enter(self, segment: Segment) -> None:
        if self._block.static:
            # Static steps rebuild every container, so only one that stays in place is followed.
            self.by_place = {p: c for p, c in self.by_place.items() if p not in self._moved}
        elif self.by_place:
            self._copies = _containers(segment.carry)

    def exit(self, segment: Segment) -> None:
        if not self._copies:
            return
        now = _containers(segment.carry)
        places = {id(container): place for place, container in enumerate(now)}
        moves = {p: places[id(c)] for p, c in enumerate(self._copies) if id(c) in places}
        self.by_place = {moves[p]: c for p, c in self.by_place.items() if p in moves}
        self._moved = {after for before, after in moves.items() if after != before}
        self._copies = []


def _containers(nest: Any) -> list[Any]:
    containers: list[Any] = []
    flatten(nest, containers=containers)
    return containers


class _Rewrite(Function):
    """Replaces the history of `tensor`. If its new history was `lost`, a backward raises."""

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


class _Handle(Function):
    """Makes a tensor that has the shape and the present history of `tensor`, but not its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        scalar = torch.empty((), dtype=tensor.dtype, device=tensor.device)
        return scalar.expand(tensor.shape).detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Tensor | None:
        return grads[0]


class InitialReach:
    """Finds the initial tensors that no result depends on, and puts their indices in `unreached`.

    A body may detach its state, as truncated backpropagation does at the start of a window. The
    graph behind that state may then be freed already, so the loop's node must have no edge to it.
    """

    def __init__(self, initial: Sequence[Tensor], block: Block) -> None:
        self.unreached: set[int] = set()
        self._block = block
        # A leaf has no graph to free. These are the others, while only the state depends on them.
        self._open = {i for i, tensor in enumerate(initial) if tensor.grad_fn is not None}

    def exit(self, segment: Segment) -> None:
        if not self._open or self._block.static:
            return
        entries = {index: edge[:2] for index, edge in segment.entries.items()}
        ys = [window.edge[:2] for window in segment.y_windows]
        state = edges_of(segment.state.tensors)
        if segment.start == 0:
            targets = {entries[index]: index for index in self._open}
            self._open -= {targets[edge] for edge in _reached(ys, targets, segment)}
            kept = {targets[edge] for edge in _reached(state, targets, segment)}
            self.unreached, self._open = self._open - kept, self._open & kept
        # From here on, any tensor of the state is taken to depend on all that are still open.
        elif _reached(ys, entries.values(), segment, most=1):
            self._open = set()
        elif not _reached(state, entries.values(), segment, most=1):
            self.unreached, self._open = self.unreached | self._open, set()


def _reached(
    roots: list[Edge], targets: Collection[Edge], segment: Segment, most: int | None = None
) -> set[Edge]:
    """Those of `targets` that lie under `roots`. The search is depth first, and stops at `most`."""
    targets, pending, seen, found = set(targets), list(roots), {None}, set[Edge]()
    while pending and len(found) < (most or len(targets)):
        if (edge := pending.pop()) in targets:
            found.add(edge)
        elif (
            edge[0] not in seen
            and segment.ownership.owns(edge[0])
            and not is_node_of(edge[0], Entry)
        ):
            seen.add(edge[0])
            pending += edge[0].next_functions[::-1]
    return found
