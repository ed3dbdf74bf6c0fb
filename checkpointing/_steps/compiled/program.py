"""One steady step and its vector-Jacobian product, as a listing that holds no tensor."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._internals.graph import (
    Edge,
    Node,
    backpropagate,
    function_of,
    gradient_shapes,
    next_node_number,
    saved_tensors,
    walk,
)
from ..._internals.objects import alias
from ..._replay.add_loss import AddLoss
from ..._replay.stand_ins import StandIns, stand_in
from ..._state import Nest, flatten
from ..._tensors import resolved
from ..eager import EagerSteps
from ..purity import PythonWatch, Untraceable, check_unchanged, contents_under
from ..trace import Call, Draw, Layout, Ref, Trace
from .gates import BackwardValues, Gate, backward_roots, fed


class Input(NamedTuple):
    ref: Ref
    layout: Layout
    grad: Ref | None = None


class Output(NamedTuple):
    ref: Ref
    cotangent: Input | None = None
    # The inputs and seeds that autograd gets to from here. Sorted: the listing is a cache key.
    reaches: tuple[Ref, ...] = ()


@dataclass(frozen=True)
class Program:
    """`carried` are the state tensors that change, then the captured ones that are written to.

    `shared` are the state tensors that ride along, then the other captured ones. `seeds` are the
    cotangents of surrogate losses, and the gates of custom Functions.
    """

    calls: list[Call]
    carried: list[Input]
    xs: list[Input]
    shared: list[Input]
    noise: list[Input]
    seeds: list[Input]
    following: list[Output]  # one for each of `carried`
    ys: list[Output]


class Binding(NamedTuple):
    """Where one loop's tensors go in a program."""

    moving: list[int]  # indices of state tensors
    riding: list[int]
    in_place: list[int]
    buffers: list[tuple[Tensor, bool]]  # and whether the version counter counts their update
    captured: list[Tensor]
    draws: list[Draw]
    backward_values: BackwardValues


def rehearse(
    eager: EagerSteps, state: Nest, xs: Sequence[Tensor], step: int, watch: PythonWatch
) -> tuple[Program, Binding]:
    # Twice: first to meet the captured tensors, then with stand-ins, whose gradients fire no hook.
    scouting = _Rehearsal(eager, state, xs, step, {})
    with scouting.trace.rehearsing():
        scouting.forward()
    originals = [t for t in scouting.captured().values() if t.requires_grad]
    stand_ins = {id(tensor): stand_in(tensor) for tensor in originals}
    exits = scouting.exits()
    del scouting
    known = None
    while known != watch.code_count:  # once more after meeting a custom Function's backward
        known, before = watch.code_count, watch.snapshot()
        rehearsal = _Rehearsal(eager, state, xs, step, stand_ins)
        with rehearsal.trace.rehearsing():
            rehearsal.forward()
            # An edge that both graphs have leads to a captured tensor that got no stand-in.
            if not exits.isdisjoint(rehearsal.exits()):
                raise Untraceable("hands a captured tensor to a Function that hides it")
            rehearsal.backward(watch)
        if watch.obstacle is not None:
            raise Untraceable(f"{watch.obstacle} in backward")
    check_unchanged(before, watch.snapshot())
    return rehearsal.result(state, {id(stand_ins[id(tensor)]): tensor for tensor in originals})


class _Rehearsal:
    def __init__(
        self,
        eager: EagerSteps,
        state: Nest,
        xs: Sequence[Tensor],
        step: int,
        stand_ins: dict[int, Tensor],
    ) -> None:
        self._eager, self._structure, self._step = eager, state.structure, step
        self._stand_ins = StandIns(stand_ins)
        self._count = len(state.tensors)
        given = [*state.tensors, *(eager.axis.split(x)[0] for x in xs)]
        # Not copies: strides decide whether `reshape` aliases, and where random numbers land.
        self._leaves = [resolved(t.detach()).requires_grad_(t.requires_grad) for t in given]
        self._inputs = list(map(alias, self._leaves))
        self.trace = Trace()
        self._refs = [self.trace.ref(tensor) for tensor in self._inputs]
        self._made: list[Tensor] = []  # cotangents and seeds
        self._grads: dict[Ref, Ref] = {}
        self._seeds: dict[Node, Input] = {}
        self._gates: dict[Node, Gate] = {}
        self._outputs: list[Output] = []

    def captured(self) -> dict[Ref, Tensor]:
        ours = {*self._refs, *map(self.trace.ref, self._made)}
        return {ref: tensor for ref, tensor in self.trace.outside.items() if ref not in ours}

    def forward(self) -> None:
        self._first_node = next_node_number()
        with self._stand_ins.active():
            carry = self._structure.build(self._inputs[: self._count])
            carry, ys = self._eager.call(carry, self._inputs[self._count :], self._step)
        self._results: list[Tensor] = self._stand_ins.swap([*flatten(carry).tensors, *ys])
        self._outputs = [Output(self.trace.ref(tensor)) for tensor in self._results]

    def exits(self) -> set[Edge]:
        roots = [tensor.grad_fn for tensor in self._results if tensor.grad_fn is not None]
        return set(walk(roots, self._first_node, {None})[1])

    def backward(self, watch: PythonWatch) -> None:
        trace = self.trace
        draws, written = len(trace.draws), len(trace.written)
        targets = {ref: leaf for ref, leaf in zip(self._refs, self._leaves) if leaf.requires_grad}
        targets.update(
            {ref: t for ref, t in self.captured().items() if t.requires_grad and t.is_leaf}
        )
        ends = {id(leaf): ref for ref, leaf in targets.items()}
        indices = [index for index, result in enumerate(self._results) if result.requires_grad]
        with trace.paused():
            roots = [self._results[index].view_as(self._results[index]) for index in indices]
            cotangents = [Layout.dense(root).empty().zero_() for root in roots]
            graphs = [walk([root.grad_fn], 0, {None})[0] for root in roots]
            seeds = self._plant_seeds(roots, graphs)
            self._check_saved({node for nodes in graphs for node in nodes})
        inputs = list(map(self._input, cotangents))
        self._seeds = {node: self._input(seed) for node, seed in seeds.items()}
        # A backward that is given None for one output may take a branch that is not traced here.
        several = any(len(gradient_shapes(node)) > 1 for node in self._gates)
        if several and watch.mentions("set_materialize_grads"):
            raise Untraceable("calls a Function of several results that does not materialise grads")
        python = backward_roots(self._gates)
        before = contents_under(python)
        # Only Python Functions run the user's code in backward, and watching is slow.
        with watch.calls() if self._gates else contextlib.nullcontext():
            grads = backpropagate(roots, cotangents, list(targets.values()))
        check_unchanged(before, contents_under(python))
        self._backward_values = BackwardValues(python, watch.latest if python else {})
        for index, cotangent, nodes in zip(indices, inputs, graphs):
            leaves = (getattr(node, "variable", None) for node in fed(nodes[0], nodes, self._gates))
            reaches = {ends[id(leaf)] for leaf in leaves if id(leaf) in ends}
            reaches.update(self._seeds[node].ref for node in nodes if node in seeds)
            self._outputs[index] = Output(
                self._outputs[index].ref, cotangent, tuple(sorted(reaches))
            )
        self._grads = {
            ref: trace.ref(grad) for ref, grad in zip(targets, grads) if grad is not None
        }
        if (len(trace.draws), len(trace.written)) != (draws, written):
            raise Untraceable("draws random numbers or updates a tensor in backward")

    def _check_saved(self, nodes: set[Node]) -> None:
        """Autograd would find there what the last step wrote, and a kernel each step's own."""
        written = {
            t.untyped_storage() for r, t in self.captured().items() if r in self.trace.written
        }
        for node in nodes if written else ():
            saved = () if "BatchNorm" in node.name() else saved_tensors(node)
            if any(tensor.untyped_storage() in written for tensor in saved):
                raise Untraceable("updates in place a captured tensor that its backward reads")

    def _plant_seeds(self, roots: list[Tensor], graphs: list[list[Node]]) -> dict[Node, Tensor]:
        """A tensor for each node that may add a gradient of its own, to be one where it runs."""
        seeds: dict[Node, Tensor] = {}
        for root, nodes in zip(roots, graphs):
            for node in nodes:
                if node in seeds or (function := function_of(node)) is None:
                    continue
                if function is AddLoss:
                    seeds[node] = node.seed = torch.ones_like(node.seed)
                else:
                    self._gates[node] = Gate(node, root.device)
                    seeds[node] = self._gates[node].seed
        return seeds

    def _input(self, tensor: Tensor) -> Input:
        self._made.append(tensor)
        return Input(self.trace.ref(tensor), Layout.of(tensor))

    def result(self, state: Nest, originals: dict[int, Tensor]) -> tuple[Program, Binding]:
        trace, count, outputs = self.trace, self._count, self._outputs

        def entry(ref: Ref) -> Input:
            layout = Layout.dense if ref in self._refs else Layout.of
            return Input(ref, layout(trace.outside[ref]), self._grads.get(ref))

        captured = {ref: originals.get(id(t), t) for ref, t in self.captured().items()}
        if any(tensor.is_neg() or tensor.is_conj() for tensor in captured.values()):
            raise Untraceable(
                "captures a lazily conjugated tensor (use resolve_conj on its source)"
            )
        buffers = [ref for ref in captured if ref in trace.written]
        constants = [ref for ref in captured if ref not in trace.written]
        stays = [i for i in range(count) if outputs[i].ref == self._refs[i]]
        riding = [i for i in stays if self._refs[i] not in trace.written]
        moving = [i for i in range(count) if i not in riding]
        self._check_writes(state, captured, stays)
        # A rider's own cotangent never enters the program.
        unused = [outputs[i].cotangent for i in riding]
        program = Program(
            trace.calls,
            carried=[entry(ref) for ref in (*(self._refs[i] for i in moving), *buffers)],
            xs=[entry(ref) for ref in self._refs[count:]],
            shared=[entry(ref) for ref in (*(self._refs[i] for i in riding), *constants)],
            noise=[Input(draw.ref, draw.layout) for draw in trace.draws],
            seeds=[*self._seeds.values(), *(given for given in unused if given is not None)],
            following=[*(outputs[i] for i in moving), *map(Output, buffers)],
            ys=outputs[count:],
        )
        return program, Binding(
            moving,
            riding,
            [i for i in stays if i not in riding],
            [(captured[ref], trace.written[ref]) for ref in buffers],
            [captured[ref] for ref in constants],
            trace.draws,
            self._backward_values,
        )

    def _check_writes(self, state: Nest, captured: dict[Ref, Tensor], stays: list[int]) -> None:
        real: dict[Ref, Any] = {**dict(zip(self._refs, state.tensors)), **captured}
        storages = [tensor.untyped_storage() for tensor in real.values()]
        returned = {output.ref for output in self._outputs[: self._count]}
        kept = {self._refs[index] for index in stays}
        for ref in self.trace.written:
            if ref not in real or (ref in captured and captured[ref].requires_grad):
                raise Untraceable("updates in place its x, or a captured tensor that requires grad")
            if storages.count(real[ref].untyped_storage()) > 1 or ref in returned - kept:
                raise Untraceable("updates in place a tensor that it also holds under another name")
