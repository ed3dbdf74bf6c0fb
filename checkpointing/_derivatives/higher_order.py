"""Backward with `create_graph=True`, in bounded memory.

The loop is replayed as a chain of links, each of about the square root of the steps. Its backward
pass is then a chain of the links' vector-Jacobian products. Every element of either chain is a
`_Region`: an autograd node that keeps only its inputs, and whose own backward is again a region. So
the same code serves every order of derivative.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CheckpointError, warn
from .._loop.boundary.initial import graft
from .._loop.gradients import Cotangents, Wanted
from .._loop.graph_walk import Surveyor
from .._loop.guards import Steps
from .._loop.proxies import detached_proxy
from .._loop.result import ForwardResult
from .._loop.scope import StepLog, SurrogateSwitch
from .._loop.sums import Sum
from .._loop.targets import UnexpectedCaptures
from .._loop.unused_inputs import spare_hooks
from .._restore.state import Snapshot
from .._schedules import Uniform
from .._torch.graph import backpropagate, edge_of, new_nodes, next_node_number
from .._tree import Nest, Structure, flatten, relocated
from .._verify.compare import Comparison
from .._verify.fingerprint import Fingerprint, fingerprint

Values = Sequence[Tensor | None]
Map = Callable[[Values], Values]

_HOOKS = (
    "the body registers a tensor hook, which a second derivative through a checkpointed loop would "
    "call on parts of a gradient. Register it outside the loop, or use block_size=0."
)


def differentiable_backward(
    result: ForwardResult, cotangents: Cotangents, wanted: Wanted, token: Tensor
) -> list[Tensor | None]:
    """Like `BackwardPass.run`, but the gradients have a graph. `token` is the node's own."""
    loop, captured = result.loop, result.inputs.captured
    if loop.settings.memory_budget is not None:
        warn(
            "memory_budget does not bound a backward with create_graph=True, which holds about "
            "4*sqrt(T) states and the graph of sqrt(T) steps."
        )
    chain, stacker = _Chain(result), loop.block.stacker
    state_grads = relocated(cotangents.state, result.outputs.places, chain.places)
    x_grads: dict[int, list[Tensor | None]] = {index: [] for index in wanted.xs}
    sums = {edge: Sum() for edge in wanted.captured}
    for link, inputs in reversed(chain.links):
        grads = [state_grads.get(index) for index in range(link.state_outputs)]
        first_leaf = stacker.first_leaf(link.start)
        grads += [
            stacker.axis.window(cotangents.ys[index], link.start, link.stop)
            if index in cotangents.ys
            else None
            for index in range(first_leaf, first_leaf + link.y_outputs)
        ]
        count = len(inputs) - len(loop.xs) - len(captured)
        needed = [link.start > 0 or index in wanted.state for index in range(count)]
        needed += [index in wanted.xs for index in range(len(loop.xs))]
        needed += [edge in sums for edge in captured]
        used = [grad is not None for grad in grads]
        product = functools.partial(_pull_back, functools.partial(link, used=used), needed, None)
        results = iter(_Region.apply(product, link, *inputs, *grads))
        state_grads = {i: grad for i, grad in zip(range(count), results) if grad is not None}
        for index, grad in zip(range(len(loop.xs)), results):
            x_grads.get(index, []).insert(0, grad)
        for edge, grad in zip(captured, results):
            sums.get(edge, Sum()).add(grad)
    arranged = wanted.arrange(
        state_grads,
        {index: chain.unite(index, windows) for index, windows in x_grads.items()},
        {edge: total.result() for edge, total in sums.items()},
    )
    if result.has_surrogate:
        # The plain loop adds a surrogate loss once in each backward that passes it. Regions never
        # add it, so the next backward is led through the loop's node, which does.
        return [_Tie.apply(g, token) if g is not None and g.requires_grad else g for g in arranged]
    return arranged


class _ChainLink:
    """The block over a fixed range of steps, as a pure function of flat tensors.

    It maps the state, the windows of `xs` and the captured tensors to the state and the `ys`.
    """

    def __init__(
        self,
        result: ForwardResult,
        structure: Structure,
        snapshot: Snapshot,
        steps: range,
        switch: SurrogateSwitch,
    ) -> None:
        self.result, self.start, self.stop, self.switch = result, steps.start, steps.stop, switch
        self._structure, self._snapshot = structure, snapshot
        # What the first call ended with, from which the next link starts.
        self.end: tuple[Structure, Snapshot, StepLog] | None = None
        self.state_outputs = self.y_outputs = 0
        self.has_hooks = False
        self.unexpected = UnexpectedCaptures(result)

    def __call__(self, inputs: Values, used: Sequence[bool] = ()) -> Values:
        """Also checks that the outputs flagged in `used` depend on nothing but `inputs`."""
        loop, replay, log = self.result.loop, self.result.replay, StepLog()
        for guard in self.result.guards:
            guard.before_backward()
        captured = self.result.inputs.captured.values()
        tensors = [tensor for tensor in inputs if tensor is not None]
        last = len(tensors) - len(captured)
        first = last - len(loop.xs)
        proxies, first_node = dict(zip(map(id, captured), tensors[last:])), next_node_number()
        is_first = self.end is None
        surveyor = Surveyor(self.result.survey(log), first_node) if is_first else None
        replay.state.load(self._snapshot)
        try:
            with (
                replay.modes(proxies, log, self.result.foreign_nodes, (self.switch,)) as mode,
                loop.block.surveyed_by(surveyor),
            ):
                # The body gets copies, since it may update its state in place.
                carry = self._structure.build([tensor.clone() for tensor in tensors[:first]])
                xs = tensors[first:last]
                carry, ys = replay.run(loop.block.run_eagerly, carry, xs, self.start, self.stop)
            state = flatten(carry)
            if is_first:
                self.end = state.structure, replay.state.save(), log
        finally:
            replay.state.restore()
        if surveyor is not None and (verifier := self.result.graph_verifier(proxies)) is not None:
            verifier.check(surveyor.take().steps, self.stop)
        self.has_hooks |= mode.saw_hook
        self.state_outputs, self.y_outputs = len(state.tensors), len(ys)
        outputs = [*mode.swap(state.tensors), *ys]
        roots = [edge_of(t) for t in itertools.compress(outputs, used) if t.requires_grad]
        known = {edge_of(tensor) for tensor in tensors if tensor.requires_grad}
        self.unexpected.note(
            set(new_nodes(roots, first_node, {None}, self.result.foreign_nodes)[1]) - known
        )
        return outputs


class _Chain:
    """Runs the loop again, so that the state at the start of each link is differentiable."""

    def __init__(self, result: ForwardResult) -> None:
        self._axis, schedule, length = result.loop.axis, result.schedule, result.length
        size = schedule.block_size if isinstance(schedule, Uniform) else math.isqrt(length - 1) + 1
        ranges = [range(start, min(start + size, length)) for start in range(0, length, size)]
        self._windows = [self._axis.divide(x, list(map(len, ranges))) for x in result.loop.xs]
        self.links: list[tuple[_ChainLink, list[Tensor]]] = []  # Each comes with its inputs.
        verifier, handles, switch = result.verifier(), result.inputs.handles, SurrogateSwitch()
        (tensors, structure, _), snapshot = result.checkpoints.load(0)
        tensors = [graft(handles[i], t) if i in handles else t for i, t in enumerate(tensors)]
        for number, steps in enumerate(ranges):
            link = _ChainLink(result, structure, snapshot, steps, switch)
            xs = [windows[number] for windows in self._windows]
            inputs = [*tensors, *xs, *result.inputs.captured.values()]
            self.links.append((link, inputs))
            outputs = _Region.apply(link, link, *inputs)
            assert link.end is not None
            tensors, (structure, snapshot, log) = outputs[: link.state_outputs], link.end
            if verifier is not None:
                ys = outputs[link.state_outputs :]
                verifier.check_outputs(Steps(link.start, log.take(), ys), link.stop)
        self.places = structure.places()
        if verifier is not None:
            verifier.check_end(fingerprint(Nest(list(tensors), structure, {})), 0, length)
            # Compiled steps did not log their surrogate losses, so there is no total to compare.
            verifier.finish(surrogates=not (result.loop.block.static and result.has_surrogate))

    def unite(self, index: int, grads: Values) -> Tensor | None:
        if all(grad is None for grad in grads):
            return None
        pairs = zip(grads, self._windows[index])
        return self._axis.unite(
            [torch.zeros_like(x) if grad is None else grad for grad, x in pairs]
        )


def _pull_back(
    fn: Map,
    needed: Sequence[bool],
    switch: SurrogateSwitch | None,
    values: Values,
    *,
    create_graph: bool = True,
) -> Values:
    """The vector-Jacobian product of `fn`. `values` are its inputs, followed by its cotangents.

    Surrogate losses under `switch` add nothing to it.
    """
    inputs, cotangents = values[: len(needed)], values[len(needed) :]
    pairs = [
        (output, cotangent)
        for output, cotangent in zip(fn(inputs), cotangents)
        if output is not None and output.requires_grad and cotangent is not None
    ]
    targets = {
        index: tensor
        for index, tensor in enumerate(inputs)
        if needed[index] and tensor is not None and tensor.requires_grad
    }
    switch = switch or SurrogateSwitch()
    switch.muted = True
    try:
        roots, grads = zip(*pairs) if pairs else ((), ())
        del pairs
        found = backpropagate(roots, grads, list(targets.values()), create_graph=create_graph)
    finally:
        switch.muted = False
    by_index = dict(zip(targets, found))
    return [by_index.get(index) for index in range(len(inputs))]


def _leaves(values: Values) -> Values:
    return [None if tensor is None else detached_proxy(tensor) for tensor in values]


def _fingerprint(values: Values) -> Fingerprint:
    return fingerprint(flatten(list(values), share=False))


class _Region(Function):
    """Computes `fn(values)`, and recomputes it in backward. `fn` runs the steps of `link`."""

    graph_varies = True  # See `shape_of`.

    @staticmethod
    def forward(ctx: Any, fn: Map, link: _ChainLink, *values: Tensor | None) -> Values:
        ctx.fn, ctx.link = fn, link
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*values)
        with torch.enable_grad():
            results = fn(_leaves(values))
        ctx.expected = _fingerprint(results) if link.result.reference else None
        outputs = [None if tensor is None else tensor.detach() for tensor in results]
        ctx.mark_non_differentiable(
            *(out for out, t in zip(outputs, results) if t is not None and not t.requires_grad)
        )
        del results
        link.unexpected.check_gone()
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        link: _ChainLink = ctx.link
        inputs = ctx.saved_tensors
        results: Values = [None] * len(inputs)
        if any(grad is not None for grad in grads):
            if link.has_hooks:
                raise CheckpointError(_HOOKS)
            checked = functools.partial(_checked, ctx.fn, ctx.expected, link)
            product = functools.partial(_pull_back, checked, ctx.needs_input_grad[2:], link.switch)
            with link.result.replay.state.backward_pass():
                if torch.is_grad_enabled():
                    results = _Region.apply(product, link, *inputs, *grads)
                else:
                    with torch.enable_grad():
                        # The cotangents stay as they are: a batched one cannot be detached.
                        results = product((*_leaves(inputs), *grads), create_graph=False)
                    link.unexpected.check_gone()
        unused = [t for t, g in zip(inputs, results) if g is None and t is not None]
        spare_hooks(unused, ())
        return None, None, *results


def _checked(fn: Map, expected: Fingerprint | None, link: _ChainLink, values: Values) -> Values:
    results = fn(values)
    if expected is not None:
        comparison = Comparison(link.result.rounding)
        comparison.states(expected, _fingerprint(results), link.start, link.stop, "result")
        comparison.finish()
    return results


class _Tie(Function):
    """Makes `tensor` depend on `token`, so that a backward through it reaches the loop's node."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], torch.zeros((), device="cpu")
