"""Traces one static step and its vector-Jacobian product into a program that holds no tensor."""

import contextlib
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._loop.add_loss import AddLoss
from .._loop.block import Block
from .._loop.proxies import ProxyMode, detached_proxy
from .._operators import has_statistics
from .._restore.generators import GeneratorSaver
from .._tensors import SMALL, is_plain, resolved
from .._torch.graph import (
    Edge,
    Node,
    Ownership,
    backpropagate,
    edge_of,
    function_of,
    gradient_shapes,
    saved_tensors,
)
from .._torch.objects import alias, tensor_hooks
from .._torch.patches import redirecting_math, watching_gradients
from .._tree import Nest, Structure, flatten
from .contents import Held, changes, contents_under
from .counters import Counters, changed_numbers, with_numbers
from .draws import Draw
from .functions import (
    BackwardValues,
    FunctionMask,
    backward_roots,
    receivers,
    refuse_side_effects,
)
from .graph_break import GraphBreak, Remedy, describe
from .inner_gradients import TracedGradients
from .opaque import Opaque
from .purity import PurityCheck, replaced_tensors
from .specs import Call, Ref, TensorSpec
from .symbols import traced_math
from .tracer import MISSES_A_WRITE, OPAQUE_CALL, Tracer

_WRITES_AN_INPUT = "updates in place its x, or a captured tensor that requires grad"


class Input(NamedTuple):
    """An input of a program. `grad` is the gradient with respect to it, if it gets one."""

    ref: Ref
    spec: TensorSpec
    grad: Ref | None = None


class Output(NamedTuple):
    """An output of a program. It has a `cotangent` if it requires grad."""

    ref: Ref
    cotangent: Input | None = None
    # The inputs and masks that autograd reaches from here, sorted since a program is a cache key.
    reaches: tuple[Ref, ...] = ()


@dataclass(frozen=True)
class Program:
    """The operators of one step and of its backward, and the roles of their inputs and outputs.

    `carried` are the state tensors that change, and then the captured ones that are written to.
    `shared` are the loop-invariant state tensors, and then the other captured ones. `masks` switch
    on the gradients of surrogate losses and of custom Functions.
    """

    calls: list[Call]
    carried: list[Input]
    xs: list[Input]
    shared: list[Input]
    noise: list[Input]
    masks: list[Input]
    following: list[Output]  # The next value of each of `carried`.
    ys: list[Output]


class Binding(NamedTuple):
    """Where one loop's tensors go in a program."""

    carried: list[int]  # These three hold indices of state tensors.
    invariant: list[int]
    in_place: list[int]
    buffers: list[tuple[Tensor, bool]]  # Each says whether its update raises its version.
    captured: list[Tensor]
    draws: list[Draw]
    opaques: list[Opaque]
    generators: list[GeneratorSaver]
    passed: Tensor | None  # This is one of the buffers. See `Tracer.passed`.
    counters: Counters
    backward_values: BackwardValues
    left_results: list[GraphBreak]  # These describe the attributes in which a step leaves results.


class RealStep:
    """Runs a real step under the tracer, to find graph breaks and the tensors that it captures.

    Tracing backward needs an extra call of the body, with detached proxies for those tensors so
    that no hook fires. This step makes sure that this call is one that can be undone.
    """

    def __init__(self, block: Block, state: Nest, xs: Sequence[Tensor], step: int) -> None:
        self._block, self._state, self._xs, self._step = block, state, xs, step
        self._tracer = Tracer()
        self.breaks = self._tracer.breaks
        self._exits: set[Edge] = set()
        self._staying: list[int] = []  # The state tensors that the step returns in their places.

    def run(self, step: Callable[[], tuple[Any, list[Tensor]]]) -> tuple[Any, list[Tensor]]:
        ownership, targets = Ownership.from_now(), set[int]()

        def note_targets(roots: Any, cotangents: Any, inputs: Sequence[Any], _: bool) -> None:
            targets.update(map(id, inputs))

        with self._tracer.tracing(), watching_gradients(note_targets):
            carry, ys = step()
        for tensor in self._tracer.outside.values() if targets else ():
            may_be_reached = id(tensor) in targets or not tensor.is_leaf
            if may_be_reached and (tensor_hooks(tensor) or tensor.retains_grad):
                reason = "takes a gradient that may reach a hook on a captured tensor"
                self.breaks.append(GraphBreak(reason))
        results = flatten(carry).tensors
        self._exits = _exits([*results, *ys], ownership)
        self._staying = [i for i, (a, b) in enumerate(zip(self._state.tensors, results)) if a is b]
        return carry, ys

    def trace(self, purity: PurityCheck, counters: list[int]) -> tuple[Program, Binding]:
        """Raises a `GraphBreak` if it cannot be compiled. `counters` are places in the state."""
        outside = self._tracer.outside
        state = {tensor.untyped_storage() for tensor in self._state.tensors}
        written = (outside[ref] for ref in self._tracer.written)
        if any(t.requires_grad and t.untyped_storage() not in state for t in written):
            raise GraphBreak(_WRITES_AN_INPUT, Remedy.OUT_OF_PLACE)
        try:
            return self._trace([t for t in outside.values() if t.requires_grad], purity, counters)
        except GraphBreak:
            raise
        except Exception as error:
            raise GraphBreak(f"could not be traced ({describe(error)})") from error

    def _trace(
        self, originals: list[Tensor], purity: PurityCheck, places: list[int]
    ) -> tuple[Program, Binding]:
        proxies = {id(tensor): detached_proxy(tensor) for tensor in originals}
        by_proxy = {id(proxies[id(tensor)]): tensor for tensor in originals}
        structure, known = self._state.structure, None
        # Trace again after meeting a custom Function's backward, or another number that changes.
        while known != (purity.code_count, places):
            if places or self._block.items:
                _refuse_other_uses_of_counters(purity)
            known, before = (purity.code_count, places), purity.snapshot()
            counters = Counters(structure, places, self._block.items, self._step)
            step = _ForkedStep(self._block, self._state, self._xs, counters, self._tracer, proxies)
            try:
                with step.tracer.tracing(), _tracing_math(counters):
                    exits, result = step.forward(self._step, self._staying)
                    with step.tracer.paused():
                        left = self._check_left_results(step, purity, before)
                    # An edge that both graphs have leads to a captured tensor that got no proxy.
                    if not self._exits.isdisjoint(exits):
                        raise GraphBreak("hands a captured tensor to a Function that hides it")
                    if not step.tracer.breaks:
                        step.backward(purity)
            finally:
                breaks, results = purity.compare(before)
                for change in results:
                    change.undo()
            for graph_break in (*step.tracer.breaks, *purity.breaks, *breaks):
                raise graph_break
            places = sorted({*places, *changed_numbers(structure, result)})
        if with_numbers(result, places, itertools.repeat(0)) != with_numbers(
            structure, places, itertools.repeat(0)
        ):
            raise GraphBreak("returns another state when it is called again")
        counters.learn(result)
        return step.result(self._state, by_proxy, left)

    def _check_left_results(
        self, step: "_ForkedStep", purity: PurityCheck, before: list[Held]
    ) -> list[GraphBreak]:
        """A step may leave results in attributes, as long as the next does not read them."""
        results = purity.compare(before)[1]
        left = list(map(purity.as_break, results))
        old = {t.untyped_storage() for t in replaced_tensors(results, 0) if is_plain(t)}
        if any(tensor.untyped_storage() in old for tensor in step.captured().values()):
            raise left[0]
        return left


def _refuse_other_uses_of_counters(purity: PurityCheck) -> None:
    """A symbol cannot guard these, and the code would take another branch than with a number."""
    if purity.names_builtin("type"):
        raise GraphBreak("may ask for the type of a counter", Remedy.TABLE)
    for place in purity.handlers():
        raise GraphBreak("may catch an error that a counter causes", Remedy.TABLE, place)


def _tracing_math(counters: Counters) -> contextlib.AbstractContextManager[None]:
    return redirecting_math(traced_math) if counters else contextlib.nullcontext()


def _exits(results: Sequence[Tensor], ownership: Ownership) -> set[Edge]:
    roots = [edge_of(tensor) for tensor in results if tensor.grad_fn is not None]
    return set(ownership.walk(roots)[1])


class _ForkedStep:
    """One extra step, forward and backward, on detached inputs."""

    def __init__(
        self,
        block: Block,
        state: Nest,
        xs: Sequence[Tensor],
        counters: Counters,
        real: Tracer,
        proxies: dict[int, Tensor],
    ) -> None:
        self._block, self._counters = block, counters
        self._state, self._table = state.tensors, dict(proxies)
        self._proxies = ProxyMode(self._table)
        self._count = len(state.tensors)
        given = [*state.tensors, *(block.axis.split(x)[0] for x in xs)]
        # These are aliases and not copies, because strides decide whether `reshape` makes a view
        # and where random numbers land.
        self._leaves = [resolved(t.detach()).requires_grad_(t.requires_grad) for t in given]
        self._inputs = list(map(alias, self._leaves))
        self.tracer = Tracer(real)
        self._refs = [self.tracer.ref(tensor) for tensor in self._inputs]
        self._made: list[Tensor] = []  # The cotangents and masks.
        self._grads: dict[Ref, Ref] = {}
        self._masks: dict[Node, Input] = {}
        self._functions: dict[Node, FunctionMask] = {}
        self._outputs: list[Output] = []

    def captured(self) -> dict[Ref, Tensor]:
        made = (*self._made, *self._counters.formulas.feeds.values())
        ours = {*self._refs, *map(self.tracer.ref, made)}
        return {ref: tensor for ref, tensor in self.tracer.outside.items() if ref not in ours}

    def forward(self, step: int, staying: Sequence[int]) -> tuple[set[Edge], Structure]:
        """Returns the edges that leave the step's graph, and the structure of the next state.

        The body gets the `staying` state tensors themselves, since it may know them by identity.
        """
        given = self._inputs[: self._count]
        for index in staying:
            self._table[id(self._state[index])], given[index] = given[index], self._state[index]
        block, counters, ownership = self._block, self._counters, Ownership.from_now()
        gradients = TracedGradients(self._inputs[: self._count])
        with self._proxies.active(), watching_gradients(gradients.note):
            carry = counters.structure.build(given)
            x = block.x_structure.build(self._inputs[self._count :])
            carry, y = block.step_fn(carry, x if counters.item is None else counters.item)
            ys = block.stacker.leaves(y, step)
        state = flatten(carry)
        self._results: list[Tensor] = self._proxies.swap([*state.tensors, *ys])
        self._outputs = [Output(self.tracer.ref(tensor)) for tensor in self._results]
        with self.tracer.paused():
            gradients.check(self._results[: len(state.tensors)])
        if self.tracer.gathered.misses_a_write:
            self.tracer.breaks.append(GraphBreak(MISSES_A_WRITE, Remedy.CLONE))
        return _exits(self._results, ownership), state.structure

    def backward(self, purity: PurityCheck) -> None:
        tracer = self.tracer
        tracer.in_backward, written = True, len(tracer.written)
        targets = {ref: leaf for ref, leaf in zip(self._refs, self._leaves) if leaf.requires_grad}
        targets.update(
            {ref: t for ref, t in self.captured().items() if t.requires_grad and t.is_leaf}
        )
        ends = {id(leaf): ref for ref, leaf in targets.items()}
        indices = [index for index, result in enumerate(self._results) if result.requires_grad]
        with tracer.paused():
            roots = [self._results[index].view_as(self._results[index]) for index in indices]
            cotangents = [TensorSpec.dense(root).empty().zero_() for root in roots]
            graphs = [Ownership().walk([edge_of(root)])[0] for root in roots]
            masks = self._add_masks(roots, graphs)
            self._check_saved({node for nodes in graphs for node in nodes})
        inputs = list(map(self._input, cotangents))
        self._masks = {node: self._input(mask) for node, mask in masks.items()}
        # A backward that is given None for one output may take a branch that is not traced here.
        several = any(len(gradient_shapes(node)) > 1 for node in self._functions)
        if several and purity.mentions("set_materialize_grads"):
            raise GraphBreak("calls a Function of several results that does not materialise grads")
        python = backward_roots(self._functions)
        refuse_side_effects(self._functions)
        before = list(contents_under(python))
        # Only Python Functions run the user's code in backward, and watching is slow.
        with purity.calls(OPAQUE_CALL) if self._functions else contextlib.nullcontext():
            grads = backpropagate(roots, cotangents, list(targets.values()))
        for change in changes(before):
            raise purity.as_break(change)
        self._backward_values = BackwardValues(python, purity.latest if python else {})
        for index, cotangent, nodes in zip(indices, inputs, graphs):
            leaves = (
                getattr(node, "variable", None)
                for node in receivers(nodes[0], nodes, self._functions)
            )
            reaches = {ends[id(leaf)] for leaf in leaves if id(leaf) in ends}
            reaches.update(self._masks[node].ref for node in nodes if node in masks)
            self._outputs[index] = Output(
                self._outputs[index].ref, cotangent, tuple(sorted(reaches))
            )
        self._grads = {
            ref: tracer.ref(grad) for ref, grad in zip(targets, grads) if grad is not None
        }
        if len(tracer.written) != written:
            raise GraphBreak("updates a tensor or checks its values in backward")

    def _check_saved(self, nodes: set[Node]) -> None:
        """Refuses a saved tensor that is overwritten: a kernel would keep each step's value."""
        written = {
            t.untyped_storage() for r, t in self.captured().items() if r in self.tracer.written
        }
        for node in nodes if written else ():
            saved = () if has_statistics(node.name()) else saved_tensors(node)
            if any(tensor.untyped_storage() in written for tensor in saved):
                raise GraphBreak(
                    "updates in place a captured tensor that its backward reads",
                    Remedy.OUT_OF_PLACE,
                )

    def _add_masks(self, roots: list[Tensor], graphs: list[list[Node]]) -> dict[Node, Tensor]:
        """Gives a mask to each node that may add a gradient of its own. See `FunctionMask`."""
        masks: dict[Node, Tensor] = {}
        for root, nodes in zip(roots, graphs):
            for node in nodes:
                if node in masks or (function := function_of(node)) is None:
                    continue
                if function is AddLoss:
                    masks[node] = node.cotangent = torch.ones_like(node.cotangent)
                else:
                    self._functions[node] = FunctionMask(node, root.device)
                    masks[node] = self._functions[node].mask
        return masks

    def _input(self, tensor: Tensor) -> Input:
        self._made.append(tensor)
        return Input(self.tracer.ref(tensor), TensorSpec.of(tensor))

    def result(
        self, state: Nest, originals: dict[int, Tensor], left_results: list[GraphBreak]
    ) -> tuple[Program, Binding]:
        tracer, count, outputs = self.tracer, self._count, self._outputs

        def entry(ref: Ref) -> Input:
            # The runner makes copies of all but the large constants, and copies may be dense.
            tensor = tracer.outside[ref]
            is_copied = ref in self._refs or ref in tracer.written or tensor.nbytes <= SMALL
            spec = TensorSpec.dense(tensor) if is_copied else TensorSpec.of(tensor)
            return Input(ref, spec, self._grads.get(ref))

        captured = {ref: originals.get(id(t), t) for ref, t in self.captured().items()}
        if any(tensor.is_neg() or tensor.is_conj() for tensor in captured.values()):
            raise GraphBreak("captures a lazily conjugated tensor", Remedy.CLONE)
        buffers = [ref for ref in captured if ref in tracer.written]
        constants = [ref for ref in captured if ref not in tracer.written]
        stays = [i for i in range(count) if outputs[i].ref == self._refs[i]]
        invariant = [i for i in stays if self._refs[i] not in tracer.written]
        carried = [i for i in range(count) if i not in invariant]
        self._check_writes(state, captured, stays)
        # The cotangent of a loop-invariant tensor bypasses the kernels, so it is always zero here.
        unused = [outputs[i].cotangent for i in invariant]
        feeds = list(map(tracer.ref, self._counters.formulas.feeds.values()))
        program = Program(
            tracer.calls,
            carried=[entry(ref) for ref in (*(self._refs[i] for i in carried), *buffers)],
            xs=[entry(ref) for ref in (*self._refs[count:], *feeds)],
            shared=[entry(ref) for ref in (*(self._refs[i] for i in invariant), *constants)],
            noise=[Input(draw.ref, draw.spec) for draw in tracer.draws],
            masks=[*self._masks.values(), *(given for given in unused if given is not None)],
            following=[*(outputs[i] for i in carried), *map(Output, buffers)],
            ys=outputs[count:],
        )
        return program, Binding(
            carried,
            invariant,
            [i for i in stays if i not in invariant],
            [(captured[ref], tracer.written[ref]) for ref in buffers],
            [captured[ref] for ref in constants],
            tracer.draws,
            tracer.opaques,
            tracer.generators,
            tracer.passed,
            self._counters,
            self._backward_values,
            left_results,
        )

    def _check_writes(self, state: Nest, captured: dict[Ref, Tensor], stays: list[int]) -> None:
        real: dict[Ref, Any] = {**dict(zip(self._refs, state.tensors)), **captured}
        storages = [tensor.untyped_storage() for tensor in real.values()]
        moved = {self._results[i].untyped_storage() for i in range(self._count) if i not in stays}
        for ref in self.tracer.written:
            if ref not in real or (ref in captured and captured[ref].requires_grad):
                raise GraphBreak(_WRITES_AN_INPUT, Remedy.OUT_OF_PLACE)
            storage = real[ref].untyped_storage()
            if storages.count(storage) > 1 or storage in moved:
                raise GraphBreak(
                    "updates in place a tensor that it also holds under another name",
                    Remedy.OUT_OF_PLACE,
                )
