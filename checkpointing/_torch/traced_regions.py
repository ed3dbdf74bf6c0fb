"""A region inside code that Dynamo traces, where the compiler does the recomputing."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn

from .._errors import warn

_OPERATORS_IN_PLACE = frozenset(
    f"i{name}" for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
) | {"ixor", "imatmul", "ilshift", "irshift", "setitem", "__setitem__"}


def checkpoint_in_graph(fn: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    from torch._dynamo.comptime import comptime

    comptime(_check_the_finished_graph)
    return torch.utils.checkpoint.checkpoint(lambda: fn(*args, **kwargs), use_reentrant=False)


def _check_the_finished_graph(context: Any) -> None:
    output = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    if not any(getattr(f, "func", None) is _unmark for f in output.register_finalizer_fns):
        backend = getattr(output.compiler_fn, "__name__", "")
        output.add_graph_finalizer(functools.partial(_unmark, is_eager=backend == "eager"))


def _unmark(module: fx.GraphModule, *, is_eager: bool) -> None:
    """The compiler would recompute a region from an input that the graph has updated since.

    The eager backend would also repeat the region's own updates. Such a region keeps its tensors.
    """
    operators = torch.ops.higher_order
    inputs = {_storage(node) for node in module.graph.nodes if node.op == "placeholder"}
    written = set(_written(module)) & inputs - {None}
    for owner in [one for one in module.modules() if isinstance(one, fx.GraphModule)]:
        for node in owner.graph.nodes:
            if node.target is not operators.tag_activation_checkpoint:
                continue
            region = getattr(owner, node.args[0].target)
            given = {_storage(one) for one in node.all_input_nodes} - {None}
            if _depends_on(region, written) or (is_eager and given & set(_written(region))):
                node.target, node.kwargs = operators.wrap, {}
                owner.recompile()
                warn(
                    "a checkpoint inside torch.compile saves no memory, because it uses a tensor "
                    "that the compiled code updates in place. Compile the function itself "
                    "instead, as in checkpoint(torch.compile(fn))."
                )


def _storage(node: Any) -> Any:
    value = node.meta.get("example_value") if isinstance(node, fx.Node) else None
    has_one = isinstance(value, Tensor) and torch._C._has_storage(value)
    return value.untyped_storage()._cdata if has_one else None  # type: ignore[union-attr]


def _name(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _statistics(node: fx.Node) -> list[Any]:
    """The running statistics that a normalisation updates. Its result does not depend on them."""
    flag = {"batch_norm": "training", "instance_norm": "use_input_stats"}.get(_name(node))
    if flag is None or not (node.args[5] if len(node.args) > 5 else node.kwargs.get(flag)):
        return []
    return [*node.args[1:3]] if node.target is not torch.batch_norm else [*node.args[3:5]]


def _written(module: nn.Module) -> Iterator[Any]:
    for owner in [one for one in module.modules() if isinstance(one, fx.GraphModule)]:
        for node in owner.graph.nodes:
            if not node.op.startswith("call"):
                continue
            name, schema = _name(node).partition(".")[0], getattr(node.target, "_schema", None)
            is_in_place = name in _OPERATORS_IN_PLACE or (name[-1:] == "_" and name[-2:] != "__")
            is_in_place |= node.kwargs.get("inplace") is True
            targets = [*_statistics(node), node.kwargs.get("out"), *node.args[:is_in_place]]
            if getattr(schema, "is_mutable", False) or "triton_kernel_wrapper_mutation" in name:
                targets += node.all_input_nodes
            for target in targets:
                yield from map(_storage, target if isinstance(target, (list, tuple)) else [target])


def _depends_on(region: fx.GraphModule, storages: set[Any]) -> bool:
    """Whether its results, or anything that requires grad, may be computed from those storages."""
    affected = set(storages)
    nodes: set[fx.Node] = set()
    for node in region.graph.nodes:
        sources = [one for one in node.all_input_nodes if one not in _statistics(node)]
        if any(one in nodes or _storage(one) in affected for one in sources):
            value = node.meta.get("example_value")
            if node.op == "output" or getattr(value, "requires_grad", False):
                return True
            nodes.add(node)
            first = node.args[0] if _name(node) in _OPERATORS_IN_PLACE else node
            affected |= {_storage(first)} - {None}
    return False
