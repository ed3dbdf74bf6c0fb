"""Guards watch a pass, to keep it faithful to the plain loop or to refuse with the reason."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from ..graph_walk import Graph
from ..segment import Segment


class Steps(NamedTuple):
    """What one call of the block has added to a segment. They end at `segment.stop`."""

    start: int
    surrogate_losses: list[Tensor]
    ys: Sequence[Tensor] = ()  # Only a replay reports them.
    graph: Graph = Graph()  # It is empty for steps that were not surveyed.


class Guard:
    """The events that a pass reports, in their order. A guard overrides those that it needs."""

    def enter(self, segment: Segment) -> None:
        """The segment has been opened, and no step of it has run."""

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        """The segment has been extended. This may happen several times."""

    def exit(self, segment: Segment) -> None:
        """The segment is complete, and still has its state and its graph."""

    def after_release(self) -> None:
        """The pass has let go of the segment, so only what the body itself keeps is still alive."""

    def finish(self) -> None:
        """The pass is over."""

    def before_backward(self) -> None:
        """A backward is about to replay steps. This reaches the guards in `ForwardResult`."""
