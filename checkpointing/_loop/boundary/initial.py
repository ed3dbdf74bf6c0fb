"""Leaves the caller's initial tensors as the plain loop would leave them.

The body is given those tensors themselves, which then count as captured. These classes follow them
from one segment to the next.
"""

import weakref
from collections.abc import Callable, Collection, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from ..._errors import CheckpointError
from ..._tensors import is_plain
from ..._torch.exchange import exchange
from ..._torch.graph import Edge, Node, edge_of, edges_of, is_node_of
from ..._torch.handles import Handle
from ..._torch.objects import base_of, is_view, set_version, version
from ..._tree.traits import Traits, linked_tensors
from ..block import Block
from ..checkpoints import Checkpoints
from ..segment import Segment
from .captures import Captures
from .entry import Entry, History, anchor

_OVERWRITTEN = (
    "backward reached a tensor that was given to a loop as its state and that the body then "
    "updated in place. Use the state that the loop returned, or give the loop a clone."
)
_LEAF_UPDATED = (
    "a leaf Variable that requires grad is being used in an in-place operation: the body updates "
    "the state that the loop was given. Give it a clone."
)


class InitialCarry:
    """Follows the tensors of the initial state, which steps may pass on or update in place.

    `named` has the ids of the tensors that the body is known to reach. A trial's state stands for
    that of any step, so none of it counts as captured.
    """

    def __init__(
        self, tensors: list[Tensor], named: Container[int], checkpoints: Checkpoints, is_trial: bool
    ) -> None:
        self.tensors, self._checkpoints = tensors, checkpoints
        differentiable = {index: t for index, t in enumerate(tensors) if t.requires_grad}
        self.handles = {index: Handle.apply(tensor) for index, tensor in differentiable.items()}
        self.origins = {i: (weakref.ref(t), edge_of(t)[0]) for i, t in differentiable.items()}
        self.direct = {} if is_trial else dict(enumerate(tensors))
        self._named = named
        self._first_only: list[int] = []  # See `forget`.
        # Those of them that autograd lets a step update, each with its node.
        self._nodes = {
            index: tensor.grad_fn
            for index, tensor in self.direct.items()
            if tensor.grad_fn is not None or not tensor.requires_grad
        }
        # A handle on the history of each one's base, if it has a history.
        self._histories = {
            index: Handle.apply(base) if is_view(tensors[index]) else self.handles[index]
            for index in self._nodes
            if (base := base_of(tensors[index])).requires_grad
        }
        # For each initial tensor that is still in the state, its index in the working state.
        self._places = dict(enumerate(range(len(tensors))))
        # For each of those, what the open segment has for it, with its node.
        self._given: dict[int, tuple[Tensor, Node]] = {}
        self._rewritten: set[int] = set()  # Autograd has recorded an in-place update of these.
        self._entangled: set[int] = set()  # These have been given a segment's graph themselves.
        self._holds_a_graph = self._has_detached = False
        # While one of those crosses as its own alias, this has what the caller knows it as.
        self._set_aside: dict[int, Tensor] = {}

    def enter(self, segment: Segment) -> None:
        for index, place in self._places.items():
            given = segment.state.tensors[place]
            self._given[index] = (given, given.grad_fn)

    def aliases(self) -> dict[int, Tensor]:
        """The caller's tensors that the open segment has an alias of, keyed by the alias's id."""
        pairs = ((given, self.tensors[index]) for index, (given, _) in self._given.items())
        return {id(given): tensor for given, tensor in pairs if given is not tensor}

    def exit(self, segment: Segment) -> None:
        for index in [i for i, node in self._nodes.items() if self.tensors[i].grad_fn is not node]:
            del self._nodes[index]
            if self.tensors[index].grad_fn is None:
                self._has_detached = True
            else:
                self._rewritten.add(index)
                self._entangled.add(index)
                self._holds_a_graph = True
        if segment.stop == 1 and not segment.recorded:
            self._first_only = [index for index, node in self._nodes.items() if node is not None]
        if not self._given:
            return
        places = {id(tensor): place for place, tensor in enumerate(segment.state.tensors)}
        aliases = self.aliases()
        given, self._given, self._places = self._given, {}, {}
        for index, (alias, node) in given.items():
            tensor = self.tensors[index]
            if alias.grad_fn not in (node, None):
                self._rewritten.add(index)
            if alias is not tensor:
                Traits(alias).give_to(tensor)
            for name, linked in linked_tensors(alias).items():
                vars(tensor)[name] = aliases.get(id(linked), linked)
            if id(alias) in places:
                self._places[index] = places[id(alias)]

    def follow(self, objects: Mapping[int, Tensor], left: Segment) -> Mapping[int, Tensor]:
        """Takes note of those `Crossing.objects` that are the caller's, and returns the others."""
        if not self._rewritten:
            return objects
        places = {id(tensor): place for place, tensor in objects.items()}
        for index in self._rewritten:
            if (place := places.pop(id(self.tensors[index]), None)) is not None:
                self._set_aside.setdefault(index, left.state.tensors[place])
            elif index in self._set_aside:
                exchange(self.tensors[index], self._set_aside.pop(index))
        return {place: objects[place] for place in places.values()}

    def give_back(self) -> None:
        """The caller's tensors are again the ones that its views and its graph refer to."""
        while self._set_aside:
            index, own = self._set_aside.popitem()
            exchange(tensor := self.tensors[index], own)
            if is_plain(tensor) and (tensor.shape, tensor.stride()) != (own.shape, own.stride()):
                tensor.data = own.data  # A step has called `t_`, say.

    def forget(self, captures: Captures, history: History) -> None:
        """A computed tensor that only the first step has used need not count as captured.

        So the loop does not keep its memory, and later steps are replayed without a proxy for it.
        Its gradient goes through its handle (see `Originals.connect`). A later step that uses it,
        or hands it on, captures it again.
        """
        for index in self._first_only:
            if id(tensor := self.tensors[index]) not in self._named:
                captures.tensors.pop(edge_of(tensor), None)
                _ = history.link  # Until its link is made, it holds the tensor itself.
        self._first_only = []
        captures.has_written_initial |= self._has_detached  # It too has lost its history.

    def note_writes(self, written: Iterable[Tensor]) -> None:
        """Steps have updated these through aliases of their views, which autograd did not see."""
        for tensor in written:
            index = next((i for i, t in enumerate(self.tensors) if t is tensor), None)
            if index is not None:
                self._rewritten.add(index)
                self._refuse_if_leaf(index)

    def release(self) -> None:
        """Frees a closed segment's graph from the caller's tensors that it has updated in place."""
        if self._holds_a_graph:
            self._holds_a_graph = False
            self._rewrite(dict.fromkeys(self._entangled))

    def untouched(self) -> dict[int, Tensor]:
        """The initial tensors that are still in the state with their own history, by place."""
        return {p: self.tensors[i] for i, p in self._places.items() if i not in self._rewritten}

    def rewritten(self) -> set[int]:
        """The ids of those that have been updated in place."""
        return {id(self.tensors[index]) for index in self._rewritten}

    def lost(self) -> list[Tensor]:
        """Those that have been updated in place, and have then left the state."""
        return [self.tensors[index] for index in self._rewritten - self._places.keys()]

    def unwritten(self) -> list[Tensor]:
        return [self.tensors[index] for index in self.handles if index not in self._rewritten]

    def write_back(self, results: list[Tensor], inputs: Callable[[], list[Tensor]]) -> None:
        """Gives each tensor that was updated in place the history of the values it now holds.

        A lost history leads to the loop's `inputs`, so that a gradient of any of them meets it.
        """
        places = {index: self._places.get(index) for index in sorted(self._rewritten)}
        rewritten = self.rewritten()
        sources = [t for t in inputs() if id(t) not in rewritten] if self.lost() else []
        self._rewrite({i: None if p is None else results[p] for i, p in places.items()}, sources)
        for index, place in places.items():
            if place is not None:
                results[place] = self.tensors[index]

    def _rewrite(
        self, histories: Mapping[int, Tensor | None], sources: Sequence[Tensor] = ()
    ) -> None:
        """A history of None is lost, and a backward that needs it raises."""
        tensors = dict(enumerate(self.tensors)) | self._set_aside
        counts = [(tensors[index], version(tensors[index])) for index in histories]
        for index in self._entangled:
            # Autograd fails an assertion if it finds no earlier node for a retained gradient.
            if not (base := base_of(tensors[index])).retains_grad:
                base.detach_()
                _Rewrite.apply(base, self._histories.get(index), False, anchor())
        for index, history in histories.items():
            lost = history is None
            _Rewrite.apply(tensors[index], history, lost, anchor(), *(sources if lost else ()))
        for tensor, count in counts:
            set_version(tensor, count)  # Its values have not changed.

    def _refuse_if_leaf(self, index: int) -> None:
        """Autograd would have refused the update, but saw only an alias. Undo it, and refuse."""
        if (tensor := self.tensors[index]).is_leaf and tensor.requires_grad:
            with torch.no_grad():
                tensor.copy_(self._checkpoints.load(0)[0].tensors[index])
            raise RuntimeError(_LEAF_UPDATED)


class _Rewrite(Function):
    """Replaces the history of `tensor`. If its new history was `lost`, a backward raises."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, history: Tensor | None, lost: bool, *_: Tensor) -> Tensor:
        ctx.lost, ctx.is_view = lost, is_view(tensor)
        ctx.set_materialize_grads(False)
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if ctx.lost and grads[0] is not None:
            raise CheckpointError(_OVERWRITTEN)
        # Given None for a view, autograd would drop the gradient of the rest of its base too.
        old = torch.zeros_like(grads[0]) if ctx.is_view and grads[0] is not None else None
        others = [None] * (len(ctx.needs_input_grad) - 2)
        return old, grads[0] if ctx.needs_input_grad[1] else None, *others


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
        # An update of a view in place leads to its base, and not to the view's own node.
        self._bases = {
            i: edge_of(base) for i in self._open if (base := base_of(initial[i])).grad_fn
        }
        self._edges = {index: edge_of(initial[index]) for index in self._open}

    def exit(self, segment: Segment) -> None:
        if not self._open or self._block.static:
            return
        entries = {index: edge[:2] for index, edge in segment.entries.items()}
        # A tensor that crosses directly has no entry.
        ends = [*entries.values(), *(self._edges[index] for index in self._open)]
        ends += [self._bases[index] for index in self._open & self._bases.keys()]
        ys = [window.edge[:2] for window in segment.y_windows]
        state = edges_of(segment.state.tensors)
        if segment.start == 0:
            targets = [(entries.get(index, self._edges[index]), index) for index in self._open]
            targets += [
                (self._bases[i], i) for i in self._open & self._bases.keys() - entries.keys()
            ]
            found = [_reached(roots, dict(targets), segment) for roots in (ys, state)]
            self._open -= {index for edge, index in targets if edge in found[0]}
            kept = {index for edge, index in targets if edge in found[1]}
            self.unreached, self._open = self._open - kept, self._open & kept
        # From here on, any tensor of the state is taken to depend on all that are still open.
        elif _reached(ys, ends, segment, most=1):
            self._open = set()
        elif not _reached(state, ends, segment, most=1):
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
