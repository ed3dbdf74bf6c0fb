"""Backward with `create_graph=True`, in bounded memory.

The loop is replayed as a chain of blocks, and the reverse sweep as a chain of their
vector-Jacobian products. Each link of either chain is a `_Region`, which keeps only its inputs and
whose own backward is again a region, so the same code serves every order.
"""

import functools
import itertools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from .._errors import CheckpointError
from .._internals.graph import backpropagate, next_node_number, walk
from .._replay.ambient import Snapshot
from .._replay.audit import Audit
from .._replay.fingerprint import Fingerprint, fingerprint
from .._replay.scope import Gate, Witness
from .._replay.stand_ins import stand_in
from .._schedules import Uniform
from .._state import Nest, Structure, flatten
from .captures import Strangers
from .cut import edge_of
from .given import graft
from .gradients import Cotangents, Wanted, relocated
from .hooks import spare_hooks
from .segment import Roots
from .sums import Sum
from .tape import Tape
from .verifier import Verifier

Values = Sequence[Tensor | None]
Map = Callable[[Values], Values]

_HOOKS = (
    "the body registers a tensor hook, which a second derivative through a checkpointed loop would "
    "call on parts of a gradient. Register it outside the loop, or use block_size=0."
)


def differentiable_backward(
    tape: Tape, cotangents: Cotangents, wanted: Wanted, token: Tensor
) -> list[Tensor | None]:
    if tape.loop.settings.memory_budget is not None:
        warnings.warn(
            "memory_budget does not bound a backward with create_graph=True, which holds about "
            "4*sqrt(T) states and the graph of sqrt(T) steps.",
            stacklevel=2,
        )
    chain = _Chain(tape)
    state_grads: dict[int, Tensor] = relocated(cotangents.state, tape.final_places, chain.places)
    x_grads: dict[int, list[Tensor | None]] = {index: [] for index in wanted.xs}
    sums = {edge: Sum() for edge in wanted.captured}
    for block, inputs in reversed(chain.links):
        grads = [state_grads.get(index) for index in range(block.state_outputs)]
        grads += [
            tape.loop.axis.window(cotangents.ys[index], block.start, block.stop)
            if index in cotangents.ys
            else None
            for index in range(block.y_outputs)
        ]
        count = len(inputs) - len(tape.loop.xs) - len(tape.captures.tensors)
        needed = [block.start > 0 or index in wanted.state for index in range(count)]
        needed += [index in wanted.xs for index in range(len(tape.loop.xs))]
        needed += [edge in sums for edge in tape.captures.tensors]
        used = [grad is not None for grad in grads]
        product = functools.partial(_pull_back, functools.partial(block, used=used), needed, None)
        results = iter(_Region.apply(product, block, *inputs, *grads))
        state_grads = {i: grad for i, grad in zip(range(count), results) if grad is not None}
        for index, grad in zip(range(len(tape.loop.xs)), results):
            x_grads.get(index, []).insert(0, grad)
        for edge, grad in zip(tape.captures.tensors, results):
            sums.get(edge, Sum()).add(grad)
    arranged = wanted.arrange(
        state_grads,
        {index: chain.unite(index, windows) for index, windows in x_grads.items()},
        {edge: total.result() for edge, total in sums.items()},
    )
    if tape.has_surrogate:
        # The plain loop adds a surrogate loss once in each backward that passes it. Regions never
        # add it, so the next backward has to come by the loop's node, which does.
        return [_Tie.apply(g, token) if g is not None and g.requires_grad else g for g in arranged]
    return arranged


class _Block:
    """Some steps, as a function from (state, xs, captured) to (state, ys)."""

    def __init__(
        self, tape: Tape, structure: Structure, ambient: Snapshot, start: int, stop: int, gate: Gate
    ) -> None:
        self.tape, self.start, self.stop, self.gate = tape, start, stop, gate
        self._structure, self._ambient = structure, ambient
        self.after: tuple[Structure, Snapshot, Witness] | None = None
        self.state_outputs = self.y_outputs = 0
        self.has_hooks = False
        self.strangers = Strangers(tape.captures)

    def __call__(self, inputs: Values, used: Sequence[bool] = ()) -> Values:
        """Looks for strangers under the `used` outputs. The first pass may not have seen others."""
        tape, witness = self.tape, Witness()
        tape.captures.check_unchanged()
        tensors = [tensor for tensor in inputs if tensor is not None]
        last = len(tensors) - len(tape.captures.tensors)
        first = last - len(tape.loop.xs)
        stand_ins = dict(zip(map(id, tape.captures.tensors.values()), tensors[last:]))
        live, first_node = tape.ambient.save(live=True), next_node_number()
        try:
            tape.ambient.load(self._ambient)
            with tape.replaying(stand_ins, witness, (self.gate,)) as mode:
                # Copies, since the body may update its state in place.
                carry = self._structure.build([tensor.clone() for tensor in tensors[:first]])
                xs = tensors[first:last]
                carry, ys = tape.replay(tape.loop.steps.eager.run, carry, xs, self.start, self.stop)
            state = flatten(carry)
            if self.after is None:
                self.after = state.structure, tape.ambient.save(), witness
        finally:
            tape.ambient.load(live)
        self.has_hooks |= mode.saw_hook
        self.state_outputs, self.y_outputs = len(state.tensors), len(ys)
        outputs = [*mode.swap(state.tensors), *ys]
        roots = Roots([edge_of(t) for t in itertools.compress(outputs, used) if t.requires_grad])
        known = {edge_of(tensor) for tensor in tensors if tensor.requires_grad}
        self.strangers.note(set(walk([roots], first_node, {None})[1]) - known)
        return outputs


class _Chain:
    """The loop again, with the state at the start of each block a differentiable tensor."""

    def __init__(self, tape: Tape) -> None:
        self._axis, schedule = tape.loop.axis, tape.schedule
        size = math.isqrt(tape.length - 1) + 1
        size = schedule.block_size if isinstance(schedule, Uniform) else size
        starts = range(0, tape.length, size)
        sizes = [min(size, tape.length - start) for start in starts]
        self._windows = [self._axis.divide(x, sizes) for x in tape.loop.xs]
        self.links: list[tuple[_Block, list[Tensor]]] = []
        verifier = Verifier(tape, tape.evidence) if tape.evidence else None
        (tensors, structure, _), ambient = tape.checkpoints.load(0)
        tensors = [
            graft(tape.handles[i], t) if i in tape.handles else t for i, t in enumerate(tensors)
        ]
        gate = Gate()
        for number, start in enumerate(starts):
            block = _Block(tape, structure, ambient, start, start + sizes[number], gate)
            inputs = [
                *tensors,
                *(x[number] for x in self._windows),
                *tape.captures.tensors.values(),
            ]
            self.links.append((block, inputs))
            outputs = _Region.apply(block, block, *inputs)
            assert block.after is not None
            tensors, (structure, ambient, witness) = outputs[: block.state_outputs], block.after
            if verifier is not None:
                verifier.outputs(outputs[block.state_outputs :], witness, start, block.stop)
        self.places = structure.places()
        if verifier is not None:
            verifier.state(fingerprint(Nest(list(tensors), structure, {})), 0, tape.length)
            # Static steps do not report their surrogate losses, which cannot have changed.
            verifier.finish(surrogates=not tape.loop.steps.static)

    def unite(self, index: int, grads: Values) -> Tensor | None:
        if all(grad is None for grad in grads):
            return None
        pairs = zip(grads, self._windows[index])
        return self._axis.unite(
            [torch.zeros_like(x) if grad is None else grad for grad, x in pairs]
        )


def _pull_back(
    fn: Map, needed: Sequence[bool], gate: Gate | None, values: Values, *, create_graph: bool = True
) -> Values:
    """The vector-Jacobian product of `fn`, from its inputs followed by its cotangents."""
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
    gate = gate or Gate()
    gate.shut = True
    try:
        roots, grads = zip(*pairs) if pairs else ((), ())
        del pairs
        found = backpropagate(roots, grads, list(targets.values()), create_graph=create_graph)
    finally:
        gate.shut = False
    by_index = dict(zip(targets, found))
    return [by_index.get(index) for index in range(len(inputs))]


def _leaves(values: Values) -> Values:
    return [None if tensor is None else stand_in(tensor) for tensor in values]


def _print(values: Values) -> Fingerprint:
    return fingerprint(flatten(list(values), share=False))


class _Region(Function):
    """`fn(values)`, recomputed in backward. `fn` runs the steps of `block`."""

    @staticmethod
    def forward(ctx: Any, fn: Map, block: _Block, *values: Tensor | None) -> Values:
        ctx.fn, ctx.block = fn, block
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*values)
        with torch.enable_grad():
            results = fn(_leaves(values))
        ctx.expected = _print(results) if block.tape.evidence else None
        outputs = [None if tensor is None else tensor.detach() for tensor in results]
        ctx.mark_non_differentiable(
            *(out for out, t in zip(outputs, results) if t is not None and not t.requires_grad)
        )
        del results
        block.strangers.check_gone()
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        block: _Block = ctx.block
        inputs = ctx.saved_tensors
        results: Values = [None] * len(inputs)
        if any(grad is not None for grad in grads):
            if block.has_hooks:
                raise CheckpointError(_HOOKS)
            checked = functools.partial(_checked, ctx.fn, ctx.expected, block)
            product = functools.partial(_pull_back, checked, ctx.needs_input_grad[2:], block.gate)
            with block.tape.ambient.trainable_as_before():
                if torch.is_grad_enabled():
                    results = _Region.apply(product, block, *inputs, *grads)
                else:
                    with torch.enable_grad():
                        # The cotangents stay as they are: a batched one cannot be detached.
                        results = product((*_leaves(inputs), *grads), create_graph=False)
                    block.strangers.check_gone()
        unused = [t for t, g in zip(inputs, results) if g is None and t is not None]
        spare_hooks(unused, ())
        return None, None, *results


def _checked(fn: Map, expected: Fingerprint | None, block: _Block, values: Values) -> Values:
    results = fn(values)
    if expected is not None:
        audit = Audit(block.tape.ambient.coarsest_dtype)
        audit.states(expected, _print(results), block.start, block.stop, "result")
        audit.finish()
    return results


class _Tie(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, token: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], torch.zeros((), device="cpu")
