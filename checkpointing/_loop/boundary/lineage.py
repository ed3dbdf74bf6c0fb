"""Tracks which tensors of the state were computed from which others.

After a boundary, the state's tensors would be independent of each other, and a gradient that the
body takes of one with respect to another would silently be missing a path. With edges between their
entry nodes, such a gradient crosses the boundary instead, which raises an error (invariant 3).
"""

from collections.abc import Iterator, Sequence

from torch import Tensor

from ..._torch.graph import Node, Ownership, edge_of, is_leaf_node, node_number
from ..segment import Lineage


def lineage_of(tensors: Sequence[Tensor], ownership: Ownership) -> Lineage | None:
    """Lists parents before their children. None if the owned nodes show no parent.

    A set of tensors is written as an integer, with one bit for each index into `tensors`.
    """
    if len(indices := [index for index, t in enumerate(tensors) if t.requires_grad]) < 2:
        return None
    edges = {index: edge_of(tensors[index]) for index in indices}
    if not any(is_leaf_node(node) for node, _ in edges.values()):
        earliest = min(node_number(node) for node, _ in edges.values())
        ownership = ownership._replace(first=max(ownership.first, earliest))
    nodes, _ = ownership.walk(edges.values())
    bits = {edge: 1 << index for index, edge in edges.items()}
    ancestors: dict[Node, int] = {}  # The tensors that lie under each node.
    indirect: dict[Node, int] = {}  # Those of them that also lie under another of them.
    for node in sorted(nodes, key=node_number):
        found = implied = 0
        for edge in node.next_functions:
            bit, further = bits.get(edge, 0), ancestors.get(edge[0], 0)
            found |= bit | further
            implied |= further if bit else indirect.get(edge[0], 0)
        ancestors[node], indirect[node] = found, implied
    # A tensor has all the ancestors of its parent and one more, so it sorts after its parent.
    order = sorted(edges, key=lambda index: ancestors.get(edges[index][0], 0))
    # Edges to the parents lead on to the other ancestors. Edges to all would be quadratic.
    return _grouped(
        {i: ancestors.get(edges[i][0], 0) & ~indirect.get(edges[i][0], 0) for i in order}
    )


def _grouped(parents: dict[int, int]) -> Lineage | None:
    """Groups the tensors that can share an entry node, given the set of each tensor's parents."""
    all_parents = 0
    for found in parents.values():
        all_parents |= found
    if not all_parents:
        return None
    groups: dict[tuple[int, int], list[int]] = {}
    for index, found in parents.items():
        # A tensor that is a parent gets an entry node to itself. If it shared one, a gradient with
        # respect to the other tensor there would seem to pass through this one's children.
        groups.setdefault((found, all_parents & 1 << index), []).append(index)
    return [(group, list(_members(found))) for (found, _), group in groups.items()]


def _members(bits: int) -> Iterator[int]:
    while bits:
        index = bits.bit_length() - 1
        bits ^= 1 << index
        yield index
