"""Refuses the in-place updates that would make a replay differ from the forward pass."""

import weakref
from collections.abc import Container, Sequence

from torch import Tensor

from ..._errors import CheckpointError
from ..._tensors import overlap, sharing_storage
from ..._torch.graph import Node
from ..._torch.objects import tensor_hooks, version, version_alias
from ..boundary.captures import Captures
from ..loop import Loop
from ..segment import Segment, Steps
from . import Guard

_SHARED_MEMORY = (
    "the body updates in place a state tensor that shares memory with another, and a stored state "
    "cannot keep that tie. Carry only the base tensor and take the views in the body, or update "
    "out of place."
)


class SharedMemory(Guard):
    """Looks for an update through one of two state tensors that overlap in memory.

    Copies of those tensors no longer overlap, so a replay from a stored state would miss it. The
    forward pass is still right if neither requires grad, so there the error waits for a backward.
    """

    def __init__(self, *, replaying: bool) -> None:
        self._replaying, self._found = replaying, False
        self._groups: list[tuple[list[Tensor], list[int]]] = []  # Each has its tensors' versions.

    def enter(self, segment: Segment) -> None:
        groups = sharing_storage(segment.state.tensors)
        self._groups = [(group, list(map(version, group))) for group in groups]

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        groups, self._groups = self._groups, []
        for group, versions in groups:
            if list(map(version, group)) == versions:
                self._groups.append((group, versions))
            elif overlap(group):
                if self._replaying or any(tensor.requires_grad for tensor in group):
                    raise CheckpointError(_SHARED_MEMORY)
                self._found = True

    def exit(self, segment: Segment) -> None:
        self._groups = []

    def before_backward(self) -> None:
        if self._found:
            raise CheckpointError(_SHARED_MEMORY)


class UnchangedInputs(Guard):
    """The `xs` and the captured tensors are not copied, so they must hold what the steps read."""

    def __init__(self, loop: Loop, captures: Captures) -> None:
        self._xs, self._versions = loop.xs, list(map(version, loop.xs))
        self._items, self._captures = loop.block.items, captures

    def before_backward(self) -> None:
        for tensor in self._captures.updated(stored=False).values():
            raise updated_input(tensor)
        if self._items is not None:
            self._items.check_unchanged()
        if list(map(version, self._xs)) != self._versions:
            raise CheckpointError(
                "xs was updated in place, by the body or after the loop, so its steps cannot be "
                "replayed. Update a clone of it, or call backward first."
            )


def updated_input(tensor: Tensor) -> CheckpointError:
    return CheckpointError(
        f"a tensor of shape {tuple(tensor.shape)} that the body captures was updated in place "
        "after the loop used it, so its steps cannot be replayed. Call backward before the update "
        "(an optimiser step, say), or carry it in the state. If the body updates it, as "
        "Embedding(max_norm=...) does, do that once before the loop instead."
    )


class LostTensors:
    """Refuses a hook on an initial tensor that was updated in place and then left the state.

    The gradient of its new values stays inside the replays, so that hook would never be called.
    """

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = list(map(weakref.ref, tensors))

    def check(self) -> None:
        if any((t := ref()) is not None and tensor_hooks(t) for ref in self._tensors):
            raise CheckpointError(
                "a tensor that was given to a loop as its state, and that the body then updated in "
                "place, has been given a hook since. Register it on the state that the loop "
                "returned, or in the body."
            )


class OverlappingResults:
    """Refuses a backward after an in-place update of one of several results that overlap.

    Most views are tied to their bases again (see `Views`). The node hides the others from autograd,
    so one would miss an update of another, or of the `initial` tensor that it is a view of.
    `joined` are the numbers of the outputs that will be tied to each other.
    """

    def __init__(
        self, outputs: Sequence[Tensor], initial: Sequence[Tensor], joined: Container[int]
    ) -> None:
        places = {id(output): index for index, output in enumerate(outputs) if index not in joined}
        self._outputs = [
            (places[id(output)], weakref.ref(output), version_alias(output), version(output))
            for group in sharing_storage([*outputs, *initial])
            if any(id(tensor) in places for tensor in group) and overlap(group)
            for output in group
            if id(output) in places
        ]
        # For each of those, the initial tensors that the caller may go on to use beside it.
        self._bases = {
            index: [weakref.ref(t) for t in initial if sharing_storage([outputs[index], t])]
            for index, *_ in self._outputs
        }

    def check(self, node: Node, cotangents: Sequence[Tensor | None]) -> None:
        for index, reference, alias, then in self._outputs:
            # The one that was updated has a new node, and its own gradient is right.
            may_be_another = (output := reference()) is None or output.grad_fn is node
            may_be_another |= any(base() is not None for base in self._bases[index])
            if may_be_another and cotangents[index] is not None and version(alias) != then:
                raise CheckpointError(
                    "a result of a checkpointed loop and another result or an initial tensor "
                    "overlap in memory, and one was updated in place afterwards, which the other's "
                    "gradient would miss. Update a clone, or return one."
                )
