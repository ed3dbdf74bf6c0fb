"""Lets a kernel write into a large carried buffer, and not into a copy of it.

Such a buffer is a running sum, or a tensor of the state as in `record[t] = h`.
"""

from collections.abc import Callable, Collection, Sequence

from torch import Tensor, fx

from .._tensors import SMALL
from .._torch.launches import Launches, View
from .cuda_graphs import Kernel
from .graphs import extract, inputs_of, outputs_of
from .specs import aten

Compiled = tuple[Kernel, Launches | None]


def updated_inputs(graph: fx.GraphModule, carried: int, kept: Collection[int]) -> list[int]:
    """The carried tensors that are not kept, and are only added to, or scattered and gathered.

    No output can be a view of such a tensor, so none changes when a later step writes to it.
    """
    inputs, outputs = inputs_of(graph), outputs_of(graph)

    def is_updated(index: int) -> bool:
        node, user = outputs[index], graph.graph.output_node()
        if node.target is aten.add.Tensor and node.args[0] is inputs[index]:
            return len(node.users) == len(inputs[index].users) == 1 and inputs[index] not in outputs
        while all(u is user or u.target is aten.index.Tensor for u in node.users):
            if node.target is not aten.index_put.default:
                return node is inputs[index] and node not in outputs
            node, user = node.all_input_nodes[0], node
        return False

    return [
        index
        for index, node in enumerate(outputs[:carried])
        if {index, len(inputs) + index}.isdisjoint(kept) and outputs.count(node) == 1
        if node.meta["val"].nbytes > SMALL and is_updated(index)
    ]


def compile_in_place(
    compile_graph: Callable[[fx.GraphModule], Compiled], graph: fx.GraphModule, updated: list[int]
) -> Compiled:
    """A kernel that overwrites the `updated` inputs, and returns those very tensors."""
    if not updated:
        return compile_graph(graph)
    graph = extract(graph, inputs_of(graph), outputs_of(graph))
    inputs, outputs, end = inputs_of(graph), outputs_of(graph), graph.graph.output_node()
    with graph.graph.inserting_before(end):
        for index in updated:
            graph.graph.call_function(aten.copy_.default, (inputs[index], outputs[index]))
    end.args = ([node for index, node in enumerate(outputs) if index not in updated],)
    graph.recompile()
    kernel, launches = compile_graph(graph)
    if launches is not None:
        for index in updated:
            like = inputs[index].meta["val"]
            launches.outputs.insert(index, View(index, tuple(like.shape), like.stride()))

    def call(*tensors: Tensor) -> list[Tensor]:
        results = list(kernel(*tensors))
        for index in updated:
            results.insert(index, tensors[index])
        return results

    return call, launches


def with_copies(tensors: Sequence[Tensor], updated: Collection[int]) -> list[Tensor]:
    return [tensor.clone() if index in updated else tensor for index, tensor in enumerate(tensors)]
