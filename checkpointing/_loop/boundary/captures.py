"""Finds the tensors that a body captures and that require grad, from the edges of its graphs."""

import gc
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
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
from ..._torch.objects import version
from ..._tree.objects import Found, nearest
from .. import scope
from ..segment import Steps
from .entry import Entry, History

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


class Captures:
    """Collects the captured tensors in `tensors`, to become inputs of the node (invariant 2).

    An edge that leaves a segment's graph leads to a captured tensor, with one exception. A leaf
    that a step has made looks the same, but it dies when the segment is released.

    `nearby` holds the tensors that the body is known to reach, keyed by their id.
    """

    def __init__(
        self, body: Callable[..., Any], nearby: Mapping[int, Tensor], history: History
    ) -> None:
        self.tensors: dict[Edge, Tensor] = {}
        # The ids of those that no step has made. A replay must use these, and may make the others.
        self.preexisting: set[int] = set()
        self._body, self._nearby, self._history = body, nearby, history
        self.versions: dict[Edge, int] = {}  # What each had when a step first used it.
        self.refusal: str | None = None  # Why the node cannot have all its inputs, if it cannot.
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

    def after_steps(self, steps: Steps) -> None:
        _, state_exits, y_exits, _ = steps.graph
        feeding = dict.fromkeys(state_exits)
        for edge in {**feeding, **dict.fromkeys(y_exits)}:
            if edge not in self.tensors:
                if is_leaf_node(edge[0]):
                    self._add_candidate(edge[0].variable, edge in feeding)
                else:
                    self._add_non_leaf(edge, steps.start)
            if edge in feeding and edge in self.tensors:
                self._history.sources.add(edge[0])

    def after_release(self) -> None:
        for ref, then, feeds_state in self._candidates.values():
            if (leaf := ref()) is not None and leaf.requires_grad and leaf.is_leaf:
                edge = edge_of(leaf)
                self._add(edge, leaf, then)
                if feeds_state:
                    self._history.sources.add(edge[0])
        self._candidates.clear()
        self._history.add(self._not_in_history)
        self._not_in_history.clear()

    def finish(self) -> None:
        if self.refusal is not None:
            # A backward that asks only for these would otherwise skip the node, and its refusal.
            for found in self._left_by_steps():
                self._add(edge_of(found.item), found.item, version(found.item))

    def known(self) -> list[Tensor]:
        """The captured tensors so far, and the candidates that were there before the loop."""
        leaves = [candidate.leaf() for candidate in self._candidates.values()]
        return [
            *self.tensors.values(),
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
            if isinstance(t, nn.Parameter) or id(t) in self._nearby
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

    def _add(self, edge: Edge, tensor: Tensor, first_version: int) -> None:
        self.tensors[edge], self.versions[edge] = tensor, first_version
        self._not_in_history.append(tensor)
        if not self.ownership.owns(edge[0]):
            self.preexisting.add(id(tensor))

    def _add_candidate(self, leaf: Tensor, feeds_state: bool) -> None:
        known = self._candidates.get(id(leaf))
        if known is None or known.leaf() is not leaf:
            self._candidates[id(leaf)] = _Candidate(weakref.ref(leaf), version(leaf), feeds_state)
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
