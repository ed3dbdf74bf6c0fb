"""Refuses to lose a hook on a tensor that a step has left in a list or an attribute.

Backward goes through the graphs of replays, and never reaches that tensor's own. So it would call
no hook that is put there later, and find no gradient with respect to it.
"""

import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

from torch import Tensor

from ..._errors import CheckpointError
from ..._torch.graph import Edge, Node, is_node_of, next_node_number, node_number, search
from ..._torch.hook_tables import watching_every_hook
from ..._torch.modes import without_function_modes
from ..._torch.patches import watching_every_gradient
from ..segment import Recording
from .entry import Entry, History

_ESCAPED = (
    "a tensor that left the loop's body other than as state or y (through a list or an attribute, "
    "say) {what}, but backward does not pass through it. Call register_hook or retain_grad in the "
    "step that computes it, or use checkpointing.rematerialize around the plain loop."
)

# The loops that await a backward. Other threads change this, so a reader takes a copy.
_loops: set[weakref.ref["Escaped"]] = set()


class Escaped:
    """Watches the tensors of one loop's closed segments, for as long as it lives."""

    def __init__(self, history: History, foreign: Collection[Node]) -> None:
        self._numbers = range(next_node_number(), 0)  # Those of the closed segments' nodes.
        self._thread = threading.current_thread()
        self._history, self._foreign = weakref.ref(history), foreign
        self._hooks: list[tuple[Node, Callable[[], bool]]] = []
        self._watches = [watching_every_hook(_on_hook)]
        _loops.add(weakref.ref(self, _loops.discard))

    def close_segment(self) -> None:
        self._numbers = range(self._numbers.start, next_node_number())

    def finish(self, captured: Collection[Node], node: Node) -> None:
        """`node` is the loop's. A tensor that one step has cached for the others is `captured`."""
        self._foreign, node.escaped = captured, self
        self._watches.append(watching_every_gradient(_on_gradient))

    def exempt(self, nodes: Iterable[Node]) -> None:
        """The caller's backward does go through these."""
        self._foreign = {*self._foreign, *nodes}

    def check(self, tail: Recording | None = None) -> None:
        """`tail` is the graph of the last steps, if this backward does go through that."""
        end = self._numbers.stop if tail is None else tail.segment.ownership.first
        for node, is_there in self._hooks:
            if self._is_numbered(node) and node_number(node) < end and is_there():
                raise CheckpointError(_ESCAPED.format(what="has a later hook or retain_grad"))

    def note_hook(self, node: Node, is_there: Callable[[], bool]) -> None:
        if self._owns(node):
            self._hooks.append((node, is_there))

    def check_target(self, node: Node, roots: Sequence[Any]) -> None:
        """A gradient with respect to such a tensor is whole unless it comes through the loop."""
        if self._owns(node):
            edges = search((_node_of(root), 0) for root in roots).edges
            if any(getattr(below, "escaped", None) is self for below, _ in edges):
                raise CheckpointError(_ESCAPED.format(what="is among the inputs of a gradient"))

    def _owns(self, node: Node) -> bool:
        """Threads number their nodes separately, so on another one it takes a boundary to tell."""
        if not self._is_numbered(node):
            return False
        if threading.current_thread() is self._thread:
            return True

        def follow(edge: Edge) -> Sequence[Edge]:
            return edge[0].next_functions if self._is_numbered(edge[0]) else ()

        entries = [n for n, _ in search([(node, 0)], follow=follow).edges if is_node_of(n, Entry)]
        history = self._history()
        return history is not None and any(entry.history is history for entry in entries)

    def _is_numbered(self, node: Node) -> bool:
        return node_number(node) in self._numbers and node not in self._foreign


def _on_hook(tensor: Tensor, is_there: Callable[[], bool]) -> None:
    with without_function_modes():
        node = tensor.grad_fn
    for loop in () if node is None else _waiting():
        loop.note_hook(node, is_there)


def _on_gradient(roots: Sequence[Any], _: Any, targets: Sequence[Any], __: bool) -> None:
    for node in filter(None, map(_node_of, targets)):
        for loop in _waiting():
            loop.check_target(node, roots)


def _node_of(item: Any) -> Node:
    return item.grad_fn if isinstance(item, Tensor) else item.node


def _waiting() -> list[Escaped]:
    return [loop for reference in _loops.copy() if (loop := reference()) is not None]
