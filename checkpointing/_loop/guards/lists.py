"""Which guards each pass runs."""

from collections.abc import Iterable
from typing import NamedTuple

from ..boundary.tracker import Boundaries
from ..checkpoints import Checkpoints
from ..loop import Loop
from ..planner import Planner
from ..replay import Replay
from . import Guard
from .captured import AllCaptured
from .graphs import GraphReference
from .in_place import SharedMemory, UnchangedInputs
from .inner_gradients import InnerGradients
from .savings import HeldWeights, LiveGraphs, StoredBytes
from .values import ValueReference


class Kept(NamedTuple):
    """The forward pass's guards that backward needs. The references are None without `verify`."""

    checks: list[Guard]  # These have something to check before a backward.
    values: ValueReference | None
    graphs: GraphReference | None


def forward_guards(
    loop: Loop,
    boundaries: Boundaries,
    replay: Replay,
    checkpoints: Checkpoints,
    planner: Planner,
) -> tuple[list[Guard], Kept]:
    """All the guards of a forward pass, in the order in which they are told, and those to keep."""
    captures, settings = boundaries.captures, loop.settings
    is_static = settings.static and not settings.compile
    kept = Kept(
        [AllCaptured(captures), SharedMemory(replaying=False), UnchangedInputs(loop, captures)],
        ValueReference() if settings.verify else None,
        GraphReference(captures, static=is_static) if settings.verify else None,
    )
    guards = [
        InnerGradients(boundaries, loop.xs, replay.state.registry.tensors),
        *kept.checks,
        kept.values,
        kept.graphs,
        live := LiveGraphs(captures, planner.check_room),
        HeldWeights(loop.body, captures, live),
        # A budget holds whatever the states weigh.
        None if planner.measures else StoredBytes(checkpoints, replay.state, captures),
    ]
    return [guard for guard in guards if guard is not None], kept


def replay_guards(verifiers: Iterable[Guard | None] = ()) -> list[Guard]:
    """The guards of replayed steps. Only the steps that are recorded have verifiers."""
    return [SharedMemory(replaying=True), *(guard for guard in verifiers if guard is not None)]
