"""Cuts a forward-and-backward graph in two."""

from collections.abc import Callable, Sequence

from torch import fx

from ..._internals import worth_saving
from ..trace import aten


class Halves:
    """`joint` takes primals then tangents, and returns results then gradients.

    `forward` returns the results and then what else backward needs. `sources` says where each of
    backward's saved tensors is among forward's inputs followed by its outputs.
    """

    def __init__(self, joint: fx.GraphModule, primals: int, results: int) -> None:
        self._joint = joint
        inputs = joint.graph.find_nodes(op="placeholder")
        outputs = list(joint.graph.output_node().args[0])  # type: ignore[arg-type]
        self._tangents, self._grads = inputs[primals:], outputs[results:]
        # A kernel that returns a view pays to rebuild it in Python; backward can take it for free.
        self._saved = list(dict.fromkeys(map(_base, worth_saving(joint, primals, results))))
        needed = self._needed(self._saved, self._grads, lambda node: False)
        self._saved += [n for n in inputs[:primals] if n in needed and n not in self._saved]
        known = inputs[:primals] + outputs[:results]
        known += [node for node in self._saved if node not in known]
        self.sources = [known.index(node) for node in self._saved]
        self.forward = self._extract(inputs[:primals], known[primals:], lambda node: False)

    def backward(self, tangents: Sequence[int], grads: Sequence[int]) -> fx.GraphModule:
        """From the saved tensors and those tangents to those gradients; other tangents are zero.

        What depends on zeros alone is dropped, not multiplied by them: an infinite slope on a
        branch that the loss ignores would make a NaN.
        """
        present = [self._tangents[index] for index in tangents]
        live, dead = set(present), set(self._tangents) - set(present)
        for node in self._joint.graph.nodes:
            if live.intersection(node.all_input_nodes):
                live.add(node)
            elif dead.intersection(node.all_input_nodes):
                dead.add(node)
        outputs = [self._grads[index] for index in grads]
        return self._extract(self._saved + present, outputs, dead.__contains__)

    def _needed(
        self, inputs: list[fx.Node], outputs: list[fx.Node], is_zero: Callable[[fx.Node], bool]
    ) -> set[fx.Node]:
        needed, given = set(outputs), set(inputs)
        for node in reversed(self._joint.graph.nodes):
            if node in needed and node not in given and not is_zero(node):
                needed.update(node.all_input_nodes)
        return needed

    def _extract(
        self, inputs: list[fx.Node], outputs: list[fx.Node], is_zero: Callable[[fx.Node], bool]
    ) -> fx.GraphModule:
        graph = fx.Graph()
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node, copy in copies.items():
            copy.meta = dict(node.meta)
        needed = self._needed(inputs, outputs, is_zero)
        for node in self._joint.graph.nodes:
            if node in needed and node not in copies:
                if is_zero(node):
                    like = node.meta["val"]
                    options = {"dtype": like.dtype, "device": like.device}
                    zeros = graph.call_function(aten.full.default, (list(like.shape), 0), options)
                    copies[node] = zeros
                else:
                    copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in outputs])
        return fx.GraphModule(self._joint, graph)


def _base(node: fx.Node) -> fx.Node:
    while getattr(node.target, "is_view", False):
        node = node.all_input_nodes[0]
    return node
