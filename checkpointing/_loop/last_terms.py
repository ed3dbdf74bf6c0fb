"""Adds the surrogate losses that the last step has applied on the way to the state it returns.

A term is added by a backward that passes through its result. The next step makes that happen, but
the last step has none after it. So the loop's other results are given an edge to such a term.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._torch.functorch import has_graph, layers
from .._torch.graph import Edge, Node, Ownership, is_leaf_node, next_node_number, node_number
from .._torch.objects import is_under_torch_func
from .._tree import flatten, tensors_in
from . import add_loss


class _ReturnedTerm(NamedTuple):
    """Where a term is in the state that a step returns. Both lists index `Structure.places`."""

    results: list[int]  # These are the term's own results, or are computed from them.
    readers: list[int]  # The step has computed these from the part of the state that has the term.


class LastTerms:
    """`step` takes the place of the step function, and `attach` is given the loop's results."""

    def __init__(self, step_fn: Callable[[Any, Any], Any]) -> None:
        self._step_fn = step_fn
        self._terms: list[_ReturnedTerm] = []  # Those of the latest step.
        self._is_first, self._is_over = True, False

    def step(self, carry: Any, x: Any) -> Any:
        if self._is_over:
            return self._step_fn(carry, x)
        received = _edges(carry) if self._terms else []
        count, first = add_loss.count, next_node_number()
        result = self._step_fn(carry, x)
        self._terms = []
        if add_loss.count != count and isinstance(result, (tuple, list)) and result:
            self._note_terms(result[0], result[1:], received, Ownership(first))
        self._is_first = False
        return result

    def attach(self, carry: Any, ys: Any, last: int | None) -> tuple[Any, Any]:
        """If the `ys` are a list, the last step's is at the index `last`."""
        self._is_over = True
        if self._terms and last is not None:
            carry, ys[last] = self.attach(carry, ys[last], None)
            return carry, ys
        if not self._terms:
            return carry, ys
        containers: list[Any] = []
        state = flatten(carry, open_modules=False, containers=containers)
        outputs = flatten(ys, open_modules=False)
        places, tensors, y_tensors = state.structure.places(), state.tensors, outputs.tensors
        for term in self._terms:
            results, readers = (sorted({places[place] for place in part}) for part in term)
            if readers or any(map(has_graph, y_tensors)):
                zero, *passed = _Anchor.apply(*(tensors[index] for index in results))
                changed = dict(zip(results, passed)) | {i: _plus(tensors[i], zero) for i in readers}
                tensors = [changed.get(index, tensor) for index, tensor in enumerate(tensors)]
                y_tensors = [_plus(y, zero) for y in y_tensors]
        if tensors is state.tensors:
            return carry, ys
        for result, alias in zip(state.tensors, tensors):
            if alias is not result and (hooks := getattr(result.grad_fn, "result_hooks", None)):
                hooks.follow(result.grad_fn, result, alias)
        return state.into(dict(enumerate(containers)), tensors), outputs.with_tensors(y_tensors)

    def _note_terms(self, carry: Any, y: Any, received: list[Edge], step: Ownership) -> None:
        nodes = step.walk(map(_edge, tensors_in(carry)))[0]
        if not (terms := [node for node in nodes if _is_on_new_state(node, step)]):
            return
        edges, ys = _edges(carry), [_edge(tensor) for tensor in tensors_in(y) if has_graph(tensor)]
        for term in terms:
            later = step._replace(first=node_number(term))
            results = [p for p, edge in enumerate(edges) if term in later.walk([edge])[0]]
            sources = {*_carriers(term), *(received[p] for p in results if p < len(received))}
            # A loop of one step may be a region, whose results are those of the plain call.
            others = () if self._is_first else enumerate(edges)
            readers = [p for p, edge in others if p not in results and _reads(edge, sources, step)]
            # A backward through a `y` that is computed from the term adds it anyway.
            if readers or not (ys and all(term in later.walk([edge])[0] for edge in ys)):
                self._terms.append(_ReturnedTerm(results, readers))


def _is_on_new_state(node: Node, step: Ownership) -> bool:
    """Whether it is a surrogate loss, and on more than the state that the step has received."""
    if not (hasattr(node, "first_carrier") and step.owns(node)):
        return False
    carriers = [child for child, _ in _carriers(node)]
    return any(not is_leaf_node(child) and node_number(child) >= step.first for child in carriers)


def _carriers(term: Node) -> list[Edge]:
    return [edge for edge in term.next_functions[term.first_carrier :] if edge[0] is not None]


def _reads(root: Edge, sources: set[Edge], step: Ownership) -> bool:
    edges = [root, *(edge for node in step.walk([root])[0] for edge in node.next_functions)]
    return any(edge in sources for edge in edges if edge[0] is not None)


def _edge(tensor: Tensor) -> Edge:
    """Under `torch.func`, that of the innermost level at which it has a node."""
    for layer in layers(tensor):
        if layer.grad_fn is not None:
            return layer.grad_fn, layer.output_nr
    return None, 0


def _edges(carry: Any) -> list[Edge]:
    tensors, structure, _ = flatten(carry, open_modules=False)
    return [_edge(tensors[index]) for index in structure.places()]


def _plus(tensor: Tensor, zero: Tensor) -> Tensor:
    if not has_graph(tensor) or tensor.layout != torch.strided:
        return tensor
    if is_under_torch_func():
        return tensor + zero.to(tensor.device, tensor.dtype)
    return _Beside.apply(tensor, zero)


class _Beside(Function):
    """`tensor + zero` without the copy, since the `ys` may be large."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, zero: Tensor) -> Tensor:
        ctx.zero = zero.detach()
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
        return grads[0], None if grads[0] is None else ctx.zero

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Tensor | None:
        return None if tangents[0] is None else tangents[0].clone()


class _Anchor(Function):
    """Passes the results of one term through, after a zero that leads a backward to that term."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*results: Tensor) -> tuple[Tensor, ...]:
        # A negative zero changes no number that it is added to, not even in its sign.
        zero = torch.full((), -0.0, dtype=torch.float32, device=results[0].device)
        return zero, *(result.clone() for result in results)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.first = inputs[0].shape, inputs[0].dtype, inputs[0].device
        ctx.is_used = False

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        through_zero, *grads = cotangents
        if any(grad is not None for grad in grads):
            # The loss uses the results, so its derivatives add the term as in the plain loop.
            ctx.is_used |= torch.is_grad_enabled()
        elif through_zero is not None and not ctx.is_used:
            shape, dtype, device = ctx.first
            grads[0] = torch.zeros(shape, dtype=dtype, device=device)
        return tuple(grads)

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> Sequence[Tensor | None]:
        zero = torch.zeros((), dtype=torch.float32, device=ctx.first[2])
        return zero, *(None if tangent is None else tangent.clone() for tangent in tangents)
