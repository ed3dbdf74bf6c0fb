"""Refuses a backward after an in-place update of one of several results that overlap in memory."""

import weakref
from collections.abc import Sequence

from torch import Tensor

from ..._errors import CheckpointError
from ..._tensors import overlap, sharing_storage
from ..._torch.graph import Node
from ..._torch.objects import version, version_witness


class OverlappingResults:
    """The node hides from autograd that its outputs are views, so one misses another's update."""

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        places = {id(output): index for index, output in enumerate(outputs)}
        self._outputs = [
            (places[id(output)], weakref.ref(output), version_witness(output), version(output))
            for group in sharing_storage(outputs)
            if overlap(group)
            for output in group
        ]

    def check(self, node: Node, cotangents: Sequence[Tensor | None]) -> None:
        for index, reference, witness, then in self._outputs:
            # The one that was updated has a new node, and its own gradient is right.
            may_be_another = (output := reference()) is None or output.grad_fn is node
            if may_be_another and cotangents[index] is not None and version(witness) != then:
                raise CheckpointError(
                    "two results of a checkpointed loop or region overlap in memory, and one was "
                    "updated in place afterwards, which the other's gradient would miss. Update a "
                    "clone, or return one."
                )
