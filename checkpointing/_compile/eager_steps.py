"""Verifies the graphs of the eager steps around a loop's compiled ones.

The engine's surveyor does not see them: it would run under the tracer, or beside compiled steps.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._loop.guards.graphs import OTHER_SHAPE, check_constants, other_graph
from .._torch.graph import next_node_number
from .._torch.objects import is_view
from .._tree import tensors_in
from .._verify.signature import constants_of, graph_under, shape_of

Result = tuple[Any, list[Tensor]]


class EagerSteps:
    def __init__(self, *, verify: bool) -> None:
        self.graphs: dict[int, tuple[int | None, list[float]]] = {}  # Keyed by the step.
        self._verify = verify

    def run(self, step: int, carry: Any, call: Callable[[], Result]) -> Result:
        """`call` runs that one step from `carry`. Its first run is the reference for the others."""
        had_views, first = any(map(is_view, tensors_in(carry))), next_node_number()
        carry, ys = call()
        if self._verify:
            results = [t if t.requires_grad else None for t in (*tensors_in(carry), *ys)]
            roots, nodes = graph_under(results, first)
            shape = shape_of(roots, nodes, inputs_are_views=had_views)
            constants = constants_of(nodes)
            first_shape, first_constants = self.graphs.setdefault(step, (shape, constants))
            if None not in (shape, first_shape):
                if shape != first_shape:
                    raise other_graph(step, OTHER_SHAPE)
                check_constants(step, first_constants, constants)
        return carry, ys
