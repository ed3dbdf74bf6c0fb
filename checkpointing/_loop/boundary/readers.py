"""Refuses a gradient with respect to a result from which other results of the loop are computed.

The loop's node hides that dependence, so `autograd.grad(loss, h)` would miss what comes through a
last `y` that is computed from `h`. A hook or `retain_grad` gets all of it: see `result_hooks`.
"""

import collections
from collections.abc import Container, Mapping, Sequence
from typing import Any

from torch import Tensor

from ..._errors import CheckpointError
from ..._torch.graph import Edge, Node, edge_of, node_number, search
from ..._torch.patches import watching_every_gradient
from ..gradients import NodeOutputs
from ..segment import Lineage, Segment
from .lineage import lineage_of

_PARTIAL = (
    "a gradient is asked for with respect to a listed y or a tensor of a loop's final state, and "
    "would miss the part that comes through another result of the loop. Call retain_grad() on that "
    "tensor and run a full backward, or run the plain loop with block_size=0."
)

Readers = dict[int, tuple[set[int], set[int]]]  # The state tensors and the leaves of `y`.


def readers_of(segment: Segment, lineage: Lineage | None) -> Readers:
    """For the index of each state tensor, the other results that are computed from it."""
    tensors = segment.state.tensors
    edges = {(t.grad_fn, t.output_nr): i for i, t in enumerate(tensors) if t.grad_fn is not None}
    readers: Readers = {}
    for children, parents in reversed(lineage or ()):
        below = set(children).union(*(readers[child][0] for child in children if child in readers))
        for parent in parents:
            readers.setdefault(parent, (set(), set()))[0].update(below)
    if not (edges and segment.y_windows):
        return readers
    earliest = max(segment.ownership.first, min(node_number(node) for node, _ in edges))
    later = segment.ownership._replace(first=earliest)
    # The `y` of an earlier segment may have read a tensor that has been handed on since.
    handed_on = {edge[:2] for edge in segment.entries.values()} if segment.start else set()
    for window in segment.y_windows:
        nodes = later.walk([window.edge[:2]])[0]
        met = {window.edge[:2], *(edge for node in nodes for edge in node.next_functions)}
        for edge in (met | handed_on) & edges.keys():
            readers.setdefault(edges[edge], (set(), set()))[1].add(window.leaf)
    return readers


def readers_after_static_steps(segment: Segment) -> Readers:
    """The readers at the end of a loop whose later steps are like the last one of `segment`.

    A tensor that has only been handed on here will by then be one that an earlier step computed.
    Any other result may have read that.
    """
    tensors = segment.state.tensors
    readers = readers_of(segment, lineage_of(tensors, segment.ownership))
    entered = {edge[:2] for edge in segment.entries.values()}
    leaves = {window.leaf for window in segment.y_windows}
    for index, t in enumerate(tensors):
        if t.requires_grad and (t.is_leaf or (t.grad_fn, t.output_nr) in entered):
            readers[index] = set(range(len(tensors))) - {index}, leaves
    return readers


def refuse_partial_gradients(node: Node, readers: Readers, outputs: NodeOutputs) -> None:
    """This holds until `node.watch` is dropped."""
    of_state = {index: number for number, index in enumerate(outputs.state)}
    of_ys = {leaf: number for number, leaf in enumerate(outputs.ys, len(of_state))}
    node.readers = {
        of_state[index]: _numbers(state, of_state) | _numbers(ys, of_ys)
        for index, (state, ys) in readers.items()
        if index in of_state
    }
    if node.readers:
        node.watch = watching_every_gradient(_check)


def refuse_partial_listed(node: Node, read: Container[int], outputs: NodeOutputs) -> None:
    """The same for those listed `ys` that are `read`, as any other result may be what reads one."""
    numbered = enumerate(outputs.ys, len(outputs.state))
    node.readers |= {number: None for number, leaf in numbered if leaf in read}
    if node.readers:
        node.watch = watching_every_gradient(_check)


def _numbers(indices: set[int], numbers: Mapping[int, int]) -> set[int]:
    return {numbers[index] for index in indices if index in numbers}


def _check(roots: Sequence[Any], _: Any, targets: Sequence[Any], __: bool) -> None:
    hidden: set[Edge] = set()
    listed: set[Edge] = set()
    node: Node
    for target in targets:
        node, number = (
            (target.grad_fn, target.output_nr) if isinstance(target, Tensor) else target[:2]
        )
        if getattr(node, "watch", None) is not None:
            if (readers := node.readers.get(number, ())) is None:
                listed.add((node, number))
            hidden.update((node, reader) for reader in readers or ())
    if hidden or listed:
        starts = [edge_of(root) if isinstance(root, Tensor) else root[:2] for root in roots]
        edges = set(search(starts).edges)
        reached = collections.Counter(node for node, _ in edges)
        if hidden & edges or any(reached[edge[0]] > (edge in edges) for edge in listed):
            raise CheckpointError(_PARTIAL)
