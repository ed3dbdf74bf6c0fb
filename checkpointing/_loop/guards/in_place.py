"""Refuses the in-place updates that would make a replay differ from the forward pass."""

import collections
import operator
import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._errors import CheckpointError
from ..._tensors import overlap, sharing_storage
from ..._torch.graph import Node
from ..._torch.objects import version, version_alias
from ..boundary.captures import Captures
from ..boundary.initial import InitialContainers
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
        for edge, tensor in self._captures.tensors.items():
            if version(tensor) != self._captures.versions[edge]:
                raise CheckpointError(
                    f"a tensor of shape {tuple(tensor.shape)} that the body captures was updated "
                    "in place after the loop used it, so its steps cannot be replayed. Call "
                    "backward before the update (an optimiser step, say), or carry it in the "
                    "state. If the body updates it, as Embedding(max_norm=...) does, do that once "
                    "before the loop instead."
                )
        if self._items is not None:
            self._items.check_unchanged()
        if list(map(version, self._xs)) != self._versions:
            raise CheckpointError(
                "xs was updated in place, by the body or after the loop, so its steps cannot be "
                "replayed. Update a clone of it, or call backward first."
            )


class UnchangedContainers(Guard):
    """The body gets copies of the initial containers, so it must leave the caller's own alone."""

    def __init__(self, containers: InitialContainers) -> None:
        self._contents = [(container, _contents(container)) for container in containers.copied]

    def finish(self) -> None:
        for container, then in self._contents:
            now = _contents(container)
            if len(then) != len(now) or not all(map(operator.is_, then, now)):
                raise CheckpointError(
                    f"the body changed a {type(container).__name__} of the initial state through "
                    "another reference to it, while the state held a copy. Change only the one "
                    "that it is passed, or use checkpointing.rematerialize around the plain loop."
                )


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return list(container.values())
    elements = container if isinstance(container, (list, collections.deque)) else ()
    return [*elements, *getattr(container, "__dict__", {}).values()]


class OverlappingResults:
    """Refuses a backward after an in-place update of one of several results that overlap.

    The node hides from autograd that its outputs are views, so one would miss another's update.
    """

    def __init__(self, outputs: Sequence[Tensor]) -> None:
        places = {id(output): index for index, output in enumerate(outputs)}
        self._outputs = [
            (places[id(output)], weakref.ref(output), version_alias(output), version(output))
            for group in sharing_storage(outputs)
            if overlap(group)
            for output in group
        ]

    def check(self, node: Node, cotangents: Sequence[Tensor | None]) -> None:
        for index, reference, alias, then in self._outputs:
            # The one that was updated has a new node, and its own gradient is right.
            may_be_another = (output := reference()) is None or output.grad_fn is node
            if may_be_another and cotangents[index] is not None and version(alias) != then:
                raise CheckpointError(
                    "two results of a checkpointed loop or region overlap in memory, and one was "
                    "updated in place afterwards, which the other's gradient would miss. Update a "
                    "clone, or return one."
                )
