"""Refuses to lose a hook on a tensor that a step has left in a list or an attribute.

Backward goes through the graphs of replays, and never reaches that tensor's own. So it would call
no hook that is put there later, and find no gradient with respect to it. Under `torch.func` the
same holds for a part of a result's gradient, if its block has computed another result from it.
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
_READ = (
    "a result of a loop under a torch.func transform {what}, but would get only a part of the "
    "gradient, as another result is computed from it. Run the plain loop with block_size=0."
)

# The loops that await a backward. Other threads change this, so a reader takes a copy.
_loops: set[weakref.ref["Escaped"]] = set()


class Escaped:
    """Watches the tensors of one loop's closed segments, for as long as it lives."""

    def __init__(self, history: History | None, foreign: Collection[Node]) -> None:
        self._numbers = range(next_node_number(), 0)  # Those of the closed segments' nodes.
        self._thread = threading.current_thread()
        self._history, self._foreign = history and weakref.ref(history), foreign
        self._hooks: list[tuple[Node, Callable[[], bool]]] = []
        self._hooks_on_results: list[Callable[[], bool]] = []
        self._read: Collection[int] = ()
        self._watches = [watching_every_hook(_on_hook)]
        _loops.add(weakref.ref(self, _loops.discard))

    def close_segment(self) -> None:
        self._numbers = range(self._numbers.start, next_node_number())

    def finish(self, captured: Collection[Node], node: Node, read: Collection[int] = ()) -> None:
        """`node` stands for the steps, which have computed others from its outputs in `read`.

        A tensor that one step has cached for the others is `captured`.
        """
        self._foreign, self._read, node.escaped = captured, read, self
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
        if any(is_there() for is_there in self._hooks_on_results):
            raise CheckpointError(_READ.format(what="has a hook or retains its gradient"))

    def note_hook(self, edge: Edge, is_there: Callable[[], bool]) -> None:
        if self._is_read(edge):
            self._hooks_on_results.append(is_there)
        elif self._owns(edge[0]):
            self._hooks.append((edge[0], is_there))

    def check_target(self, edge: Edge, roots: Sequence[Any]) -> None:
        """A gradient with respect to such a tensor is whole unless it comes through the loop."""
        if (is_read := self._is_read(edge)) or self._owns(edge[0]):
            others = set(search(map(_edge, roots)).edges) - {edge}
            if any(getattr(node, "escaped", None) is self for node, _ in others):
                message = _READ if is_read else _ESCAPED
                raise CheckpointError(message.format(what="is among the inputs of a gradient"))

    def _is_read(self, edge: Edge) -> bool:
        return edge[1] in self._read and getattr(edge[0], "escaped", None) is self

    def _owns(self, node: Node) -> bool:
        """Threads number their nodes separately, so on another one it takes a boundary to tell."""
        if not self._is_numbered(node):
            return False
        if threading.current_thread() is self._thread:
            return True

        def follow(edge: Edge) -> Sequence[Edge]:
            return edge[0].next_functions if self._is_numbered(edge[0]) else ()

        entries = [n for n, _ in search([(node, 0)], follow=follow).edges if is_node_of(n, Entry)]
        history = self._history and self._history()
        return history is not None and any(entry.history is history for entry in entries)

    def _is_numbered(self, node: Node) -> bool:
        return node_number(node) in self._numbers and node not in self._foreign


def _on_hook(tensor: Tensor, is_there: Callable[[], bool]) -> None:
    with without_function_modes():
        edge = _edge(tensor)
    for loop in () if edge[0] is None else _waiting():
        loop.note_hook(edge, is_there)


def _on_gradient(roots: Sequence[Any], _: Any, targets: Sequence[Any], __: bool) -> None:
    for edge in map(_edge, targets):
        for loop in () if edge[0] is None else _waiting():
            loop.check_target(edge, roots)


def _edge(item: Any) -> Edge:
    """A leaf has None for its node."""
    return (item.grad_fn, item.output_nr) if isinstance(item, Tensor) else item[:2]


def _waiting() -> list[Escaped]:
    return [loop for reference in _loops.copy() if (loop := reference()) is not None]
