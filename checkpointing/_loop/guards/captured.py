"""Refuses a body whose captured tensors (invariant 2) or hooks the node cannot stand for."""

from ..._errors import CheckpointError
from ..._torch.node_names import is_reentrant_checkpoint
from ..boundary.captures import Captures
from ..segment import Segment, Steps
from . import Guard


class AllCaptured(Guard):
    def __init__(self, captures: Captures) -> None:
        self._captures = captures

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        # A reentrant checkpoint has no edges to its weights. In later steps autograd refuses it
        # itself, unless its only input is a leaf that the step made, so that autograd skips it.
        may_be_missed = steps.start == 0 or self._captures.has_candidates
        if may_be_missed and any(map(is_reentrant_checkpoint, set(map(type, steps.graph.nodes)))):
            raise CheckpointError(
                "the body uses a reentrant checkpoint, which hides the weights inside it from the "
                "loop. Give torch.utils.checkpoint use_reentrant=False, or use "
                "checkpointing.checkpoint."
            )

    def before_backward(self) -> None:
        """The forward pass has only warned of it, since its values are right."""
        if self._captures.refusal is not None:
            raise CheckpointError(self._captures.refusal)


class HooksStillThere(Guard):
    """It is made when the forward pass ends. `removed` grows with each hook that is removed."""

    def __init__(self, removed: list[int]) -> None:
        self._removed, self._count = removed, len(removed)

    def before_backward(self) -> None:
        if len(self._removed) > self._count:
            raise CheckpointError(
                "a tensor hook that the body registers was removed after the loop, but a replay "
                "would register it again. Remove it after backward, or have the hook read a flag."
            )
