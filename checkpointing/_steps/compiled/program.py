"""One steady step and its vector-Jacobian product, as a listing that holds no tensor."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from ..._internals.graph import Edge, backpropagate, next_node_number, walk
from ..._replay.stand_ins import StandIns, stand_in
from ..._state import Nest, flatten
from ..eager import EagerSteps
from ..purity import PythonWatch, Untraceable, check_unchanged
from ..steady import dense_layout
from ..trace import Call, Draw, Layout, Ref, Trace


class Input(NamedTuple):
    ref: Ref
    layout: Layout
    grad: Ref | None = None


class Output(NamedTuple):
    ref: Ref
    cotangent: Input | None = None
    reaches: frozenset[Ref] = frozenset()  # the inputs and seeds that autograd gets to from here


@dataclass(frozen=True)
class Program:
    """`carried` are the state tensors that change, then the captured ones that are written to.

    `shared` are the state tensors that ride along, then the other captured ones. `seeds` are the
    cotangents of surrogate losses.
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
        self._leaves = [
            dense_layout(t).empty().copy_(t.detach()).requires_grad_(t.requires_grad) for t in given
        ]
        self._inputs = [leaf.clone() for leaf in self._leaves]  # which may be updated in place
        self.trace = Trace()
        self._refs = [self.trace.ref(tensor) for tensor in self._inputs]
        self._made: list[Tensor] = []  # cotangents and seeds
        self._grads: dict[Ref, Ref] = {}
        self._seeds: list[Input] = []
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
        roots, cotangents, seeds, python = [], [], {}, False
        for index, result in enumerate(self._results):
            if not result.requires_grad:
                continue
            with trace.paused():
                root = result.view_as(result)
                cotangents.append(dense_layout(result).empty().zero_())
            roots.append(root)
            nodes, _ = walk([root.grad_fn], 0, {None})
            children = [child for node in nodes for child, _ in node.next_functions]
            reached = {ends.get(id(getattr(child, "variable", None))) for child in children}
            for node in nodes:
                python |= isinstance(node, FunctionCtx)
                if isinstance(seed := getattr(node, "seed", None), Tensor):
                    if node not in seeds:
                        with trace.paused():
                            node.seed = torch.ones_like(seed)
                        seeds[node] = self._input(node.seed)
                    reached.add(seeds[node].ref)
            reaches = frozenset(ref for ref in reached if ref is not None)
            self._outputs[index] = Output(
                self._outputs[index].ref, self._input(cotangents[-1]), reaches
            )
        self._seeds = list(seeds.values())
        # Only Python Functions run the user's code in backward, and watching is slow.
        with watch.calls() if python else contextlib.nullcontext():
            grads = backpropagate(roots, cotangents, list(targets.values()))
        self._grads = {
            ref: trace.ref(grad) for ref, grad in zip(targets, grads) if grad is not None
        }
        if (len(trace.draws), len(trace.written)) != (draws, written):
            raise Untraceable("draws random numbers or updates a tensor in backward")

    def _input(self, tensor: Tensor) -> Input:
        self._made.append(tensor)
        return Input(self.trace.ref(tensor), Layout.of(tensor))

    def result(self, state: Nest, originals: dict[int, Tensor]) -> tuple[Program, Binding]:
        trace, count, outputs = self.trace, self._count, self._outputs

        def entry(ref: Ref) -> Input:
            return Input(ref, Layout.of(trace.outside[ref]), self._grads.get(ref))

        captured = {ref: originals.get(id(t), t) for ref, t in self.captured().items()}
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
            seeds=self._seeds + [cotangent for cotangent in unused if cotangent is not None],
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
