"""A block of steps that has run once, as a pure function of tensors."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._loop.loop import Loop
from .._loop.proxies import ProxyMode
from .._loop.replay import Replay
from .._restore.state import Snapshot
from .._schedules import default_block_size
from .._torch.functorch import (
    outside_transforms,
)
from .._torch.modes import without_function_modes
from .._torch.objects import is_under_torch_func
from .._tree import Nest, Structure, flatten


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For bookkeeping, which neither a transform nor an enclosing loop's `CaptureMode` must see."""
    with outside_transforms(), without_function_modes():
        yield


class Outcome(NamedTuple):
    """What one run of `PureSteps` has given."""

    state: Nest
    ys: list[Tensor]
    given: list[Tensor]  # The state that it started from, after any updates in place.
    saw_hook: bool


@dataclass(kw_only=True)
class PureSteps:
    """Replays some steps. Its inputs are the state, the windows of `xs` and what they captured."""

    loop: Loop
    steps: range
    replay: Replay
    structure: Structure  # That of the state.
    snapshot: Snapshot
    captured: list[Tensor]

    def split(
        self, inputs: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor], dict[int, Tensor]]:
        """A copy of the state, which the steps may update in place, the `xs`, and the proxies."""
        last_x = len(inputs) - len(self.captured)
        first_x = last_x - len(self.loop.xs)
        proxies = dict(zip(map(id, self.captured), inputs[last_x:]))
        return [t.clone() for t in inputs[:first_x]], list(inputs[first_x:last_x]), proxies

    @contextlib.contextmanager
    def rewound(self) -> Iterator[None]:
        """Puts the replay state of the first step in place."""
        try:
            with unobserved():
                self.replay.state.load(self.snapshot)
            yield
        finally:
            with unobserved():
                self.replay.state.restore()

    def run(self, state: list[Tensor], xs: list[Tensor], mode: ProxyMode) -> Outcome:
        """Call this while it is `rewound`, in the replay's modes."""
        block, carry, pieces = self.loop.block, self.structure.build(state), []
        size = len(self.steps) if self.loop.condition is None else 1
        for start in self.steps[::size]:
            carry, ys = self.replay.run(block.run_eagerly, carry, xs, start, start + size)
            pieces.append(ys)
        after = flatten(carry, open_modules=not is_under_torch_func())
        after = after._replace(tensors=mode.swap(after.tensors))
        return Outcome(after, mode.swap(block.stacker.unite(pieces)), state, mode.saw_hook)


def blocks_of(length: int, size: int | None) -> list[range]:
    """Consecutive ranges of that many steps, or by default of about the root of `length`."""
    size = size or default_block_size(length)
    return [range(start, min(start + size, length)) for start in range(0, length, size)]
