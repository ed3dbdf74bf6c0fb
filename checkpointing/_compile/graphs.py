"""Turns a program into one FX graph of a step and its backward, and takes parts out of graphs."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from .._operators import describe, flat_results
from .._torch.compiler import batch_norm_that_declares_its_updates, functional_graph, operator_graph
from .._torch.objects import schema_of
from . import opaque
from .program import Input, Program
from .rules import RULES
from .specs import Ref, aten, conform, map_nested

_UNSIGNED = (aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_)


def primals_of(program: Program) -> list[Input]:
    return [*program.carried, *program.xs, *program.noise, *program.shared]


def cotangents_of(program: Program) -> list[Input]:
    outputs = (*program.following, *program.ys)
    return [*(o.cotangent for o in outputs if o.cotangent is not None), *program.masks]


def _execute(program: Program, copies: bool, *tensors: Tensor) -> list[Tensor]:
    """Runs the operators of an eager step and of its backward, on primals and then cotangents.

    Returns the next carried tensors, the ys, and the gradient of each primal that gets one.
    """
    primals, cotangents = primals_of(program), cotangents_of(program)
    env: dict[Any, Tensor] = {entry.ref: t for entry, t in zip(primals + cotangents, tensors)}
    for entry in (*program.carried, *cotangents) if copies else ():
        env[entry.ref] = env[entry.ref].clone()  # The step may update it in place.

    def look_up(item: Any) -> Any:
        return env[item] if isinstance(item, Ref) else item

    for op, args, kwargs, refs in program.calls:
        env.update(zip(refs, flat_results(_call(op, *map_nested(look_up, (args, kwargs))))))
    # What one step hands to the next must have the layout that the next step was traced with.
    pairs = list(zip(program.carried, program.following))
    layouts = {entry.ref: output.cotangent.spec for entry, output in pairs if output.cotangent}
    return [
        *(conform(env[output.ref], entry.spec) for entry, output in pairs),
        *(env[output.ref].contiguous() for output in program.ys),
        *(
            conform(env[entry.grad], layouts.get(entry.ref, entry.spec))
            if entry not in program.shared
            else env[entry.grad]
            for entry in primals
            if entry.grad is not None
        ),
    ]


def joint_graph(program: Program, *, as_eager: bool = False) -> fx.GraphModule:
    """With `as_eager`, it may update the carried tensors and the cotangents in place."""
    specs = [entry.spec for entry in primals_of(program) + cotangents_of(program)]
    step = functools.partial(_execute, program, not as_eager)
    return operator_graph(step, specs, {}) if as_eager else functional_graph(step, specs, RULES)


def _call(op: Any, args: Any, kwargs: Any) -> Any:
    family = getattr(op, "overloadpacket", None)
    # Batch norm's usual operators do not declare that they update the running statistics.
    if family is not None and describe(op).statistics and _updates_silently(op, args, kwargs):
        results = batch_norm_that_declares_its_updates(*args)
        # The last result stands for cuDNN's reserve buffer, which this operator does not use.
        return (*results, args[0].new_empty(0, dtype=torch.uint8))
    if op is aten._is_all_true.default:
        return args[0].all()
    # These refuse a negative index, which their kernels would count from the end.
    if family in _UNSIGNED and args[0].dim():
        tensor, dim, index, *rest = args
        args = (tensor, dim, index.masked_fill(index < 0, tensor.shape[dim]), *rest)
    return op(*args, **kwargs)


def _updates_silently(op: Any, args: Any, kwargs: Any) -> bool:
    return not schema_of(op).is_mutable and bool(list(describe(op).written_tensors(args, kwargs)))


def inputs_of(module: fx.GraphModule) -> list[fx.Node]:
    return list(module.graph.find_nodes(op="placeholder"))


def outputs_of(module: fx.GraphModule) -> list[fx.Node]:
    outputs: Any = module.graph.output_node().args[0]
    return list(outputs)


def needed(outputs: Iterable[fx.Node], is_given: Callable[[fx.Node], bool]) -> set[fx.Node]:
    """Those nodes, and all that they are computed from, as far back as the given ones."""
    found, pending = set[fx.Node](), list(outputs)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if is_given(node) else node.all_input_nodes
    return found


def loop_invariant(module: fx.GraphModule, shared: Collection[fx.Node]) -> set[fx.Node]:
    """The `shared` inputs, and the nodes that are computed from them and from no other input."""
    invariant, changing = set(shared), set(inputs_of(module)).difference(shared)
    for node in module.graph.nodes:
        if node.target is opaque.OPERATOR or changing.intersection(node.all_input_nodes):
            changing.add(node)
        elif invariant.intersection(node.all_input_nodes):
            invariant.add(node)
    return invariant


def extract(
    module: fx.GraphModule,
    inputs: Sequence[fx.Node],
    outputs: Sequence[fx.Node],
    constants: dict[fx.Node, int] | None = None,
) -> fx.GraphModule:
    """The graph from `inputs` to `outputs`. Each of `constants` is filled with its number."""
    graph, constants = fx.Graph(), constants or {}
    copies = {node: graph.placeholder(node.name) for node in inputs}
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    wanted = needed(outputs, {*inputs, *constants}.__contains__)
    for node in module.graph.nodes:
        if node in wanted and node in constants:
            like = node.meta["val"]
            options = {"dtype": like.dtype, "device": like.device}
            arguments = (list(like.shape), constants[node])
            copies[node] = graph.call_function(aten.full.default, arguments, options)
            copies[node].meta = {"val": like}
        elif node in wanted and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(module, graph)


def batchable(graph: fx.GraphModule) -> Callable[..., Sequence[Tensor]]:
    """`graph`, unfused, for inputs under `vmap`, whose strides are not those of the trace."""
    return lambda *inputs: _Reshaping(graph).run(*inputs)


class _Reshaping(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target in (aten.alias.default, aten.detach.default):
            return args[0]
        if target is opaque.OPERATOR:
            return opaque.call_batched(*args)
        views = aten.view.default, aten._unsafe_view.default
        return (torch.reshape if target in views else target)(*args, **kwargs)
