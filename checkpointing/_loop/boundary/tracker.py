"""Takes the state across the forward pass's boundaries, and finds the inputs of the loop's node."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..._tree import Nest
from ..checkpoints import Checkpoints
from ..gradients import NodeInputs
from ..graph_walk import Walks
from ..loop import Loop
from ..segment import Lineage, Segment, Steps
from .captures import Captures
from .entry import History
from .hooks import HookCollector
from .initial import InitialCarry, InitialContainers, InitialReach
from .lineage import lineage_of


class Boundaries:
    """Opens and closes the segments of one forward pass. All that crosses goes through here.

    The state crosses as aliases (`entry`), which keep the ties between its tensors (`lineage`) and
    their hooks (`hooks`). The caller's own objects are followed through it (`initial`). Whatever
    else a step's graph leads to has been captured (`captures`).
    """

    def __init__(
        self,
        loop: Loop,
        state: Nest,
        containers: list[Any],
        nearby: Mapping[int, Tensor],
        checkpoints: Checkpoints,
    ) -> None:
        self._loop = loop
        self.history = History(
            *([t for t in ts if t.requires_grad] for ts in (state.tensors, loop.xs))
        )
        self.initial = InitialCarry(state.tensors, checkpoints)
        self.containers = InitialContainers(containers, state, loop.block)
        self.captures = Captures(loop.body, nearby, self.history)
        self.hooks = HookCollector()
        self._reach = InitialReach(state.tensors, loop.block)
        # That of the initial state is not computed, as its graph may be long. See `InnerGradients`.
        self._lineage: Lineage | None = None
        if (items := loop.block.items) is not None:
            items.keep()
            self.captures.expect(items.tensors.values())

    def open(self, state: Nest, start: int, recorded: range, walks: Walks) -> Segment:
        segment = Segment(state, start, recorded, walks, self.history, self._lineage)
        self.containers.enter(segment)
        self.initial.enter(segment)
        self.hooks.enter(segment)
        return segment

    def after_steps(self, segment: Segment, steps: Steps) -> None:
        self.captures.after_steps(steps)
        self.hooks.after_steps(segment)

    def close(self, segment: Segment) -> None:
        """The segment still has its graph. `captures.after_release` follows when that is gone."""
        # Static steps take no gradient that the first steps did not take.
        needed = segment.stop != self._loop.axis.length and not self._loop.block.static
        self._lineage = lineage_of(segment.state.tensors, segment.ownership) if needed else None
        self.containers.exit(segment)
        self.initial.exit(segment)
        self.hooks.exit(segment)
        self._reach.exit(segment)

    def node_inputs(self) -> NodeInputs:
        initial, unreached = self.initial, self._reach.unreached
        handles = {index: t for index, t in initial.handles.items() if index not in unreached}
        xs = {index: x for index, x in enumerate(self._loop.xs) if x.requires_grad}
        return NodeInputs(handles, xs, self.captures.tensors, [initial.origins[i] for i in handles])

    def hand_back(self, final: Nest, tensors: list[Tensor]) -> Any:
        """The final state around `tensors`, in the caller's own objects where it still has them."""
        self.initial.write_back(tensors)
        return final.into(self.containers.by_place, tensors)
