"""A gradient taken in the body by a state tensor that the body also captures, or that has a hook.

After a cut the state holds an alias, so the gradient misses the paths to the captured original.
That is refused, unless they add nothing, as in a pull `(w - w0) ** 2` towards the initial state.
"""

import contextlib
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._errors import CheckpointError
from .._internals.graph import AccumulateGrad, Edge, backpropagate, is_node_of, node_number
from .._internals.objects import tensor_hooks
from .captures import Captures
from .cut import Cut, Entry, Past, Phase, edge_of
from .segment import Segment

_CAPTURED_TOO = (
    "a gradient taken inside the body is by a state tensor that the body also captures, itself or "
    "through a tensor computed from it, and would miss that path. Put a clone of it in the state "
    "if the two are meant to be separate, or run the plain loop with block_size=0."
)
_HOOKED = (
    "a gradient taken inside the body is by a state tensor that has a hook from before this step "
    "or retains its gradient, and would bypass that. Put a clone of it in the state, or run the "
    "plain loop with block_size=0."
)


class Twins:
    """Follows through the cuts the state tensors that are given or captured ones themselves."""

    def __init__(
        self, given: Sequence[Tensor], captures: Captures, near: Mapping[int, Tensor], past: Past
    ) -> None:
        self._captures, self._near, self._past = captures, near, past
        # By place in the state. Weak, or a leaf that a step makes would look captured.
        self._originals = {i: weakref.ref(t) for i, t in enumerate(given) if t.requires_grad}
        self._aliases: dict[Edge, weakref.ref[Tensor]] = {}
        self._hooked_places: list[int] = []  # where a step has left a tensor with a hook
        self._hooked: set[Edge] = set()
        self._start = 0

    def entered(self, segment: Segment) -> None:
        entries, self._start = segment.entries, segment.start
        self._aliases = {entries[i][:2]: ref for i, ref in self._originals.items() if i in entries}
        self._hooked = {entries[i][:2] for i in self._hooked_places if i in entries}

    def left(self, segment: Segment) -> None:
        aliases, self._aliases, self._originals = self._aliases, {}, {}
        hooked, self._hooked, self._hooked_places = self._hooked, set(), []
        for place, tensor in enumerate(segment.state.tensors):
            node = tensor.grad_fn
            if tensor_hooks(tensor) or (node, tensor.output_nr) in hooked:
                self._hooked_places.append(place)
            if (ref := aliases.get((node, tensor.output_nr))) is not None:
                self._originals[place] = ref
            elif tensor.requires_grad and (node is None or node_number(node) < segment.first_node):
                self._originals[place] = weakref.ref(tensor)

    def check(
        self, roots: Sequence[Any], cotangents: Sequence[Tensor], by: Sequence[Any], keep: bool
    ) -> None:
        """Call before a gradient in the body. `keep` is its `create_graph`."""
        if not (self._aliases or self._hooked):
            return
        edges = [edge_of(t) for t in by if isinstance(t, Tensor) and t.grad_fn is not None]
        if not self._hooked.isdisjoint(edges):
            raise CheckpointError(_HOOKED)
        originals = {
            edge: original
            for edge in edges
            if edge in self._aliases
            and (original := self._aliases[edge]()) is not None
            and original.requires_grad
        }
        if not originals:
            return
        if any(tensor_hooks(t) or t.retains_grad for t in originals.values()):
            raise CheckpointError(_HOOKED)
        aliases = {edge_of(original): edge for edge, original in originals.items()}
        ends = _ends(roots, aliases, onward=True)
        if self._start and not self._captures.tensors.keys().isdisjoint(aliases):
            # Earlier steps may have led from the original to the rest of the state.
            others = (edge[0] for edge in ends if edge not in originals)
            if any(is_node_of(node, Entry) and node.past is self._past for node in others):
                raise CheckpointError(_CAPTURED_TOO)
        if not (met := [edge for edge in ends if edge in aliases]):
            return
        # Probing by one of these would fire a hook that the plain loop does not.
        hooked = {edge_of(t) for t in self._near.values() if t.requires_grad and tensor_hooks(t)}
        with _crossable(aliases[met[0]][0].cut):
            targets = [GradientEdge(*edge) for edge in met]
            grads = backpropagate(roots, cotangents, targets, create_graph=True)
            missed = [grad for grad in grads if grad is not None]
            if any(grad.any() for grad in missed):
                raise CheckpointError(_CAPTURED_TOO)
            if keep and _varies([t for t in missed if t.requires_grad], aliases, hooked):
                raise CheckpointError(_CAPTURED_TOO)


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
    """The cuts, leaves and `originals` under `roots`. With `onward`, also under an original."""
    edges = [edge_of(root) if isinstance(root, Tensor) else root[:2] for root in roots]
    edges = list(dict.fromkeys(edges))
    seen, ends = set(edges), []
    for edge in edges:
        node = edge[0]
        last = type(node) is AccumulateGrad or is_node_of(node, Entry)
        if last or edge in originals:
            ends.append(edge)
            if last or not onward:
                continue
        for child in node.next_functions:
            if child[0] is not None and child not in seen:
                seen.add(child)
                edges.append(child)
    return ends


@contextlib.contextmanager
def _crossable(cut: Cut) -> Iterator[None]:
    phase, cut.phase = cut.phase, Phase.REVERSING
    try:
        yield
    finally:
        cut.phase = phase
