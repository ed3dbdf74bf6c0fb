"""A block of steps that has run once, as a function of its state, its `xs` and what it captured."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from .._errors import CheckpointError
from .._loop.block import Block
from .._loop.replay import Replay
from .._loop.scope import StepLog
from .._restore.state import Snapshot
from .._torch.functorch import (
    Results,
    in_grad_level,
    level_of,
    outside_transforms,
    transforms,
    whole_batch,
)
from .._torch.graph import Node, next_node_number
from .._torch.modes import without_function_modes, without_modes
from .._torch.objects import version
from .._tree import Nest, Structure, flatten
from .._verify.compare import Comparison, mismatch
from .._verify.fingerprint import Fingerprint, fingerprint
from .._verify.signature import graph_under, shape_of
from .captures import Watch


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """For bookkeeping, which neither a transform nor an enclosing loop's `Watch` must see."""
    with outside_transforms(), without_function_modes():
        yield


class Summary(NamedTuple):
    """What a replay of the steps must reproduce."""

    state: Fingerprint
    ys: Fingerprint
    shape: int | None  # That of the innermost level's graph, if that level is one of `grad`.

    @classmethod
    def of(
        cls, state: Nest, ys: list[Tensor], first_node: int, foreign: Collection[Node] = ()
    ) -> "Summary":
        tensors, shape = [*state.tensors, *ys], None
        if (flags := tracked(tensors)) is not None:
            results = [t if flag else None for t, flag in zip(tensors, flags)]
            shape = shape_of(*graph_under(results, first_node, foreign), inputs_are_views=False)
        with unobserved(), without_modes():
            nests = state, flatten(ys, share=False)
            plain = [nest._replace(tensors=list(map(whole_batch, nest.tensors))) for nest in nests]
            return cls(fingerprint(plain[0]), fingerprint(plain[1]), shape)


def tracked(tensors: Sequence[Tensor]) -> list[bool] | None:
    """Which tensors the innermost transform differentiates. None unless it is reverse-mode."""
    running = transforms()
    if running[-1] != "Grad":
        return None
    return [level_of(tensor) == len(running) and tensor.requires_grad for tensor in tensors]


@dataclass
class PureSteps:
    """Takes a marker (see `Call`), the state's tensors, the windows of `xs` and the captured ones.

    The full list of results is the next state's tensors, the `ys`, and the given state's tensors
    after any in-place updates. `returned` selects from it.
    """

    block: Block
    steps: range
    replay: Replay
    structure: Structure
    counts: tuple[int, int]  # How many tensors the state and `xs` have.
    is_stepwise: bool  # Whether a condition was evaluated between the steps.
    captured: list[Tensor]
    reached: set[int]  # The ids of the captured tensors that get a gradient.
    written: set[int]  # The ids of the captured tensors that the steps update in place.
    versions: list[tuple[Tensor, int]]
    tracked: list[bool] | None
    returned: list[int]
    summary: Summary | None

    def __call__(self, inputs: list[Tensor]) -> Results:
        # The body may take a gradient itself, so it must find the same tensors differentiable.
        if self.tracked is not None and tracked(inputs) != self.tracked:
            return in_grad_level(self._replay, inputs, self.tracked)
        return self._replay(inputs)

    def _replay(self, inputs: list[Tensor]) -> Results:
        if any(version(tensor) != then for tensor, then in self.versions):
            raise CheckpointError(
                "a tensor that the body reads has been updated in place since, so its steps cannot "
                "be replayed. Update a clone of it, or carry it in the state."
            )
        first_x = 1 + self.counts[0]
        last_x, first_node = first_x + self.counts[1], next_node_number()
        working = [tensor.clone() for tensor in inputs[1:first_x]]
        proxies = {
            id(original): tensor.clone() if id(original) in self.written else tensor
            for original, tensor in zip(self.captured, inputs[last_x:])
        }
        with self._as_at_first(), self.replay.modes(proxies, StepLog(), ()) as mode:
            watch = Watch(self._refuse_other_tensors)
            watch.allow([*inputs, *working, *proxies.values()])
            with watch.active():
                carry, ys = self._run(self.structure.build(working), inputs[first_x:last_x])
            state = flatten(carry, open_modules=False)
        if not all(watch.has_met(proxies[key]) for key in self.reached & proxies.keys()):
            self._refuse_other_tensors()
        state, ys = state._replace(tensors=mode.swap(state.tensors)), mode.swap(ys)
        if self.summary is not None:
            self._compare(self.summary, Summary.of(state, ys, first_node))
        results = [*state.tensors, *ys, *working]
        return [results[index] for index in self.returned]

    def _run(self, carry: Any, xs: list[Tensor]) -> tuple[Any, list[Tensor]]:
        size, pieces = 1 if self.is_stepwise else len(self.steps), []
        for start in self.steps[::size]:
            carry, ys = self.replay.run(self.block.run_eagerly, carry, xs, start, start + size)
            pieces.append(ys)
        return carry, self.block.stacker.unite(pieces)

    def _refuse_other_tensors(self) -> None:
        raise CheckpointError(
            f"the replay from step {self.steps.start} uses other tensors that require grad than "
            "the forward pass did. The body fills a cache or keeps state of its own, or something "
            "that it reads has been rebound since. Compute that tensor before the loop and bind it "
            "to a variable, or carry it in the state."
        )

    @contextlib.contextmanager
    def _as_at_first(self) -> Iterator[None]:
        stack = contextlib.ExitStack()
        try:
            with unobserved():
                stack.enter_context(self.replay.state.backward_pass())
                self.replay.state.load(Snapshot())
            yield
        finally:
            with unobserved():
                stack.close()

    def _compare(self, then: Summary, now: Summary) -> None:
        start, stop = self.steps.start, self.steps.stop
        comparison = Comparison(self.replay.state.conditions.rounding(has_convolution=True))
        with unobserved(), without_modes():
            comparison.states(then.state, now.state, start, stop)
            comparison.states(then.ys, now.ys, start, stop, "ys")
            comparison.finish()
        if None not in (then.shape, now.shape) and then.shape != now.shape:
            raise mismatch(start, stop, "graph")


def versions_of(tensors: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
    return [(tensor, version(tensor)) for tensor in tensors]
