"""The graph of one block of steps under `torch.func`, as verification compares it."""

import collections
from collections.abc import Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._torch.graph import Ownership, edge_of
from .._verify.events import Events
from .._verify.signature import Signature, has_compiled_call, other_graph, traced, with_inner_loops
from .._verify.trace import Tracer


class BlockGraph(NamedTuple):
    signature: Signature
    names: frozenset[int]  # The inputs that it tells apart.
    order: int  # A hash of the name of the input that each exit leads to.

    @classmethod
    def of(
        cls,
        results: Sequence[Tensor | None],
        inputs: Sequence[tuple[int, Tensor]],
        ownership: Ownership,
        events: Events,
        names: Container[int] | None,
    ) -> "BlockGraph":
        """Each input comes with a name that it has in every run.

        Two inputs of the first run may be one tensor, so a replay is given the `names` of that run.
        """
        edges = [edge_of(tensor) for _, tensor in inputs]
        counts = collections.Counter(edges)
        named = {
            edge: name
            for edge, (name, _) in zip(edges, inputs)
            if counts[edge] == 1 and (names is None or name in names)
        }
        tracer = Tracer(ownership, ownership)
        (structure, constants), exits = traced(results, tracer)
        if has_compiled_call(list(tracer.nodes), events):
            collapsing = Tracer(ownership, ownership, call_of=events.call_of)
            (collapsed, constants), exits = traced(results, collapsing)
            structure = collapsed.in_place_of(structure)
        if inner := [
            graph for node in tracer.nodes if (graph := getattr(node, "block_graph", None))
        ]:
            digests = [
                (graph.signature.structure.tree, graph.signature.constants) for graph in inner
            ]
            structure, constants = with_inner_loops(structure, constants, digests)
        # The steps work on copies of the state, so these two, which grow with them, are not needed.
        signature = Signature(structure._replace(kinds=b"", is_exit=b""), constants).read(results)
        order = tuple([named.get(edge, -1) for edge in exits])
        return cls(signature, frozenset(order), hash(order))

    def check(self, replayed: "BlockGraph", steps: range, rounding: torch.dtype | None) -> None:
        self.signature.check(replayed.signature, steps.start, rounding)
        lines_up = self.signature.structure.lines_up_with(replayed.signature.structure)
        if lines_up and self.order != replayed.order:
            raise other_graph(steps.start, "uses its inputs in another order")
