"""Turns a program into FX graphs: several steps forward, and the same steps backward."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, fx

from .._operators import describe, flat_results
from .._torch.compiler import batch_norm_that_declares_its_updates, functional_graph
from .._torch.objects import schema_of
from . import opaque
from .halves import Halves
from .program import Input, Program
from .rules import RULES
from .specs import Ref, aten, conform, map_nested

Env = dict[fx.Node, Any]

_UNSIGNED = (aten.index_select, aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_)


def cotangents_of(program: Program) -> list[Input]:
    return [o.cotangent for o in (*program.following, *program.ys) if o.cotangent is not None]


def differentiable(inputs: Iterable[Input]) -> list[Input]:
    return [entry for entry in inputs if entry.grad is not None]


def _never_given(program: Program) -> list[Input]:
    """The cotangents of state tensors that the next step ignores, and that are always zero."""
    pairs = zip(program.carried, program.following)
    return [output.cotangent for entry, output in pairs if output.cotangent and not entry.grad]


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


class Step:
    """A program as one functional graph, which can be evaluated in two halves."""

    def __init__(self, program: Program) -> None:
        self.program = program
        primals = [*program.carried, *program.xs, *program.shared, *program.noise]
        cotangent_inputs = [*cotangents_of(program), *program.masks]
        self._inputs = primals + cotangent_inputs
        self._values = [output.ref for output in (*program.following, *program.ys)]
        self._sources = differentiable(primals)
        module = functional_graph(
            self._execute, [entry.spec for entry in self._inputs], True, RULES
        )
        nodes = list(module.graph.nodes)
        self._module, self.size = module, len(nodes)
        self._holders = dict(zip((entry.ref for entry in self._inputs), nodes))
        self._results: Sequence[fx.Node] = nodes[-1].args[0]
        late = {self._holders[entry.ref] for entry in cotangent_inputs}
        body = nodes[len(self._inputs) : -1]
        for node in body:
            if late.intersection(node.all_input_nodes):
                late.add(node)
        self._halves = [n for n in body if n not in late], [n for n in body if n in late]
        self.grads = {e.ref: n for e, n in zip(self._sources, self._results[len(self._values) :])}

    def _execute(self, *tensors: Tensor) -> list[Tensor]:
        env: dict[Any, Tensor] = {entry.ref: t for entry, t in zip(self._inputs, tensors)}
        for entry in (*self.program.carried, *cotangents_of(self.program)):
            env[entry.ref] = env[entry.ref].clone()  # The step may update it in place.

        def look_up(item: Any) -> Any:
            return env[item] if isinstance(item, Ref) else item

        for op, args, kwargs, refs in self.program.calls:
            result = _call(op, map_nested(look_up, args), map_nested(look_up, kwargs))
            env.update(zip(refs, flat_results(result)))
        return [env[ref] for ref in (*self._values, *(entry.grad for entry in self._sources))]

    def forward(self, given: dict[Ref, Tensor]) -> tuple[Env, list[Tensor]]:
        env = self._evaluate(self._halves[0], {}, given)
        return env, [env[node] for node in self._results[: len(self._values)]]

    def backward(self, env: Env, given: dict[Ref, Tensor]) -> None:
        self._evaluate(self._halves[1], env, given)

    def _evaluate(self, nodes: list[fx.Node], env: Env, given: dict[Ref, Tensor]) -> Env:
        env.update({self._holders[ref]: tensor for ref, tensor in given.items()})
        for node in nodes:
            if node.op == "get_attr":
                env[node] = getattr(self._module, str(node.target))
            else:
                args, kwargs = fx.map_arg((node.args, node.kwargs), env.__getitem__)
                env[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return env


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


class Unrolled:
    """The joint graph of `count` consecutive steps.

    `forward` takes the carried tensors, the stacked xs, the shared tensors and each step's noise.
    It returns the carried tensors, the stacked ys, and what `backward` needs beside those inputs.
    """

    def __init__(self, step: Step, count: int) -> None:
        self._step, self.count = step, count
        program = step.program
        self.primals = [entry.spec for entry in program.carried]
        self.primals += [entry.spec.stacked(count) for entry in program.xs]
        self.primals += [entry.spec for entry in (*program.shared, *program.noise * count)]
        self.cotangent_inputs = [o.cotangent.spec for o in program.following if o.cotangent]
        self.cotangent_inputs += [
            o.cotangent.spec.stacked(count) for o in program.ys if o.cotangent
        ]
        self.cotangent_inputs += [entry.spec for entry in program.masks * count]
        self.cotangent_inputs += [entry.spec for entry in _never_given(program)]
        self.results = len(program.following) + len(program.ys)
        joint = functional_graph(self._execute, self.primals + self.cotangent_inputs, False, {})
        self.halves = Halves(joint, len(self.primals), self.results)

    def _execute(self, *tensors: Tensor) -> list[Tensor]:
        step, program, rest = self._step, self._step.program, iter(tensors)

        def take(entries: Sequence[Input]) -> dict[Ref, Tensor]:
            return {entry.ref: next(rest) for entry in entries}

        carried, xs, shared = take(program.carried), take(program.xs), take(program.shared)
        envs, ys = [], []
        for index in range(self.count):
            x = {ref: window[index] for ref, window in xs.items()}
            env, values = step.forward({**carried, **x, **shared, **take(program.noise)})
            carried = {e.ref: conform(v, e.spec) for e, v in zip(program.carried, values)}
            envs.append(env)
            ys.append(values[len(carried) :])
        outputs = [*(t.clone() for t in carried.values()), *map(torch.stack, zip(*ys))]

        cotangents = take([o.cotangent for o in program.following if o.cotangent])
        windows = take([o.cotangent for o in program.ys if o.cotangent])
        masks = [take(program.masks) for _ in range(self.count)]
        nothing = take(_never_given(program))
        for index in reversed(range(self.count)):
            y = {ref: window[index] for ref, window in windows.items()}
            step.backward(envs[index], {**cotangents, **y, **masks[index]})
            cotangents = {
                o.cotangent.ref: nothing[o.cotangent.ref]
                if e.grad is None
                else conform(envs[index][step.grads[e.ref]], o.cotangent.spec)
                for e, o in zip(program.carried, program.following)
                if o.cotangent
            }
        outputs += [envs[0][step.grads[e.ref]] for e in differentiable(program.carried)]
        for entry in differentiable(program.xs):
            outputs.append(torch.stack([env[step.grads[entry.ref]] for env in envs]))
        return outputs + [_total(step.grads[e.ref], envs) for e in differentiable(program.shared)]


def _one_scatter(node: fx.Node, envs: list[Env]) -> Tensor | None:
    """Each step's gradient of `table[t]` is as large as the table. One tensor can take them all."""
    zeros, indices, values, *accumulate = cast(Any, node.args)
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    is_zeros = zeros.target is aten.full.default and zeros.args[1] == 0
    if not (is_zeros and accumulate == [True] and len(dims) == 1):
        return None
    index, like = indices[dims[0]], envs[0]
    shape = list(like[zeros].shape)
    shape[dims[0]] = like[index].numel()
    if like[index].dim() != 1 or list(like[values].shape) != shape:
        return None
    joined = [None] * dims[0] + [torch.cat([env[index] for env in envs])]
    return aten.index_put(like[zeros], joined, torch.cat([e[values] for e in envs], dims[0]), True)


def _total(node: fx.Node, envs: list[Env]) -> Tensor:
    """The sum of `node` over the steps. A sum of matrix products becomes one longer product."""
    first = envs[0][node]
    if len(envs) == 1:
        return first
    operands = node.all_input_nodes
    if node.target is aten.permute.default or node.target is aten.clone.default:
        return node.target(_total(operands[0], envs), *node.args[1:], **node.kwargs)
    if node.target is aten.add.Tensor and len(operands) == 2 and not node.kwargs:
        return _total(operands[0], envs) + _total(operands[1], envs)
    if node.target is aten.mm.default:
        left, right = ([env[operand] for env in envs] for operand in (operands[0], operands[-1]))
        if left[0].numel() + right[0].numel() <= 2 * first.numel():  # Otherwise copying costs more.
            return torch.cat([matrix.t() for matrix in left]).t() @ torch.cat(right)
    if node.target is aten.index_put.default and (merged := _one_scatter(node, envs)) is not None:
        return merged
    wide = torch.promote_types(first.dtype, torch.float32)
    return functools.reduce(operator.add, (env[node].to(wide) for env in envs)).to(first.dtype)
