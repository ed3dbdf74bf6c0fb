"""Finds the tensors that a body captures and that require grad, from the edges of its graphs."""

import gc
import itertools
import re
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..._errors import warn
from ..._torch.graph import (
    Edge,
    Node,
    Ownership,
    edge_of,
    is_leaf_node,
    is_node_of,
    next_node_number,
    node_number,
)
from ..._torch.objects import base_of, is_view, version
from ..._tree.objects import Found, nearest
from .. import scope
from ..segment import Steps
from .entry import Entry, History
from .leaves import FirstUses

_HIDDEN_STATE = (
    "step {step} uses a tensor with a graph that an earlier step left outside the state, in "
    "{holders}, or one that is gone or has been updated in place since. Carry it in the state, "
    "detach it, or use checkpointing.rematerialize around the plain loop."
)


class _Candidate(NamedTuple):
    """A leaf that a segment has used. It may be captured, or one of the steps may have made it."""

    leaf: weakref.ref[Tensor]
    version: int
    feeds_state: bool
    rank: int  # See `Captures._ranks`.


class Captures:
    """Collects the captured tensors in `tensors`, to become inputs of the node (invariant 2).

    An edge that leaves a segment's graph leads to a captured tensor, with one exception. A leaf
    that a step has made looks the same, but it dies once it has left the state and its segment is
    released.

    `nearby` holds the tensors that the body is known to reach, keyed by their id. `initial` are
    those of the initial state that cross directly, of which the first stored state has copies.
    """

    def __init__(
        self,
        body: Callable[..., Any],
        nearby: Mapping[int, Tensor],
        history: History,
        initial: Iterable[Tensor],
    ) -> None:
        self.tensors: dict[Edge, Tensor] = {}
        # The ids of those that no step has made. A replay must use these, and may make the others.
        self.preexisting: set[int] = set()
        self._body, self._nearby, self._history = body, nearby, history
        self.versions: dict[Edge, int] = {}  # What each had when a step first used it.
        self.refusal: str | None = None  # Why the node cannot have all its inputs, if it cannot.
        self.initial = {edge_of(t): t for t in initial if t.requires_grad}
        self._initial_versions = {edge: version(t) for edge, t in self.initial.items()}
        # An in-place update of a view leads to the edge of its base.
        self._initial_views = {
            edge_of(base_of(t)): edge
            for edge, t in self.initial.items()
            if is_view(t) and t.grad_fn
        }
        self.has_written_initial = False
        self._ranks: dict[Edge, int] = {}  # These rise in the order of the first uses.
        self._count = itertools.count()
        self.first_uses: FirstUses = {}
        self._unsettled: FirstUses = {}  # Those of them that still have a candidate.
        self._carried_leaves: set[int] = set()  # The ids of those that the state has held.
        # The state has used these, and still carries them. `lineage` says what depends on them.
        self._carried_sources: set[Node] = set()
        self._not_in_history: list[Tensor] = []
        self._candidates: dict[int, _Candidate] = {}  # Keyed by the leaf's id.
        self._non_leaves: dict[int, list[weakref.ref[Tensor]]] = {}  # Keyed by node number.
        # Nodes that exist before the loop and have a later number were made by another thread.
        self.foreign = set(scope.current().foreign)
        self.ownership = Ownership.from_now(self.foreign)  # The nodes of all the steps.
        self.foreign.update(
            node
            for tensor in nearby.values()
            if (node := tensor.grad_fn) is not None and node_number(node) >= self.ownership.first
        )

    def expect(self, tensors: Iterable[Tensor]) -> None:
        """Steps will be handed these. A generator may have computed them while the loop ran."""
        for tensor in tensors:
            if (node := tensor.grad_fn) is not None:
                self._non_leaves.setdefault(node_number(node), []).append(weakref.ref(tensor))
                if node_number(node) >= self.ownership.first:
                    self.foreign.add(node)

    @property
    def has_candidates(self) -> bool:
        return bool(self._candidates)

    def after_steps(self, steps: Steps, carried: Collection[Edge]) -> None:
        """`carried` are the edges to the state tensors that will cross directly."""
        _, state_exits, y_exits, _ = steps.graph
        self._note_first_uses(steps)
        feeding = dict.fromkeys(state_exits)
        for edge in {**feeding, **dict.fromkeys(y_exits)}:
            if edge in self.tensors or self._is_written(self._initial_views.get(edge)):
                pass
            elif edge in self.initial:
                self._add(edge, self.initial[edge], self._initial_versions[edge])
            elif is_leaf_node(edge[0]):
                self._add_candidate(edge[0].variable, edge in feeding)
            else:
                self._add_non_leaf(edge, steps.start)
            if edge in feeding and edge in self.tensors:
                self._carried_sources.add(edge[0])
        staying = self._carried_sources.intersection(node for node, _ in carried)
        self._history.sources |= self._carried_sources - staying
        self._carried_sources = staying

    def after_release(self, carried: Container[int] = ()) -> None:
        """`carried` are the ids of the tensors that are alive because the state holds them."""
        candidates, self._candidates = self._candidates, {}
        for key, candidate in candidates.items():
            if (leaf := candidate.leaf()) is None or not (leaf.requires_grad and leaf.is_leaf):
                if leaf is None and key in self._carried_leaves:
                    self._carried_leaves.remove(key)
                    self.preexisting.discard(key)
            elif key in carried and key not in self._nearby:
                self._candidates[key] = candidate
                self._carried_leaves.add(key)
                self.preexisting.add(key)
            else:
                edge = edge_of(leaf)
                self._ranks.setdefault(edge, candidate.rank)
                self._add(edge, leaf, candidate.version)
                if candidate.feeds_state:
                    sources = self._carried_sources if key in carried else self._history.sources
                    sources.add(edge[0])
        self._settle_first_uses()
        self._history.add(self._not_in_history)
        self._not_in_history.clear()

    def finish(self) -> None:
        self.after_release()
        for edge in filter(self._is_written, self.initial):  # A replay uses the stored copy.
            self.has_written_initial = True
            self.tensors.pop(edge, None)
        # A leaf is added late, and an enclosing replay may have one as the proxy of a non-leaf. The
        # node must have its inputs in the same order there.
        for edge in sorted(self.tensors, key=self._ranks.__getitem__):
            self.tensors[edge] = self.tensors.pop(edge)
        self._initial_views, self._ranks = {}, {}
        self.initial = {edge: t for edge, t in self.initial.items() if edge in self.tensors}
        if self.refusal is not None:
            # A backward that asks only for these would otherwise skip the node, and its refusal.
            for found in self._left_by_steps():
                self._add(edge_of(found.item), found.item, version(found.item))

    def updated(self, *, stored: bool) -> dict[Edge, Tensor]:
        """The tensors that have been updated in place since a step first used them.

        `stored` picks those that the state has held, of which a replay has copies, or the others.
        """
        return {
            edge: tensor
            for edge, tensor in self.tensors.items()
            if version(tensor) != self.versions[edge]
            and stored == (edge in self.initial or self._may_be_made(tensor))
        }

    def known(self) -> list[Tensor]:
        """The captured tensors so far, and the candidates that were there before the loop.

        It leaves out those that the body has only been given in its initial state.
        """
        leaves = [candidate.leaf() for candidate in self._candidates.values()]
        return [
            *(t for e, t in self.tensors.items() if e not in self.initial or id(t) in self._nearby),
            *(t for t in leaves if t is not None and id(t) in self._nearby),
        ]

    def outside_nodes(self) -> frozenset[Node]:
        """The nodes that are not a replay's own, though its thread may use their numbers."""
        return frozenset(self.foreign).union(n for n, _ in self.tensors if not is_leaf_node(n))

    def reachable_ids(self) -> set[int]:
        """Those of `preexisting` that are known to be held by more than a graph."""
        ids = {
            id(t)
            for t in self.tensors.values()
            if (isinstance(t, nn.Parameter) and not self._may_be_made(t)) or id(t) in self._nearby
        }
        return ids & self.preexisting

    def add_cached(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor.requires_grad and (edge := edge_of(tensor)) not in self.tensors:
                self._add(edge, tensor, version(tensor))

    def holders(self) -> str:
        """Names the places within the body's reach that hold a tensor from one of the steps."""
        names: dict[str, None] = {}
        for found in self._left_by_steps():
            # A list that collects such tensors is named once.
            parent = found.parent
            is_list = parent is not None and isinstance(parent.item, list)
            if (path := (parent if is_list and parent else found).path) is not None:
                names[re.sub(r"\.(\d+)", r"[\1]", path)] = None
            if len(names) == 3:
                break
        return ", ".join(names) or "an attribute or a list"

    def _left_by_steps(self) -> Iterator[Found]:
        for found in nearest([self._body]):
            if issubclass(type(found.item), Tensor) and self.ownership.owns(found.item.grad_fn):
                yield found

    def _may_be_made(self, leaf: Tensor) -> bool:
        return id(leaf) in self._carried_leaves and id(leaf) not in self._nearby

    def _is_written(self, edge: Edge | None) -> bool:
        """Whether the initial tensor that had this edge has been updated in place."""
        return edge is not None and version(self.initial[edge]) != self._initial_versions[edge]

    def _note_first_uses(self, steps: Steps) -> None:
        met: set[Edge] = set()
        for graph in steps.graph.steps:
            self._carried_leaves.update(id(n.variable) for n, _ in graph.carried if is_leaf_node(n))
            for edge in graph.exits:
                if edge not in self.tensors and edge not in met and is_leaf_node(edge[0]):
                    met.add(edge)
                    known = self._candidates.get(id(leaf := edge[0].variable))
                    is_known = known is not None and known.leaf() is leaf
                    if not (is_known or edge in self.initial or id(leaf) in self._nearby):
                        self._unsettled.setdefault(graph.start, []).append(weakref.ref(leaf))

    def _settle_first_uses(self) -> None:
        unsettled, self._unsettled = self._unsettled, {}
        for step, references in unsettled.items():
            alive = [id(leaf) for reference in references if (leaf := reference()) is not None]
            if any(key in self._candidates for key in alive):
                self._unsettled[step] = references
            elif alive:
                self.first_uses[step] = references

    def _add(self, edge: Edge, tensor: Tensor, first_version: int) -> None:
        self.tensors[edge], self.versions[edge] = tensor, first_version
        self._ranks.setdefault(edge, next(self._count))
        self._not_in_history.append(tensor)
        if not self.ownership.owns(edge[0]):
            self.preexisting.add(id(tensor))

    def _add_candidate(self, leaf: Tensor, feeds_state: bool) -> None:
        known = self._candidates.get(id(leaf))
        if known is None or known.leaf() is not leaf:
            self._candidates[id(leaf)] = _Candidate(
                weakref.ref(leaf), version(leaf), feeds_state, next(self._count)
            )
        elif feeds_state:
            self._candidates[id(leaf)] = known._replace(feeds_state=True)

    def _add_non_leaf(self, edge: Edge, step: int) -> None:
        if self.refusal is not None:
            return
        tensor = None if self._is_hidden_state(edge) else self._find(edge)
        if tensor is None:
            self.refusal = _HIDDEN_STATE.format(step=step, holders=self.holders())
            warn(f"backward through this loop will fail: {self.refusal}")
            return
        self._add(edge, tensor, version(tensor))
        if node_number(edge[0]) >= next_node_number():
            self.foreign.add(edge[0])

    def _is_hidden_state(self, edge: Edge) -> bool:
        """Whether an earlier segment of this loop computed it from the state or from the `xs`."""
        nodes: list[Node] = self.ownership.walk([edge])[0]
        histories = (self._history, self._history.of_xs or self._history)
        return any(is_node_of(node, Entry) and node.history in histories for node in nodes)

    def _find(self, edge: Edge) -> Tensor | None:
        """The tensor behind an edge. Autograd does not record it, so search in widening circles."""
        circles: list[Callable[[], Iterable[Any]]] = [
            tuple,  # Add nothing at first, since an earlier search may have met it.
            self._nearby.values,
            lambda: (found.item for found in nearest([self._body])),
            gc.get_objects,
        ]
        for circle in circles:
            for item in circle():
                if issubclass(type(item), Tensor) and (node := item.grad_fn) is not None:
                    self._non_leaves.setdefault(node_number(node), []).append(weakref.ref(item))
            for ref in self._non_leaves.get(node_number(edge[0]), ()):
                if (tensor := ref()) is not None and edge_of(tensor) == edge:
                    return tensor
        return None
