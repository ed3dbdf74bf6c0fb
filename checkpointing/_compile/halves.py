"""Cuts a forward-and-backward graph in two."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import fx

from .._torch.compiler import worth_saving
from .specs import aten


class Halves:
    """The forward and the backward part of a joint graph.

    `joint` takes the primals and then the cotangents, and returns results and then gradients.

    `forward` returns the results and then what else backward needs. `sources` says where each of
    backward's saved tensors is among forward's inputs followed by its outputs.
    """

    def __init__(self, joint: fx.GraphModule, primals: int, results: int) -> None:
        self._joint = joint
        self._saved = list(dict.fromkeys(map(_owner, worth_saving(joint, primals, results))))
        inputs = joint.graph.find_nodes(op="placeholder")
        outputs: Any = joint.graph.output_node().args[0]
        self._cotangent_inputs, self._grads = inputs[primals:], list(outputs[results:])
        needed = self._needed(set(self._saved), self._grads)
        self._saved += [n for n in inputs[:primals] if n in needed and n not in self._saved]
        known = inputs[:primals] + list(outputs[:results])
        known += [node for node in self._saved if node not in known]
        self.sources = [known.index(node) for node in self._saved]
        values = [node.meta["val"] for node in known[primals:]]
        self.nbytes = sum(value.numel() * value.element_size() for value in values)
        self.forward = self._extract(inputs[:primals], known[primals:], {})

    def backward(
        self, given: Sequence[int], ones: Sequence[int], grads: Sequence[int]
    ) -> fx.GraphModule:
        """From the saved tensors and the `given` cotangents to those gradients.

        Cotangents that are neither given nor `ones` are zero. What depends on zeros alone is left
        out and not multiplied: an infinite slope on a branch that the loss ignores would give NaN.
        """
        live = {self._cotangent_inputs[index] for index in (*given, *ones)}
        constants = {node: 0 for node in self._cotangent_inputs if node not in live}
        for node in self._joint.graph.nodes:
            if live.intersection(node.all_input_nodes):
                live.add(node)
            elif any(operand in constants for operand in node.all_input_nodes):
                constants[node] = 0
        constants.update({self._cotangent_inputs[index]: 1 for index in ones})
        inputs = self._saved + [self._cotangent_inputs[index] for index in given]
        return self._extract(inputs, [self._grads[index] for index in grads], constants)

    def _needed(self, known: Collection[fx.Node], outputs: list[fx.Node]) -> set[fx.Node]:
        needed = set(outputs)
        for node in reversed(self._joint.graph.nodes):
            if node in needed and node not in known:
                needed.update(node.all_input_nodes)
        return needed

    def _extract(
        self, inputs: list[fx.Node], outputs: list[fx.Node], constants: dict[fx.Node, int]
    ) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node, copy in copies.items():
            copy.meta = dict(node.meta)
        needed = self._needed({*inputs, *constants}, outputs)
        for node in self._joint.graph.nodes:
            if node in needed and node in constants:
                like = node.meta["val"]
                arguments = (list(like.shape), constants[node])
                options = {"dtype": like.dtype, "device": like.device}
                copies[node] = graph.call_function(aten.full.default, arguments, options)
                copies[node].meta = {"val": like}
            elif node in needed and node not in copies:
                copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in outputs])
        return fx.GraphModule(self._joint, graph)


def _owner(node: fx.Node) -> fx.Node:
    """What to save in place of a view, which a kernel would pay to rebuild in Python."""
    base = node
    while getattr(base.target, "is_view", False):
        base = base.all_input_nodes[0]
    value = node.meta["val"]
    thin = 4 * value.numel() < base.meta["val"].numel()
    if base.op == "placeholder" or not thin or value.is_complex():
        return base
    with node.graph.inserting_after(node):  # Inductor would turn a `clone` back into a view.
        copy = node.graph.call_function(aten.maximum.default, (node, node))
    copy.meta = {"val": value.clone()}
    node.replace_all_uses_with(copy, lambda user: user is not copy)
    return copy
