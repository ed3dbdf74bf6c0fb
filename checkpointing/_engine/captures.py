"""The tensors that a body captures and that require grad, found from the edges of its graphs."""

import gc
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .._errors import CheckpointError
from .._internals.graph import (
    AccumulateGrad,
    Edge,
    Node,
    gradient_shapes,
    is_node_of,
    next_node_number,
    node_number,
    walk,
)
from .._internals.objects import tensor_hooks, version
from .._reach import reachable
from .cut import Entry, Past, edge_of

_LONGEST_SEARCH = 5000  # nodes of the graph before the loop

_HIDDEN = (
    "step {step} uses a tensor with a graph that an earlier step left outside the state (in an "
    "attribute or a list, say), or one that is gone or has been updated in place since. Carry it "
    "in the state, or detach it."
)
REBOUND = (
    "the body no longer reaches a tensor of shape {shape} that required grad in the first pass: a "
    "variable that it reads was rebound before backward. Bind it with a default argument or "
    "functools.partial."
)
STRANGER = (
    "a replay used a tensor that requires grad and that the first pass did not use. Either a "
    "variable that the body reads was rebound before backward (bind it with a default argument or "
    "functools.partial), a captured tensor has been written to (write to a clone), or the body "
    "makes such a tensor and keeps it (detach what it keeps)."
)
_BYPASSED = (
    "the body passes a captured tensor to an operation that a replay cannot give a stand-in for "
    "it. Write MyFunction.apply(...) out in the body instead of calling a saved reference to it, "
    "or pass tensor.view_as(tensor)."
)


class Captures:
    def __init__(self, body: Callable[..., Any], near: Mapping[int, Tensor]) -> None:
        self.tensors: dict[Edge, Tensor] = {}
        self.regular = True  # whether every segment has used them all
        self.refusal: str | None = None
        self._body, self._near = body, near
        self._versions: dict[Edge, int] = {}
        self._first_node = next_node_number()
        self._segments = 0
        self._unlinked: list[Tensor] = []
        # A leaf that a step makes looks captured, until it dies with that step's graph.
        self._candidates: dict[int, tuple[weakref.ref[Tensor], int, bool]] = {}
        self._index: dict[int, list[weakref.ref[Tensor]]] = {}  # non-leaves, by node number
        self.foreign = {
            node
            for tensor in near.values()
            if (node := tensor.grad_fn) is not None and node_number(node) >= self._first_node
        }

    def note(self, under_state: list[Edge], others: list[Edge], past: Past, step: int) -> None:
        """Takes in the edges that leave a segment of the first pass."""
        feeding, known = set(under_state), 0
        for edge in dict.fromkeys(under_state + others):
            if edge not in self.tensors and type(edge[0]) is not AccumulateGrad:
                self._add_non_leaf(edge, past, step)
            if edge in self.tensors:
                known += 1
                if edge in feeding:
                    past.sources.add(edge[0])
            elif type(edge[0]) is AccumulateGrad:
                leaf = edge[0].variable
                ref, then, fed = self._candidates.get(id(leaf), (None, 0, False))
                if ref is None or ref() is not leaf:
                    ref, then, fed = weakref.ref(leaf), version(leaf), False
                self._candidates[id(leaf)] = (ref, then, fed or edge in feeding)
        self.regular &= known == len(self.tensors)
        self._segments += 1

    def confirm(self, past: Past) -> None:
        """Call when the segment is gone: the leaves that outlive it are captured."""
        for ref, then, feeds in self._candidates.values():
            if (leaf := ref()) is not None and leaf.requires_grad and leaf.is_leaf:
                edge = edge_of(leaf)
                self._add(edge, leaf, then)
                self.regular &= self._segments == 1
                if feeds:
                    past.sources.add(edge[0])
        self._candidates.clear()
        past.add(self._unlinked)
        self._unlinked.clear()

    @property
    def has_candidates(self) -> bool:
        return bool(self._candidates)

    def known(self) -> list[Tensor]:
        """Those found so far, with the leaves that the body is known not to have made."""
        leaves = [ref() for ref, _, _ in self._candidates.values()]
        return [
            *self.tensors.values(),
            *(t for t in leaves if t is not None and id(t) in self._near),
        ]

    def _add(self, edge: Edge, tensor: Tensor, count: int) -> None:
        self.tensors[edge], self._versions[edge] = tensor, count
        self._unlinked.append(tensor)

    def _add_non_leaf(self, edge: Edge, past: Past, step: int) -> None:
        if self.refusal is not None:
            return
        tensor = None if self._hides_state(edge[0], past) else self._find(edge)
        if tensor is None:
            self.refusal = _HIDDEN.format(step=step)
            return
        self._add(edge, tensor, version(tensor))
        self.regular &= self._segments == 0
        if node_number(edge[0]) >= next_node_number():
            self.foreign.add(edge[0])

    def _hides_state(self, node: Node, past: Past) -> bool:
        if not self._first_node <= node_number(node) < next_node_number():
            return False
        nodes, _ = walk([node], self._first_node, {None})
        pasts = (past, past.of_xs or past)
        return any(is_node_of(node, Entry) and node.past in pasts for node in nodes)

    def _find(self, edge: Edge) -> Tensor | None:
        """An edge does not lead to its tensor, so look where tensors are, in widening circles."""
        circles: list[Callable[[], Iterable[Any]]] = [
            tuple,  # nothing: an earlier search may have met it
            self._near.values,
            lambda: reachable([self._body]),
            gc.get_objects,
        ]
        for circle in circles:
            for item in circle():
                if issubclass(type(item), Tensor) and (node := item.grad_fn) is not None:
                    self._index.setdefault(node_number(node), []).append(weakref.ref(item))
            for ref in self._index.get(node_number(edge[0]), ()):
                if (tensor := ref()) is not None and edge_of(tensor) == edge:
                    return tensor
        return None

    def check_unchanged(self) -> None:
        if self.refusal is not None:
            raise CheckpointError(self.refusal)
        for edge, tensor in self.tensors.items():
            if version(tensor) != self._versions[edge]:
                raise CheckpointError(
                    f"a tensor of shape {tuple(tensor.shape)} that the body captures was updated "
                    "in place after the loop used it, so its steps cannot be replayed. Call "
                    "backward before the update (an optimiser step, say), or carry it in the "
                    "state. If the body updates it, as Embedding(max_norm=...) does, do that once "
                    "before the loop instead."
                )


def has_side_effects(edge: Edge, tensor: Tensor) -> bool:
    """Whether asking autograd for this gradient would fire a hook, perhaps a sibling's."""
    if edge[1] > 0 or tensor_hooks(tensor) or tensor.retains_grad:
        return True
    return len(gradient_shapes(edge[0])) > 1


def refuse_reentrant(nodes: Iterable[Node]) -> None:
    """A reentrant checkpoint has no edges to the weights that it uses, so they cannot be found."""
    if any(kind.__name__ == "CheckpointFunctionBackward" for kind in set(map(type, nodes))):
        raise CheckpointError(
            "the body uses a reentrant checkpoint, which hides the weights inside it from the "
            "loop. Give torch.utils.checkpoint use_reentrant=False, or use "
            "checkpointing.checkpoint."
        )


def descends(nodes: Sequence[Node], ancestors: set[Node]) -> bool:
    """Whether any of `ancestors` may lie under one of `nodes`. True if the search is too long."""
    queue, seen = list(nodes), {None}
    for node in itertools.islice(queue, _LONGEST_SEARCH):
        for child, _ in node.next_functions:
            if child in ancestors:
                return True
            if child not in seen:
                seen.add(child)
                queue.append(child)
    return len(queue) > _LONGEST_SEARCH


class Strangers:
    """Leaves that a replay used and the first pass did not. Fine if the replay itself made them."""

    def __init__(self, captures: Captures) -> None:
        self._captured = captures.tensors
        self._leaves: list[weakref.ref[Tensor]] = []

    def note(self, edges: Iterable[Edge]) -> None:
        for node, slot in edges:
            if (node, slot) in self._captured:
                raise CheckpointError(_BYPASSED)
            if type(node) is not AccumulateGrad:
                raise CheckpointError(STRANGER)
            self._leaves.append(weakref.ref(node.variable))

    def check_gone(self) -> None:
        """Call when the replay's graph is gone."""
        leaves, self._leaves = self._leaves, []
        if any(leaf() is not None for leaf in leaves):
            gc.collect()
            if any(leaf() is not None for leaf in leaves):
                raise CheckpointError(STRANGER)
