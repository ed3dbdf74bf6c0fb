"""Gives a leaf that a step has made, and that the caller still has, its gradient.

A replay makes that leaf anew. The two are matched by the order in which their step uses them.
"""

import weakref
from collections.abc import Iterable, Mapping

from torch import Tensor

from ..._torch.graph import Edge, Node, edge_of, is_leaf_node
from ..._torch.objects import tensor_hooks
from ..graph_walk import StepGraph

# For some steps, the leaves that each was the first to use.
FirstUses = dict[int, list[weakref.ref[Tensor]]]


class RemadeLeaves:
    """Matches the leaves of one backward pass's recordings with the captured ones."""

    def __init__(
        self, first_uses: FirstUses, captured: Mapping[Edge, Tensor], proxies: Mapping[int, Tensor]
    ) -> None:
        self._first_uses, self._captured = first_uses, captured
        # The ids of the captured tensors, keyed by those of what a replay uses for them.
        self._ids = {id(proxies.get(id(t), t)): id(t) for t in captured.values() if first_uses}
        self._seen: set[Node] = set()
        self._matches: list[tuple[Edge, Edge]] = []

    def enter(self, entries: Iterable[Node]) -> None:
        self._seen = set(entries)

    def after_steps(self, graphs: Iterable[StepGraph]) -> None:
        for graph in graphs if self._first_uses else ():
            nodes = dict.fromkeys(node for node, _ in graph.exits if is_leaf_node(node))
            used = {node: self._ids.get(id(node.variable)) for node in nodes}
            made = [node for node, key in used.items() if key is None and node not in self._seen]
            self._seen.update(made)
            leaves = [reference() for reference in self._first_uses.get(graph.start, ())]
            missing = [leaf for leaf in leaves if id(leaf) not in used.values()]
            if len(missing) == len(made):
                for node, leaf in zip(made, missing):
                    self._match(node, leaf)

    def take(self) -> list[tuple[Edge, Edge]]:
        """The edge to each leaf of the recording, with that to the captured leaf it stands for."""
        matches, self._matches, self._seen = self._matches, [], set()
        for (node, _), _ in matches:  # The captured leaf has the same hooks, and gets the sum.
            tensor_hooks(node.variable).clear()
        return matches

    def _match(self, node: Node, leaf: Tensor | None) -> None:
        if leaf is None or not leaf.requires_grad or leaf.shape != node.variable.shape:
            return
        if (edge := edge_of(leaf)) in self._captured:
            self._matches.append(((node, 0), edge))
