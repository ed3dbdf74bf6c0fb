"""Backward with `create_graph=True`, in bounded memory.

The loop is run again as a chain of `Recomputed` nodes, and autograd differentiates that chain. So
the same code serves every order of derivative. Each node covers one block of a uniform schedule, or
otherwise about the square root of the steps.
"""

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CheckpointError, warn
from .._loop.boundary.result_hooks import ResultHooks
from .._loop.gradients import Cotangents, Wanted
from .._loop.graph_walk import GraphWalker
from .._loop.proxies import detached_proxy
from .._loop.result import ForwardResult
from .._loop.scope import StepLog
from .._loop.segment import Steps
from .._loop.targets import UnexpectedCaptures
from .._loop.terms import Gate, LoopTerms
from .._loop.unused_inputs import spare_hooks
from .._restore.state import Snapshot
from .._schedules import Uniform
from .._torch.functorch import Results
from .._torch.graph import Ownership, edges_of, is_wanted
from .._tree import Nest, Structure, flatten, relocated
from .._verify.compare import Comparison, Fingerprint
from .node import Call, PullBack, Recomputed, gradients, roots_of
from .steps import PureSteps, blocks_of

_HOOKS = (
    "the body registers a tensor hook, which a second derivative through a checkpointed loop would "
    "call on parts of a gradient. Register it outside the loop, or use block_size=0."
)


def chained_backward(
    result: ForwardResult,
    cotangents: Cotangents,
    wanted: Wanted,
    terms: LoopTerms,
    hooks: ResultHooks,
) -> list[Tensor | None]:
    """Like `BackwardPass.run`. In grad mode, the gradients have a graph."""
    create_graph = torch.is_grad_enabled()
    if create_graph and result.loop.settings.memory_budget is not None:
        warn(
            "memory_budget does not bound a backward with create_graph=True, which holds about "
            "4*sqrt(T) states and the graph of sqrt(T) steps."
        )
    terms.may_repeat, chain = True, _Chain(terms, hooks)
    is_multithreaded = torch.autograd.is_multithreading_enabled()
    with (
        torch.inference_mode(False),
        # The line above turns this on, but an enclosing loop needs its nodes made on its thread.
        torch.autograd.set_multithreading_enabled(is_multithreaded),
        torch.enable_grad(),
        terms.as_one_backward(),
    ):
        inputs, roots = _build(result, cotangents, chain)
        grads = gradients(roots, inputs, wanted.flags, create_graph=create_graph)
    chain.is_reversed = True
    return list(grads)


@dataclass
class _Chain:
    """What the links of one chain share."""

    terms: LoopTerms
    hooks: ResultHooks
    is_reversed: bool = False  # Whether its first backward is over.


def _build(
    result: ForwardResult, cotangents: Cotangents, chain: _Chain
) -> tuple[list[Tensor], list[tuple[Tensor, Tensor]]]:
    """Returns an alias of each input of the loop's node, and the results that have a cotangent."""
    loop, inputs, schedule = result.loop, result.inputs, result.schedule
    blocks = blocks_of(
        result.length, schedule.block_size if isinstance(schedule, Uniform) else None
    )
    copies, snapshot = result.checkpoints.load(0)
    state, structure, _ = copies
    originals = result.originals.usable(copies, result.checkpoints.identities_at(0))
    state = [
        _alias(inputs.handles[i], t) if i in inputs.handles else t for i, t in enumerate(state)
    ]
    xs = [_alias(x, x) if index in inputs.xs else x for index, x in enumerate(loop.xs)]
    captured = [_alias(tensor, tensor) for tensor in inputs.captured.values()]
    aliases = [*(state[i] for i in inputs.handles), *(xs[i] for i in inputs.xs), *captured]
    windows = [loop.axis.divide(x, list(map(len, blocks))) for x in xs]
    verifier, stacker, roots = result.value_verifier(), loop.block.stacker, []
    for number, steps in enumerate(blocks):
        link = _Link(
            loop=loop,
            steps=steps,
            replay=result.replay,
            structure=structure,
            snapshot=snapshot,
            captured=list(inputs.captured.values()),
            result=result,
            chain=chain,
            originals=originals,
        )
        given = [*state, *(x[number] for x in windows), *captured]
        outputs: Any = _ChainCall(link, len(given), result.has_surrogate, link=link).attach(given)
        assert link.end is not None
        structure, count, snapshot, log, originals = link.end
        state, ys = outputs[:count], outputs[count:]
        for leaf, y in enumerate(ys, stacker.first_leaf(steps.start)):
            if leaf in cotangents.ys:
                window = stacker.axis.window(cotangents.ys[leaf], steps.start, steps.stop)
                roots += roots_of([y], [window])
        if verifier is not None:
            verifier.check_outputs(Steps(steps.start, log.take(), ys), steps.stop)
    if verifier is not None:
        verifier.check_end(Fingerprint.of(Nest(state, structure, {})), 0, result.length)
        # Compiled steps did not log their surrogate losses, so there is no total to compare.
        verifier.finish(surrogates=not (loop.block.static and result.has_surrogate))
    grads = relocated(cotangents.state, result.outputs.places, structure.places())
    return aliases, roots + roots_of(state, [grads.get(index) for index in range(len(state))])


class _End(NamedTuple):
    """What the first run of a link says of the next state, and its log."""

    structure: Structure
    size: int  # The number of its tensors.
    snapshot: Snapshot
    log: StepLog
    originals: dict[int, Tensor]


@dataclass(kw_only=True)
class _Link(PureSteps):
    """One block of the chain. It returns the next state's tensors and then the `ys`."""

    result: ForwardResult
    chain: _Chain
    gate: Gate = field(default_factory=Gate)
    originals: dict[int, Tensor]  # The caller's tensors that the state holds, by their indices.
    end: _End | None = None
    has_hooks: bool = False

    def __call__(self, inputs: list[Tensor]) -> Results:
        result, log = self.result, StepLog(gate=self.gate)
        result.check_inputs()
        ownership = Ownership.from_now(result.foreign_nodes)
        state, xs, proxies = self.split(inputs)
        if self.steps.start == 0:  # As in the forward pass, this state is from outside the steps.
            ownership = Ownership.from_now(result.foreign_nodes)
            proxies |= {id(t): state[i] for i, t in result.originals.forgotten().items()}
        for index, tensor in self.originals.items():
            state[index] = tensor if id(tensor) in proxies else state[index]
        walker = GraphWalker(result.walks(log), ownership) if self.end is None else None
        with self.rewound():
            with (
                self.replay.modes(proxies, log, result.foreign_nodes) as mode,
                self.loop.block.walked_by(walker),
            ):
                after, ys, _, saw_hook = self.run(state, xs, mode)
            if self.end is None:
                known = {id(proxies[id(tensor)]): tensor for tensor in self.captured}
                originals = {i: known[id(t)] for i, t in enumerate(after.tensors) if id(t) in known}
                snapshot = self.replay.state.save()
                self.end = _End(after.structure, len(after.tensors), snapshot, log, originals)
        if walker is not None and (verifier := result.graph_verifier(proxies)) is not None:
            verifier.check(walker.take().steps, self.steps.stop)
        self.has_hooks |= saw_hook
        if self.chain.is_reversed:
            first = self.loop.block.stacker.first_leaf(self.steps.start)
            replayed = {~leaf: y for leaf, y in enumerate(ys, first)}
            if self.steps.stop == result.length:
                places = zip(result.outputs.places, after.structure.places())
                replayed |= {index: after.tensors[own] for index, own in places}
            self.chain.hooks.refuse_second_gradients(replayed)
        return [*after.tensors, *ys]

    @functools.cached_property
    def unexpected(self) -> UnexpectedCaptures:
        return UnexpectedCaptures(self.result)


@dataclass(frozen=True)
class _ChainCall(Call):
    """A link or one of its derivatives, which plain autograd takes.

    A level of `torch.func` would refuse a body that calls a Function without `setup_context`.
    """

    link: _Link = field(kw_only=True)
    graph_varies = True

    def attach(self, inputs: Sequence[Tensor]) -> Results:
        with self.link.replay.state.backward_pass(), torch.enable_grad():
            results = self.fn([detached_proxy(t) if t.requires_grad else t for t in inputs])
        if not torch.is_grad_enabled():
            self.link.unexpected.check_gone()
            return results
        expected = _fingerprint(results) if self.link.result.guards.values else None
        has_graph = [t is not None and t.requires_grad for t in results]
        results = [None if t is None else t.detach() for t in results]
        self.link.unexpected.check_gone()
        if not any(has_graph):
            return results
        again = dataclasses.replace(self, fn=functools.partial(self._again, expected, has_graph))
        attached = iter(Recomputed.apply(again, *inputs, *itertools.compress(results, has_graph)))
        return [next(attached) if flag else t for t, flag in zip(results, has_graph)]

    def wanted(self, ctx: Any) -> Sequence[bool]:
        return [is_wanted(node) for node, _ in ctx.next_functions[: self.count]]

    def _again(
        self, expected: Fingerprint | None, flags: list[bool], inputs: list[Tensor]
    ) -> Results:
        results, steps = self.fn(inputs), self.link.steps
        if expected is not None:
            comparison = Comparison(self.link.result.rounding)
            comparison.states(expected, _fingerprint(results), steps.start, steps.stop, "result")
            comparison.finish()
        return list(itertools.compress(results, flags))

    def _pull_back(self, wanted: Sequence[bool]) -> PullBack:
        link, create_graph = self.link, torch.is_grad_enabled()
        is_first = not link.chain.is_reversed
        if link.has_hooks and not is_first:
            raise CheckpointError(_HOOKS)
        decision = link.chain.terms.decision(link.steps.start)

        def pull_back(inputs: list[Tensor], cotangents: Results) -> Results:
            ownership = Ownership.from_now(link.result.foreign_nodes)
            roots = roots_of(self.fn(inputs), cotangents)
            if is_first:  # The first backward makes sure that the link has no other inputs.
                exits = ownership.walk(edges_of(t for t, _ in roots))[1]
                link.unexpected.note(set(exits).difference(edges_of(inputs)))
            with link.gate.deciding(decision):
                return gradients(roots, inputs, wanted, create_graph=create_graph)

        return pull_back


def _fingerprint(values: Results) -> Fingerprint:
    return Fingerprint.of(flatten(list(values), share=False))


def _alias(history: Tensor, values: Tensor) -> Tensor:
    """`values` with another tensor's history. A gradient for it fires none of that one's hooks."""
    return _Alias.apply(history, values.detach())


class _Alias(Function):
    @staticmethod
    def forward(ctx: Any, history: Tensor, values: Tensor) -> Tensor:
        ctx.history = weakref.ref(history)
        ctx.set_materialize_grads(False)
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, None]:
        if grads[0] is None:
            spare_hooks([ctx.history()], filter(is_wanted, [ctx.next_functions[0][0]]))
        return grads[0], None
