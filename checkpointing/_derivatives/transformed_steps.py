"""Replays a block of steps under `torch.func`, and checks it against its first run."""

import contextlib
import itertools
import weakref
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from .._errors import CheckpointError
from .._loop.boundary.escaped import Escaped
from .._loop.scope import StepLog
from .._torch.functorch import (
    Results,
    has_graph,
    has_tangent,
    in_grad_level,
    level_of,
    transforms,
    whole_batch,
)
from .._torch.graph import Ownership
from .._torch.modes import without_function_modes, without_modes
from .._torch.objects import version
from .._tree import Nest, flatten
from .._verify.compare import Comparison, Fingerprint
from .._verify.events import Events
from .block_graph import BlockGraph
from .captures import CaptureMode
from .steps import PureSteps, unobserved


class Summary(NamedTuple):
    """The values that a replay of the steps must reproduce."""

    state: Fingerprint
    ys: Fingerprint

    @classmethod
    def of(cls, state: Nest, ys: list[Tensor]) -> "Summary":
        with unobserved(), without_modes():
            nests = state, flatten(ys, share=False)
            plain = [nest._replace(tensors=list(map(whole_batch, nest.tensors))) for nest in nests]
            return cls(Fingerprint.of(plain[0]), Fingerprint.of(plain[1]))


def tracked(tensors: Sequence[Tensor]) -> list[bool] | None:
    """Which tensors the innermost transform differentiates. None unless it is reverse-mode."""
    running = transforms()
    if running[-1] != "Grad":
        return None
    return [level_of(tensor) == len(running) and tensor.requires_grad for tensor in tensors]


def differentiable(tensors: Sequence[Tensor]) -> list[bool]:
    """Which tensors have a graph or a tangent at any level."""
    return [has_graph(tensor) or has_tangent(tensor) for tensor in tensors]


def graph_of(
    results: Sequence[Tensor],
    inputs: Sequence[tuple[int, Tensor]],
    ownership: Ownership,
    events: Events,
    names: Container[int] | None = None,
) -> BlockGraph | None:
    """The graph at the innermost level, if that is one of `grad`. See `BlockGraph.of`."""
    with without_function_modes():
        if (flags := tracked([*results, *(tensor for _, tensor in inputs)])) is None:
            return None
        roots = [tensor if flag else None for tensor, flag in zip(results, flags)]
        named = list(itertools.compress(inputs, flags[len(results) :]))
        return BlockGraph.of(roots, named, ownership, events, names)


@dataclass(kw_only=True)
class TransformedSteps(PureSteps):
    """Its first input is the marker (see `Call`).

    The full list of results is the next state's tensors, the `ys`, and the given state's tensors
    after any in-place updates. `returned` selects from it.
    """

    given: list[weakref.ref[Tensor]]  # The state's own tensors, which the body may also capture.
    reached: set[int]  # The ids of the captured tensors that get a gradient.
    escaped: Escaped
    written: set[int]  # The ids of the captured tensors that the steps update in place.
    versions: list[tuple[Tensor, int]]
    tracked: list[bool] | None  # The inputs that every replay differentiates at a level of its own.
    returned: list[int]
    summary: Summary | None
    # Under `vmap` and `jvp` the first run has no graph of its own level, so a replay sets this.
    graph: BlockGraph | None

    def __call__(self, inputs: list[Tensor]) -> Results:
        # The body may take a gradient itself, so it must find the same tensors differentiable.
        # Its graph at that level is also the same in every replay, whatever transforms are outside.
        if self.tracked is not None and tracked(inputs) != self.tracked:
            return in_grad_level(self._replay, inputs, self.tracked)
        return self._replay(inputs)

    def _replay(self, inputs: list[Tensor]) -> Results:
        if any(version(tensor) != then for tensor, then in self.versions):
            raise CheckpointError(
                "a tensor that the body reads has been updated in place since, so its steps cannot "
                "be replayed. Update a clone of it, or carry it in the state."
            )
        self.escaped.check()
        ownership, (state, xs, proxies) = Ownership.from_now(), self.split(inputs[1:])
        proxies |= {key: proxies[key].clone() for key in self.written}
        reached = [proxies[key] for key in self.reached & proxies.keys()]
        given = [reference() for reference in self.given]
        proxies |= {id(t): copy for t, copy in zip(given, state) if t is not None}
        with (
            self._backward_pass(),
            self.rewound(),
            self.replay.modes(proxies, StepLog(), ()) as mode,
        ):
            captures, events = CaptureMode(self._refuse_other_tensors), Events()
            captures.allow([*inputs, *state, *proxies.values()])
            with captures.active(), events.watching(marks_blanks=self.graph is None):
                outcome = self.run(state, xs, mode)
        if not all(map(captures.has_met, reached)):
            self._refuse_other_tensors()
        if self.summary is not None:
            self._compare(self.summary, Summary.of(outcome.state, outcome.ys))
            self._check_graph([*outcome.state.tensors, *outcome.ys], inputs[1:], ownership, events)
        results = [*outcome.state.tensors, *outcome.ys, *outcome.given]
        return [results[index] for index in self.returned]

    def _refuse_other_tensors(self) -> None:
        raise CheckpointError(
            f"the replay from step {self.steps.start} uses other tensors that require grad than "
            "the forward pass did. The body fills a cache or keeps state of its own, or something "
            "that it reads has been rebound since. Compute that tensor before the loop and bind it "
            "to a variable, or carry it in the state."
        )

    @contextlib.contextmanager
    def _backward_pass(self) -> Iterator[None]:
        stack = contextlib.ExitStack()
        try:
            with unobserved():
                stack.enter_context(self.replay.state.backward_pass())
            yield
        finally:
            with unobserved():
                stack.close()

    def _compare(self, then: Summary, now: Summary) -> None:
        start, stop = self.steps.start, self.steps.stop
        comparison = Comparison(self.replay.state.contexts.rounding(has_convolution=True))
        with unobserved(), without_modes():
            comparison.states(then.state, now.state, start, stop)
            comparison.states(then.ys, now.ys, start, stop, "ys")
            comparison.finish()

    def _check_graph(
        self, results: list[Tensor], inputs: list[Tensor], ownership: Ownership, events: Events
    ) -> None:
        names = [*range(len(inputs) - len(self.captured)), *map(id, self.captured)]
        known = None if self.graph is None else self.graph.names
        graph = graph_of(results, list(zip(names, inputs)), ownership, events, known)
        assert graph is not None
        self.graph = self.graph or graph
        rounding = self.replay.state.contexts.rounding(
            has_convolution=graph.signature.structure.has_convolution
        )
        self.graph.check(graph, self.steps, rounding)


def versions_of(tensors: Sequence[Tensor]) -> list[tuple[Tensor, int]]:
    return [(tensor, version(tensor)) for tensor in tensors]
