"""Cuts the graph of a step and its backward in two."""

from collections.abc import Sequence

from torch import fx

from .._torch.compiler import worth_saving
from .graphs import extract, inputs_of, joint_graph, loop_invariant, needed, outputs_of, primals_of
from .program import Program
from .specs import aten


class Halves:
    """The forward and the backward part of a step.

    `forward` takes the primals. It returns the carried tensors, the ys, and then what else backward
    needs. `saved` says where backward's tensors of each step are among forward's inputs followed by
    its outputs, and `saved_shared` which of the shared tensors it needs.
    """

    def __init__(self, program: Program) -> None:
        self._joint = joint = joint_graph(program)
        count, results = len(primals_of(program)), len(program.following) + len(program.ys)
        primals, self._cotangents = inputs_of(joint)[:count], inputs_of(joint)[count:]
        shared = primals[count - len(program.shared) :]
        invariant = loop_invariant(joint, shared)
        chosen = [node for node in worth_saving(joint, count, results) if node not in invariant]
        saved = list(dict.fromkeys(map(_owner, chosen)))
        outputs, self._grads = outputs_of(joint)[:results], outputs_of(joint)[results:]
        used = needed(self._grads, saved.__contains__)
        saved += [n for n in primals if n in used and n not in saved and n not in shared]
        outputs += [node for node in saved if node not in primals and node not in outputs]
        self.forward = extract(joint, primals, outputs)
        self.saved = [(primals + outputs).index(node) for node in saved]
        self.saved_shared = [index for index, node in enumerate(shared) if node in used]
        self._saved, self._shared = saved, [shared[index] for index in self.saved_shared]

    def backward(
        self, carried: Sequence[int], ys: Sequence[int], ones: Sequence[int], grads: Sequence[int]
    ) -> fx.GraphModule:
        """The graph of those gradients. The other arguments are indices of cotangents.

        It takes the `carried` cotangents, a step's saved tensors, the cotangents of `ys` and the
        saved shared tensors. The cotangents in none of the three lists are zero. What depends on
        zeros alone is left out and not multiplied: an infinite slope on a branch that the loss
        ignores would give NaN.
        """
        first, second, filled = (
            [self._cotangents[i] for i in part] for part in (carried, ys, ones)
        )
        live = {*first, *second, *filled}
        constants = {node: 0 for node in self._cotangents if node not in live}
        for node in self._joint.graph.nodes:
            if live.intersection(node.all_input_nodes):
                live.add(node)
            elif any(operand in constants for operand in node.all_input_nodes):
                constants[node] = 0
        constants.update(dict.fromkeys(filled, 1))
        inputs = first + self._saved + second + self._shared
        return extract(self._joint, inputs, [self._grads[index] for index in grads], constants)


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
