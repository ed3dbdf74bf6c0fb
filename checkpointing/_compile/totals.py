"""Sums the gradients of the shared tensors over the steps.

The kernel adds most terms to a running sum. A product or a scatter whose operands are smaller than
its result is deferred: the kernel returns the operands, and one operator takes those of many steps.
Both add to the total in place, since a `memory_budget` has room for few copies of a large gradient.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._native import implementation
from .._torch.objects import is_batched
from .graphs import extract, inputs_of, needed, outputs_of
from .specs import TensorSpec, aten, conform

_LINEAR = (aten.permute.default, aten.clone.default, torch.ops.prims.convert_element_type.default)


class Totals:
    """Rewrites a backward graph whose last outputs are the gradients of the inputs at `indices`.

    `graph` takes the running sums before its other inputs, and returns them before its other
    outputs. `operands` are places among its inputs followed by its outputs.
    """

    def __init__(self, module: fx.GraphModule, indices: Sequence[int], shared: int) -> None:
        inputs, outputs = inputs_of(module), outputs_of(module)
        first = len(outputs) - len(indices)
        outputs, grads = outputs[:first], outputs[first:]
        self._roots: dict[fx.Node, list[fx.Node]] = {}  # These are the deferred operators.
        deferred = set[fx.Node]()
        for node in module.graph.nodes:
            operands = list(map(_untransposed, _deferred_operands(node)))
            if operands and not set(operands).intersection(inputs[len(inputs) - shared :]):
                self._roots[node] = operands
            if node in self._roots or (_is_linear(node) and deferred & {*node.all_input_nodes}):
                deferred.add(node)
        found = needed(grads, lambda node: node in self._roots or node not in deferred)
        terms = [node for node in module.graph.nodes if node in found]
        self._summed = [node for node in terms if node not in deferred]
        self._stacked = list(dict.fromkeys(o for n in terms for o in self._roots.get(n, ())))
        sums = [_running_sum(module.graph, node) for node in self._summed]
        inputs[:0], outputs[:0] = [before for before, _ in sums], [after for _, after in sums]
        outputs += [node for node in self._stacked if node not in inputs + outputs]
        self.graph = extract(module, inputs, outputs)
        self.operands = [(inputs + outputs).index(node) for node in self._stacked]
        self.sums = [TensorSpec.of(before.meta["val"]) for before, _ in sums]
        self._grads = {index: (node, _spec_of_sum(node)) for index, node in zip(indices, grads)}
        # A running sum that is one whole gradient, and no part of another, is that total itself.
        uses = grads + [n for t in terms if t in deferred - {*self._roots} for n in t.args[:2]]
        self._whole = {n: i for i, n in zip(indices, grads) if uses.count(n) == 1}

    def start(self, totals: dict[int, Tensor], like: Tensor | None) -> list[Tensor]:
        """The running sums, which the kernel may overwrite. `like` is a batched tensor, if any."""
        return [
            conform(totals.pop(index), spec)
            if (index := self._whole.get(node, -1)) in totals
            else _zeros(spec, like)
            for node, spec in zip(self._summed, self.sums)
        ]

    def finish(
        self,
        totals: dict[int, Tensor],
        sums: Sequence[Tensor],
        operands: Sequence[Tensor],
        like: Tensor | None,
    ) -> None:
        """Adds to `totals` the running sums, and the terms that each operand's stack gives."""
        running, stacks = dict(zip(self._summed, sums)), dict(zip(self._stacked, operands))
        for index, (grad, spec) in self._grads.items():
            if grad in running and grad in self._whole:
                totals[index] = running[grad]
                continue
            if index not in totals:
                totals[index] = _zeros(spec, like)
            pending: list[tuple[Any, Tensor]] = [(grad, totals[index])]
            while pending:
                node, total = pending.pop()
                if node in running:
                    total.add_(running[node])
                elif node in self._roots:
                    first, second = (_stack_of(n, stacks) for n in _deferred_operands(node))
                    if node.target is aten.mm.default:
                        _add_products(total, first, second)
                    else:
                        _add_scatters(total, len(node.args[1]) - 1, first, second)
                elif node.target is aten.permute.default:
                    order = [dim % total.dim() for dim in node.args[1]]
                    pending.append((node.args[0], total.movedim(list(range(total.dim())), order)))
                else:
                    pending += [(term, total) for term in node.all_input_nodes]


def _add_products(total: Tensor, lefts: Tensor, rights: Tensor) -> None:
    left, right = lefts.mT.reshape(-1, lefts.shape[1]).T, rights.reshape(-1, rights.shape[2])
    if is_batched(total) or total.dtype != left.dtype:
        total.add_(left @ right)
    elif total.stride(1) == 1:
        implementation().addmm(total, left, right, out=total)
    else:
        implementation().addmm(total.T, right.T, left.T, out=total.T)


def _add_scatters(total: Tensor, dim: int, indices: Tensor, values: Tensor) -> None:
    shape = (*values.shape[1 : dim + 1], -1, *values.shape[dim + 2 :])
    values = values.movedim(0, dim).reshape(shape).to(total.dtype)
    aten.index_put_(total, [None] * dim + [indices.flatten()], values, True)


def _stack_of(node: Any, stacks: dict[fx.Node, Tensor]) -> Tensor:
    return stacks[node] if node is _untransposed(node) else _stack_of(node.args[0], stacks).mT


def _zeros(spec: TensorSpec, like: Tensor | None) -> Tensor:
    if like is None:
        return spec.empty().zero_()
    return like.new_zeros(spec.shape, dtype=spec.dtype, device=spec.device)


def _spec_of_sum(term: fx.Node) -> TensorSpec:
    """Terms in half precision are added in single."""
    value = term.meta["val"]
    return TensorSpec.dense(value)._replace(dtype=torch.promote_types(value.dtype, torch.float32))


def _is_linear(node: fx.Node) -> bool:
    """Whether adding to that node's operands adds the same to its elements."""
    is_sum = node.target is aten.add.Tensor and len(node.all_input_nodes) == 2 and not node.kwargs
    if not is_sum and node.target not in _LINEAR:
        return False
    values = [each.meta["val"] for each in (node, *node.all_input_nodes)]
    kinds = {(value.is_floating_point(), value.is_complex(), value.numel()) for value in values}
    return len(kinds) == 1 and not (is_sum and values[1].shape != values[2].shape)


def _untransposed(node: Any) -> fx.Node:
    while node.target is aten.permute.default and list(node.args[1]) == [1, 0]:
        node = node.all_input_nodes[0]
    return node


def _deferred_operands(node: Any) -> list[fx.Node]:
    """The two factors of a product, or the index and the values of a scatter into zeros."""
    if node.target is aten.mm.default:
        sizes = [operand.meta["val"].numel() for operand in node.args]
        return list(node.args) if 0 < sum(sizes) <= 2 * node.meta["val"].numel() else []
    if node.target is not aten.index_put.default:
        return []
    zeros, (*others, index), values, *accumulate = node.args
    is_zeros = zeros.target is aten.full.default and zeros.args[1] == 0
    if not is_zeros or accumulate != [True] or any(others) or index is None:
        return []
    shape, positions = list(zeros.meta["val"].shape), index.meta["val"]
    shape[len(others)] = positions.numel()
    fits = positions.dim() == 1 and positions.dtype == torch.int64 and 0 not in shape
    return [index, values] if fits and list(values.meta["val"].shape) == shape else []


def _running_sum(graph: fx.Graph, term: fx.Node) -> tuple[fx.Node, fx.Node]:
    """A new input, and its sum with `term`."""
    value, wide = term.meta["val"], _spec_of_sum(term).dtype
    with graph.inserting_before(next(iter(graph.nodes))):
        before = graph.placeholder("total")
    with graph.inserting_before(graph.output_node()):
        after = graph.call_function(aten.add.Tensor, (before, term))
    before.meta = {"val": torch.empty_like(value, dtype=wide)}
    after.meta = dict(before.meta)
    return before, after
