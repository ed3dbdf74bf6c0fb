"""What the forward pass leaves for backward."""

import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._schedules import Schedule
from .._torch.graph import Edge, Node, edge_of
from .._verify.reference import Reference
from .boundary.hooks import TakenHooks
from .checkpoints import Checkpoints
from .graph_walk import Survey
from .guards import Guard
from .guards.graphs import GraphReference, GraphVerifier
from .guards.values import Verifier
from .loop import Loop
from .replay import Replay
from .scope import StepLog


@dataclass(frozen=True)
class NodeInputs:
    """The inputs of the loop's node, in this order (invariant 2)."""

    # A handle for each initial state tensor that requires grad, keyed by that tensor's index.
    handles: Mapping[int, Tensor]
    xs: Mapping[int, Tensor]  # The leaves that require grad, keyed by their index.
    captured: Mapping[Edge, Tensor]
    # The tensor behind each handle, and the node that it had when the loop began.
    initial: list[tuple[weakref.ref[Tensor], Node]]

    def tensors(self) -> list[Tensor]:
        return [*self.handles.values(), *self.xs.values(), *self.captured.values()]

    def originals(self) -> list[Tensor | None]:
        """Like `tensors`, with the caller's own tensor for each handle, or None if it is gone."""
        return [*(ref() for ref, _ in self.initial), *self.xs.values(), *self.captured.values()]


@dataclass(frozen=True)
class NodeOutputs:
    """The outputs of the loop's node, in this order."""

    state: list[int]  # Indices of the final state's tensors.
    ys: dict[int, int]  # Indices of the leaves of `ys`. See `Outputs.differentiable`.
    places: list[int]  # `Structure.places` of the final state.


@dataclass(frozen=True)
class ForwardResult:
    """All that a backward pass needs. Only the contents of `checkpoints` change afterwards."""

    loop: Loop
    schedule: Schedule
    length: int
    inputs: NodeInputs
    outputs: NodeOutputs
    checkpoints: Checkpoints
    replay: Replay
    reference: Reference | None  # None with `verify=False`.
    graphs: GraphReference | None  # Likewise.
    lasting: Collection[int]  # See `Captures.lasting`.
    guards: tuple[Guard, ...]  # Those that have something to check before a backward.
    foreign_nodes: Collection[Node]  # The nodes of all captured tensors. See `Survey`.
    has_convolution: bool
    tail_hooks: TakenHooks | None
    has_surrogate: bool

    def check_replayable(self) -> None:
        for guard in self.guards:
            guard.before_backward()
        if not len(self.checkpoints):
            raise CheckpointError(
                "an earlier backward lost this loop's first stored state. Run the loop again."
            )

    @property
    def rounding(self) -> torch.dtype | None:
        """See `Comparison`."""
        return self.replay.state.conditions.rounding(has_convolution=self.has_convolution)

    def verifier(self, *, has_tail: bool = False) -> Verifier | None:
        if self.reference is None:
            return None
        return Verifier(self.loop, self.length, self.reference, self.rounding, has_tail=has_tail)

    def survey(self, log: StepLog) -> Survey:
        """For the replays of one backward pass."""
        return Survey(self.foreign_nodes, log, () if self.graphs is None else self.graphs.constants)

    def graph_verifier(self, proxies: Mapping[int, Tensor]) -> GraphVerifier | None:
        """`proxies` are those that the replay uses, keyed by the id of the captured tensor."""
        if self.graphs is None:
            return None
        ids = {edge: id(t) for edge, t in self.inputs.captured.items() if id(t) in self.lasting}
        with torch.enable_grad():
            ids.update({edge_of(proxies[key]): key for key in ids.values() if key in proxies})
        return GraphVerifier(self.graphs, ids, static=self.loop.settings.static)
