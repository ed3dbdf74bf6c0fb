"""Guards check a pass, and refuse or warn with the reason. They change nothing that it computes.

A new check is a `Guard`, in the file for its subject. `lists.py` says which ones each pass runs.
A check on every single step goes in `Block.run_eagerly` instead, which all passes call. Higher
derivatives and `torch.func` open no segments, so `_derivatives` calls the checks that it needs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..segment import Segment, Steps


class Guard:
    """The events that a pass reports, in their order. A guard overrides those that it needs.

    Replays send only `enter`, `after_steps` and `exit`, and `finish` to the guards of recordings.
    """

    def enter(self, segment: Segment) -> None:
        """The segment has been opened, and no step of it has run."""

    def before_gradient(
        self,
        roots: Sequence[Any],
        cotangents: Sequence[Tensor],
        inputs: Sequence[Any],
        create_graph: bool,
    ) -> None:
        """In the forward pass, the body is about to take a gradient with these arguments."""

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        """The segment has been extended by one call of the block, which runs up to 64 steps."""

    def exit(self, segment: Segment) -> None:
        """The segment is complete, and still has its state and its graph."""

    def after_release(self) -> None:
        """The forward pass has let go of the segment, so only what the body keeps is alive."""

    def finish(self) -> None:
        """The pass is over."""

    def before_backward(self) -> None:
        """A backward is about to replay steps. This reaches `Kept.checks`."""
