"""What the forward pass leaves for backward."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._schedules import Schedule
from .._torch.graph import Node
from .._verify.readings import Reader
from .boundary.captures import Captures
from .boundary.hooks import TakenHooks
from .boundary.originals import Originals
from .boundary.retained import Retained
from .checkpoints import Checkpoints
from .gradients import NodeInputs, NodeOutputs
from .graph_walk import Walks
from .guards.graphs import GraphVerifier
from .guards.lists import Kept
from .guards.values import ValueVerifier
from .loop import Loop
from .replay import Replay
from .scope import StepLog


@dataclass(frozen=True, kw_only=True)
class ForwardResult:
    """All that a backward pass needs. Only the contents of `checkpoints` change afterwards."""

    loop: Loop
    schedule: Schedule
    length: int
    inputs: NodeInputs
    outputs: NodeOutputs
    checkpoints: Checkpoints
    originals: Originals
    captures: Captures
    retained: Retained
    replay: Replay
    guards: Kept
    foreign_nodes: Collection[Node]  # The nodes of all captured tensors. See `Ownership`.
    shapes: dict[bytes, Any]  # See `Walks`. The replays go on with the forward pass's.
    reader: Reader  # The same goes for this, so a frozen weight is read only once.
    has_convolution: bool
    tail_hooks: TakenHooks | None
    has_surrogate: bool

    def check_inputs(self) -> None:
        for guard in self.guards.checks:
            guard.before_backward()

    def check_replayable(self) -> None:
        self.check_inputs()
        if not len(self.checkpoints):
            raise CheckpointError(
                "an earlier backward lost this loop's first stored state. Run the loop again."
            )

    @property
    def rounding(self) -> torch.dtype | None:
        """See `Comparison`."""
        return self.replay.state.contexts.rounding(has_convolution=self.has_convolution)

    def walks(self, log: StepLog) -> Walks:
        """For the replays of one backward pass."""
        walks = Walks(self.foreign_nodes, log, verifies=self.guards.graphs is not None)
        walks.shapes, walks.reader = self.shapes, self.reader
        return walks

    def value_verifier(self, *, has_tail: bool = False) -> ValueVerifier | None:
        if (values := self.guards.values) is None:
            return None
        return ValueVerifier(self.loop, self.length, values, self.rounding, has_tail=has_tail)

    def graph_verifier(self, proxies: Mapping[int, Tensor]) -> GraphVerifier | None:
        if (graphs := self.guards.graphs) is None:
            return None
        static = self.loop.settings.static
        return GraphVerifier(graphs, proxies, static=static, rounding=self.rounding)
