"""The captured tensors as the targets of a backward pass."""

import gc
import weakref
from collections.abc import Iterable

from torch import Tensor
from torch.autograd.graph import GradientEdge

from .._errors import CheckpointError
from .._torch.graph import Edge, Node, gradient_edge, gradient_shapes, is_leaf_node, search
from .._torch.objects import tensor_hooks
from .gradients import Sum
from .proxies import detached_proxy
from .result import ForwardResult
from .segment import Recording
from .static import BROKEN_PROMISE

# The graph before the loop is searched for this many edges, and this many more for each step. If
# that settles nothing, the replay takes the safe way, with proxies, which is slower.
_SEARCHED, _SEARCHED_PER_STEP = 50, 20

_UNEXPECTED = (
    "a replay used a tensor that requires grad and that the forward pass did not use. {promise}An "
    "element or attribute that the body reads was rebound before backward (bind the tensor to a "
    "variable), a captured tensor has been written to (write to a clone), or the body "
    "makes such a tensor and keeps it (detach what it keeps)."
)
_BYPASSED = (
    "the body passes a captured tensor to an operation for which a replay cannot swap it with a "
    "detached proxy. Write MyFunction.apply(...) out in the body instead of calling a saved "
    "reference to it, or pass tensor.view_as(tensor)."
)


class Targets:
    """Chooses what to differentiate with respect to for each captured tensor, and keeps its sum.

    That is the tensor itself where this is safe, and otherwise a detached proxy. It is unsafe if
    autograd would fire a hook for every recording, or if it would go on from one captured tensor
    to another, which the caller's graph does as well.
    """

    def __init__(self, result: ForwardResult, wanted: Iterable[Edge]) -> None:
        self.proxies: dict[int, Tensor] = {}  # Keyed by the id of the captured tensor.
        self.unwanted: set[Edge] = set()
        self.unexpected = UnexpectedCaptures(result)
        self._inputs, self._limit = result.inputs, _SEARCHED + _SEARCHED_PER_STEP * result.length
        self._sums = {edge: Sum() for edge in wanted}
        self._nodes = {node for node, _ in self._sums}
        self._targets: dict[Edge, tuple[GradientEdge, Sum]] = {}  # Keyed by a replay's edge to it.
        are_related = self._may_lead_to_wanted(self._nodes)
        for edge, tensor in result.inputs.captured.items():
            total = self._sums.get(edge)
            # A gradient that the body takes would fire a hook again, even an unwanted tensor's.
            has_hooks = tensor_hooks(tensor) or tensor.retains_grad
            # A result of an enclosing loop has since been given that loop's node.
            has_moved = tensor.grad_fn is not None and tensor.grad_fn is not edge[0]
            is_entangled = total and (
                _shares_its_node(edge) or (are_related and not tensor.is_leaf)
            )
            if has_hooks or has_moved or is_entangled:
                self.proxies[id(tensor)] = detached_proxy(tensor)
                target = gradient_edge(self.proxies[id(tensor)])
            else:
                target = GradientEdge(*edge)
            if total:
                self._targets[target[:2]] = (target, total)
            else:
                self.unwanted.add(target[:2])

    def can_use(self, tail: Recording) -> bool:
        """Whether the graph that the forward pass kept can be reversed as it is.

        That graph uses no proxies, and its boundary has edges to the initial state and the `xs`.
        """
        nodes = [node for _, node in self._inputs.initial]
        nodes += [x.grad_fn for x in self._inputs.xs.values() if x.grad_fn is not None]
        return not (self.proxies or self._may_lead_to_wanted(nodes) or tail.segment.is_reached())

    def every(self) -> list[tuple[GradientEdge, Sum]]:
        return list(self._targets.values())

    def knows(self, exits: Iterable[Edge]) -> bool:
        return all(edge in self._targets or edge in self.unwanted for edge in exits)

    def among(self, exits: Iterable[Edge]) -> list[tuple[GradientEdge, Sum]]:
        """The targets that a replayed graph with those exits has used. Checks its other exits."""
        used = dict.fromkeys(exits)
        self.unexpected.note(e for e in used if e not in self._targets and e not in self.unwanted)
        return [self._targets[edge] for edge in used if edge in self._targets]

    def totals(self) -> dict[Edge, Tensor | None]:
        return {edge: total.result() for edge, total in self._sums.items()}

    def _may_lead_to_wanted(self, nodes: Iterable[Node]) -> bool:
        """Whether a wanted tensor may lie under one of `nodes`. True if the search is cut short."""
        found = search((edge for node in nodes for edge in node.next_functions), limit=self._limit)
        return found.truncated or any(node in self._nodes for node, _ in found.edges)


class UnexpectedCaptures:
    """Refuses a replay that uses a tensor that requires grad and is no input of the loop's node.

    A leaf that the replay made itself is harmless. It is told apart by dying with that graph.
    """

    def __init__(self, result: ForwardResult) -> None:
        self._captured = result.inputs.captured
        self._leaves: list[weakref.ref[Tensor]] = []
        static = result.loop.settings.static
        promise = f"{BROKEN_PROMISE} Otherwise: " if static else ""
        self._message = _UNEXPECTED.format(promise=promise)

    def note(self, edges: Iterable[Edge]) -> None:
        for edge in edges:
            if edge in self._captured:
                raise CheckpointError(_BYPASSED)
            if not is_leaf_node(edge[0]):
                raise CheckpointError(self._message)
            self._leaves.append(weakref.ref(edge[0].variable))

    def check_gone(self) -> None:
        """Call this when the replay's graph is gone."""
        leaves, self._leaves = self._leaves, []
        if any(leaf() is not None for leaf in leaves):
            gc.collect()
            if any(leaf() is not None for leaf in leaves):
                raise CheckpointError(self._message)


def _shares_its_node(edge: Edge) -> bool:
    """Whether asking for this gradient may fire the hooks of its node's other outputs."""
    return edge[1] > 0 or len(gradient_shapes(edge[0])) > 1
