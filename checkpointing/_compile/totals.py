"""Sums the gradients of the shared tensors over the steps.

The kernel adds most terms to a running sum. A product or a scatter whose operands are smaller than
its result is deferred: the kernel returns the operands, and one operator takes those of many steps.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._native import implementation
from .._torch.objects import is_batched
from .graphs import extract, inputs_of, needed, outputs_of
from .specs import TensorSpec, aten

_LINEAR = (aten.permute.default, aten.clone.default, torch.ops.prims.convert_element_type.default)


class Totals:
    """Rewrites a backward graph whose last `count` outputs are gradients of shared tensors.

    `graph` takes the running sums before its other inputs, and returns them before its other
    outputs. `operands` are places among its inputs followed by its outputs.
    """

    def __init__(self, module: fx.GraphModule, count: int, shared: int) -> None:
        inputs, outputs = inputs_of(module), outputs_of(module)
        outputs, self._grads = outputs[: len(outputs) - count], outputs[len(outputs) - count :]
        self._roots: dict[fx.Node, list[fx.Node]] = {}  # These are the deferred operators.
        deferred = set[fx.Node]()
        for node in module.graph.nodes:
            operands = list(map(_untransposed, _deferred_operands(node)))
            if operands and not set(operands).intersection(inputs[len(inputs) - shared :]):
                self._roots[node] = operands
            if node in self._roots or (_is_linear(node) and deferred & {*node.all_input_nodes}):
                deferred.add(node)
        terms = needed(self._grads, lambda node: node in self._roots or node not in deferred)
        self._terms: list[Any] = [node for node in module.graph.nodes if node in terms]
        self._summed = [node for node in self._terms if node not in deferred]
        self._stacked = list(dict.fromkeys(o for n in self._terms for o in self._roots.get(n, ())))
        sums = [_running_sum(module.graph, node) for node in self._summed]
        inputs[:0], outputs[:0] = [before for before, _ in sums], [after for _, after in sums]
        outputs += [node for node in self._stacked if node not in inputs + outputs]
        self.graph = extract(module, inputs, outputs)
        self.operands = [(inputs + outputs).index(node) for node in self._stacked]
        self.sums = [TensorSpec.of(before.meta["val"]) for before, _ in sums]

    def results(self, sums: Sequence[Tensor], operands: Sequence[Tensor]) -> list[Tensor]:
        """The gradients, from the running sums and from each operand's stack."""
        totals = {n: t.to(n.meta["val"].dtype) for n, t in zip(self._summed, sums)}
        stacks = dict(zip(self._stacked, operands))

        def stack(node: Any) -> Tensor:
            found = stacks[_untransposed(node)]
            while node not in stacks:
                node, found = node.args[0], found.mT
            return found

        for node in (term for term in self._terms if term not in totals):
            if node not in self._roots:
                args = fx.map_arg(node.args, totals.__getitem__)
                totals[node] = node.target(*args, **node.kwargs)
                continue
            first, second = map(stack, _deferred_operands(node))
            if node.target is aten.mm.default:
                left = first.mT.reshape(-1, first.shape[1]).T
                totals[node] = _product(left, second.reshape(-1, second.shape[2]))
            else:
                dim = len(node.args[1]) - 1
                values = second.movedim(0, dim).reshape(
                    *second.shape[1 : dim + 1], -1, *second.shape[dim + 2 :]
                )
                zeros = values.new_zeros(node.meta["val"].shape)
                totals[node] = aten.index_put_(
                    zeros, [None] * dim + [first.flatten()], values, True
                )
        return [totals[node] for node in self._grads]


def _product(left: Tensor, right: Tensor) -> Tensor:
    if is_batched(left) or is_batched(right):
        return left @ right
    implementation().mm(left, right, out=(out := left.new_empty(len(left), right.shape[1])))
    return out


def _is_linear(node: fx.Node) -> bool:
    if node.target is aten.add.Tensor:
        return len(node.all_input_nodes) == 2 and not node.kwargs
    return node.target in _LINEAR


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
    """A new input, and its sum with `term`. Terms in half precision are added in single."""
    value = term.meta["val"]
    wide = torch.promote_types(value.dtype, torch.float32)
    with graph.inserting_before(next(iter(graph.nodes))):
        before = graph.placeholder("total")
    with graph.inserting_before(graph.output_node()):
        after = graph.call_function(aten.add.Tensor, (before, term))
    before.meta = {"val": torch.empty_like(value, dtype=wide)}
    after.meta = dict(before.meta)
    return before, after
