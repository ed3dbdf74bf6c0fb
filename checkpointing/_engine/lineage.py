"""How the tensors of a state descend from each other.

A cut makes them independent, which a gradient taken in the body would silently see. With edges
between their entries, such a gradient crosses the cut instead, and that raises (invariant 3).
"""

from collections.abc import Sequence

from torch import Tensor

from .._internals import AccumulateGrad, Node, next_node_number, node_number, walk
from .cut import edge_of

Lineage = list[tuple[list[int], list[int]]]  # tensors that enter together, and their ancestors

_DEEPEST_OUTSIDE = 500  # nodes of the graph before the loop


def lineage_of(tensors: Sequence[Tensor], first_node: int | None = None) -> Lineage | None:
    """Ancestors come first. None if there are none among the nodes from `first_node` on."""
    edges = {index: edge_of(t) for index, t in enumerate(tensors) if t.requires_grad}
    if len(edges) < 2:
        return None
    if first_node is None:
        first_node = next_node_number() - _DEEPEST_OUTSIDE
    numbers = {node: node_number(node) for node, _ in edges.values()}
    if not any(type(node) is AccumulateGrad for node in numbers):
        first_node = max(first_node, min(numbers.values()))
    roots = [node for node, number in numbers.items() if number >= first_node]
    nodes, _ = walk(roots, first_node, {None, *roots})
    bits = {edge: 1 << index for index, edge in edges.items()}
    below: dict[Node, int] = {}
    for node in sorted(nodes, key=node_number):
        found = 0
        for edge in node.next_functions:
            found |= bits.get(edge, 0) | below.get(edge[0], 0)
        below[node] = found
    return _grouped({index: below.get(node, 0) for index, (node, _) in edges.items()})


def _grouped(ancestors: dict[int, int]) -> Lineage | None:
    """From each tensor's ancestors, as a set of bits."""
    parents = 0
    for found in ancestors.values():
        parents |= found
    if not parents:
        return None
    groups: dict[tuple[int, int], list[int]] = {}
    for index, found in ancestors.items():
        # An ancestor enters alone, or a gradient by its neighbour would seem to need it.
        groups.setdefault((found, parents & 1 << index), []).append(index)
    return [
        (group, [index for index in ancestors if found >> index & 1])
        for (found, _), group in sorted(groups.items())
    ]
