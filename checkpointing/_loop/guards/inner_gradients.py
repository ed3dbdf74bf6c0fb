"""Checks a gradient that the body takes with respect to a state tensor that is only an alias.

After a boundary, the state holds an alias of the original tensor. If the body also captures the
original, a gradient with respect to the alias misses the paths that lead to the original. That is
refused, unless those paths add nothing, as with a penalty `(w - w0) ** 2` on leaving the initial
state `w0`. It is also refused if the original has a hook, which the gradient would bypass.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from ..._errors import CheckpointError
from ..._torch.graph import Edge, backpropagate, edge_of, is_leaf_node, is_node_of, search
from ..._torch.objects import tensor_hooks
from ..boundary.entry import REACHES_BACK, Boundary, Entry, Phase
from ..boundary.tracker import Boundaries
from ..segment import Segment
from . import Guard

_CAPTURED_TOO = (
    "a gradient taken inside the body is with respect to a state tensor that the body also "
    "captures, itself or through a tensor computed from it, and would miss that path. Put a clone "
    "of it in the state if the two are meant to be separate, or run the plain loop with "
    "block_size=0."
)
_HOOKED = (
    "a gradient taken inside the body is with respect to a state tensor that has a hook from "
    "before this step or retains its gradient, and would bypass that. Put a clone of it in the "
    "state, or run the plain loop with block_size=0."
)


class InnerGradients(Guard):
    """Follows the state tensors whose originals come from outside the loop, or have a hook."""

    def __init__(
        self, boundaries: Boundaries, xs: Sequence[Tensor], nearby: Mapping[int, Tensor]
    ) -> None:
        self._captures, self._history = boundaries.captures, boundaries.history
        self._nearby, initial = nearby, boundaries.initial.tensors
        # Between segments, these are keyed by the index in the state. The references are weak, or
        # a leaf that a step has made would stay alive and look captured.
        self._originals = {i: weakref.ref(t) for i, t in enumerate(initial) if t.requires_grad}
        self._hooked_places: list[int] = []
        # While a segment is open, the same are keyed by the alias's edge.
        self._aliases: dict[Edge, weakref.ref[Tensor]] = {}
        self._hooked: set[Edge] = set()
        self._direct: set[int] = set()  # The ids of the tensors that have no alias.
        self._start = 0
        self._initial = {i: edge_of(t) for i, t in enumerate(initial) if t.requires_grad}
        computed = [t for t in initial if t.grad_fn is not None and id(t) not in nearby]
        self._unnamed = set(map(edge_of, computed))
        self._xs = [edge_of(x) for x in xs if x.requires_grad]
        self._first_entries: dict[Edge, Edge] = {}  # For the first segment, each one's original.
        self._histories: dict[Edge, set[Edge]] = {}  # The initial tensors under each of those.

    def enter(self, segment: Segment) -> None:
        entries, self._start = segment.entries, segment.start
        self._direct = set(map(id, segment.direct.values()))
        self._aliases = {entries[i][:2]: ref for i, ref in self._originals.items() if i in entries}
        self._hooked = {entries[i][:2] for i in self._hooked_places if i in entries}
        if segment.start == 0:
            self._first_entries = {
                entries[i][:2]: edge for i, edge in self._initial.items() if i in entries
            }

    def exit(self, segment: Segment) -> None:
        aliases, self._aliases, self._originals, self._first_entries = self._aliases, {}, {}, {}
        hooked, self._hooked, self._hooked_places = self._hooked, set(), []
        for place, tensor in enumerate(segment.state.tensors):
            node = tensor.grad_fn
            if tensor_hooks(tensor) or (node, tensor.output_nr) in hooked:
                self._hooked_places.append(place)
            if (ref := aliases.get((node, tensor.output_nr))) is not None:
                self._originals[place] = ref
            elif tensor.requires_grad and (
                node is None or is_node_of(node, Entry) or not segment.ownership.owns(node)
            ):
                self._originals[place] = weakref.ref(tensor)

    def before_gradient(
        self,
        roots: Sequence[Any],
        cotangents: Sequence[Tensor],
        inputs: Sequence[Any],
        create_graph: bool,
    ) -> None:
        # A replay has a proxy for a tensor with hooks, and so would not call them.
        if any(id(t) in self._direct and (tensor_hooks(t) or t.retains_grad) for t in inputs):
            raise CheckpointError(_HOOKED)
        if self._unnamed:
            self._check_outside(roots, {edge_of(t) for t in inputs if id(t) in self._direct})
        if not (self._aliases or self._hooked):
            return
        edges = [edge_of(t) for t in inputs if isinstance(t, Tensor) and t.grad_fn is not None]
        if not self._hooked.isdisjoint(edges):
            raise CheckpointError(_HOOKED)
        originals = {
            edge: original
            for edge in edges
            if edge in self._aliases
            and (original := self._aliases[edge]()) is not None
            and original.requires_grad
            and edge_of(original) != edge  # It has become its own alias.
        }
        if not originals:
            return
        if any(tensor_hooks(t) or t.retains_grad for t in originals.values()):
            raise CheckpointError(_HOOKED)
        aliases = {edge_of(original): edge for edge, original in originals.items()}
        ends = _ends(roots, aliases, onward=True)
        self._check_histories(aliases, ends)
        if self._start and not self._captures.tensors.keys().isdisjoint(aliases):
            # Earlier steps may have led from the original to the rest of the state.
            others = (edge[0] for edge in ends if edge not in originals)
            if any(is_node_of(node, Entry) and node.history is self._history for node in others):
                raise CheckpointError(_CAPTURED_TOO)
        if not (met := [edge for edge in ends if edge in aliases]):
            return
        # A trial gradient with respect to one of these would fire a hook one time too many.
        hooked = {edge_of(t) for t in self._nearby.values() if t.requires_grad and tensor_hooks(t)}
        with _crossable(aliases[met[0]][0].boundary):
            targets = [GradientEdge(*edge) for edge in met]
            grads = backpropagate(roots, cotangents, targets, create_graph=True)
            missed = [grad for grad in grads if grad is not None]
            if any(grad.any() for grad in missed):
                raise CheckpointError(_CAPTURED_TOO)
            missed = [grad for grad in missed if grad.requires_grad]
            if create_graph and _varies(missed, aliases, hooked):
                raise CheckpointError(_CAPTURED_TOO)

    def _check_outside(self, roots: Sequence[Any], targets: set[Edge]) -> None:
        """Refuses a path from before the loop, which a replay's copy of the state would lack."""
        edges = [edge_of(root) if isinstance(root, Tensor) else root[:2] for root in roots]
        for edge in self._captures.ownership.walk(edges)[1] if targets else ():
            under = self._initial_under(edge) & targets
            if under and not self._unnamed.isdisjoint([edge, *under]):
                raise CheckpointError(REACHES_BACK if edge in self._unnamed else _CAPTURED_TOO)

    def _check_histories(self, aliases: dict[Edge, Edge], ends: list[Edge]) -> None:
        """Refuses a gradient that would go through the history of the initial state or of `xs`."""
        for end in (edge for edge in ends if is_node_of(edge[0], Entry)):
            if end[0].history is self._history.of_xs:
                sources = self._xs
            elif end[0].history is not self._history:
                continue
            elif (original := self._first_entries.get(end)) is not None:
                sources = [original]
            else:  # Earlier steps may have computed this tensor from any of them.
                sources = [] if end in aliases.values() else [*self._initial.values(), *self._xs]
            if any(not self._initial_under(source).isdisjoint(aliases) for source in sources):
                raise CheckpointError(REACHES_BACK)

    def _initial_under(self, edge: Edge) -> set[Edge]:
        if edge not in self._histories:
            initial = set(self._initial.values())
            self._histories[edge] = initial.intersection(search(edge[0].next_functions).edges)
        return self._histories[edge]


def _varies(missed: list[Tensor], aliases: dict[Edge, Edge], hooked: set[Edge]) -> bool:
    """Whether `missed` have a derivative, given that each alias is the same as its original."""
    ends = _ends(missed, aliases, onward=False)
    if not hooked.isdisjoint(ends):
        return True
    generator = torch.Generator().manual_seed(0)
    directions = [torch.rand(t.shape, generator=generator, device="cpu").to(t) for t in missed]
    grads = backpropagate(missed, directions, [GradientEdge(*e) for e in ends], create_graph=True)
    totals: dict[Edge, Tensor] = {}
    for edge, grad in zip(ends, grads):
        if grad is not None:
            key = aliases.get(edge, edge)
            totals[key] = totals[key] + grad if key in totals else grad
    return any(total.any() for total in totals.values())


def _ends(roots: Sequence[Any], originals: Collection[Edge], *, onward: bool) -> list[Edge]:
    """The entries, leaves and `originals` under `roots`. With `onward`, also under an original."""

    def is_end(edge: Edge) -> bool:
        return edge in originals or is_leaf_node(edge[0]) or is_node_of(edge[0], Entry)

    def follow(edge: Edge) -> Sequence[Edge]:
        stops = is_node_of(edge[0], Entry) or (edge in originals and not onward)
        return () if stops else edge[0].next_functions

    edges = (edge_of(root) if isinstance(root, Tensor) else root[:2] for root in roots)
    return list(filter(is_end, search(edges, follow=follow).edges))


@contextlib.contextmanager
def _crossable(boundary: Boundary) -> Iterator[None]:
    phase, boundary.phase = boundary.phase, Phase.REVERSING
    try:
        yield
    finally:
        boundary.phase = phase
