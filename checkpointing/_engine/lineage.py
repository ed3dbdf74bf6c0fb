"""How the tensors of a state descend from each other.

A cut makes them independent, which a gradient taken in the body would silently see. With edges
between their entries, such a gradient crosses the cut instead, and that raises (invariant 3).
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .._internals.graph import AccumulateGrad, Node, next_node_number, node_number, walk
from .cut import edge_of

Lineage = list[tuple[list[int], list[int]]]  # tensors that enter together, and their parents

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
    distant: dict[Node, int] = {}  # the ancestors of those below
    for node in sorted(nodes, key=node_number):
        found = implied = 0
        for edge in node.next_functions:
            bit, further = bits.get(edge, 0), below.get(edge[0], 0)
            found |= bit | further
            implied |= further if bit else distant.get(edge[0], 0)
        below[node], distant[node] = found, implied
    # A tensor has all the ancestors of its parent and one more, so it sorts after it.
    order = sorted(edges, key=lambda index: below.get(edges[index][0], 0))
    # Edges to the parents lead on to the rest. Edges to all would be quadratic in a chain.
    return _grouped({i: below.get(edges[i][0], 0) & ~distant.get(edges[i][0], 0) for i in order})


def _grouped(parents: dict[int, int]) -> Lineage | None:
    """From each tensor's parents, as a set of bits. A tensor comes after its parents."""
    all_parents = 0
    for found in parents.values():
        all_parents |= found
    if not all_parents:
        return None
    groups: dict[tuple[int, int], list[int]] = {}
    for index, found in parents.items():
        # A parent enters alone, or a gradient by its neighbour would seem to need it.
        groups.setdefault((found, all_parents & 1 << index), []).append(index)
    return [(group, list(_members(found))) for (found, _), group in groups.items()]


def _members(bits: int) -> Iterator[int]:
    while bits:
        index = bits.bit_length() - 1
        bits ^= 1 << index
        yield index
