"""Finds out whether the loop's results depend on the initial state at all.

A body may detach its state, as truncated backpropagation does at the start of a window. The graph
behind that state may then be freed already, so the loop's node must have no edge to it.
"""

from collections.abc import Collection, Sequence

from torch import Tensor

from ..._torch.graph import Edge, edge_of, is_node_of
from ..block import Block
from ..guards import Guard
from ..segment import Segment
from .entry import Entry


class InitialReach(Guard):
    """`unreached` ends up with the indices of the initial tensors that no result depends on."""

    def __init__(self, initial: Sequence[Tensor], block: Block) -> None:
        self.unreached: set[int] = set()
        self._block = block
        # A leaf has no graph to free. These are the others, while only the state depends on them.
        self._open = {i for i, tensor in enumerate(initial) if tensor.grad_fn is not None}

    def exit(self, segment: Segment) -> None:
        if not self._open or self._block.static:
            return
        entries = {index: edge[:2] for index, edge in segment.entries.items()}
        ys = [window.edge[:2] for window in segment.y_windows]
        state = [edge_of(tensor) for tensor in segment.state.tensors if tensor.requires_grad]
        if segment.start == 0:
            targets = {entries[index]: index for index in self._open}
            self._open -= {targets[edge] for edge in _reached(ys, targets, segment)}
            kept = {targets[edge] for edge in _reached(state, targets, segment)}
            self.unreached, self._open = self._open - kept, self._open & kept
        # From here on, any tensor of the state is taken to depend on all that are still open.
        elif _reached(ys, entries.values(), segment, most=1):
            self._open = set()
        elif not _reached(state, entries.values(), segment, most=1):
            self.unreached, self._open = self.unreached | self._open, set()


def _reached(
    roots: list[Edge], targets: Collection[Edge], segment: Segment, most: int | None = None
) -> set[Edge]:
    """Those of `targets` that lie under `roots`. The search is depth first, and stops at `most`."""
    targets, pending, seen, found = set(targets), list(roots), {None}, set[Edge]()
    while pending and len(found) < (most or len(targets)):
        if (edge := pending.pop()) in targets:
            found.add(edge)
        elif edge[0] not in seen and segment.has_made(edge[0]) and not is_node_of(edge[0], Entry):
            seen.add(edge[0])
            pending += edge[0].next_functions[::-1]
    return found
