"""Every call into what PyTorch and CPython keep private. Each has a test of its own."""

import contextlib
import ctypes
import functools
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

Node = Any  # C++ nodes and the contexts of Python Functions share no base class
Edge = tuple[Node, int]

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def next_node_number() -> int:
    """The number that this thread's next autograd node gets. Threads count separately."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def walk(roots: list[Node], first: int, seen: set[Node]) -> tuple[list[Node], list[Edge]]:
    """The nodes under `roots` that this thread made since number `first`, and the edges out.

    Nodes in `seen` are not entered; the others are added to it. Here, because this is the
    package's hottest loop and cannot afford a call to `node_number`.
    """
    last, nodes, exits = next_node_number(), list(roots), []
    for node in nodes:
        for edge in node.next_functions:
            child = edge[0]
            if child not in seen:
                if first <= child._sequence_nr() < last:
                    seen.add(child)
                    nodes.append(child)
                else:
                    exits.append(edge)
    return nodes, exits


def gradient_shapes(node: Node) -> list[tuple[Sequence[int], torch.dtype]]:
    """The shape and type of each gradient that `node` takes."""
    return [(slot.shape, slot.dtype) for slot in node._input_metadata]


@functools.cache
def _saved_names(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_tensors(node: Node) -> Iterator[Tensor]:
    """What `node` keeps for its backward. Runs no unpack hook and checks no version."""
    for name in _saved_names(type(node)):  # type: ignore[arg-type]
        try:
            slots = getattr(node, name)
        except RuntimeError:  # a backward inside the body has freed them
            continue
        for slot in slots if isinstance(slots, tuple) else (slots,):
            if slot is not None and isinstance(data := slot.data, Tensor):
                yield data
    yield from (v for v in getattr(node, "__dict__", {}).values() if isinstance(v, Tensor))


def backpropagate(
    roots: Sequence[Tensor | GradientEdge],
    cotangents: Sequence[Tensor],
    targets: Sequence[Tensor | GradientEdge],
    *,
    create_graph: bool = False,
) -> Sequence[Tensor | None]:
    """`autograd.grad(allow_unused=True)` without its argument checks, which import SymPy."""
    if not roots or not targets:
        return [None] * len(targets)
    return torch.autograd.graph._engine_run_backward(
        tuple(roots),
        tuple(cotangents),
        create_graph,
        create_graph,
        tuple(targets),
        True,
        accumulate_grad=False,
    )


def is_wanted(node: Node | None) -> bool:
    """Whether the running backward has a use for a gradient sent to `node`."""
    try:
        return node is not None and torch._C._will_engine_execute_node(node)
    except RuntimeError:  # raised for just those leaves that `autograd.grad` was asked for
        return True


def retains_graph() -> bool:
    """Whether the running backward was given `retain_graph=True`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of what `tensor.register_hook` has been given."""
    return tensor._backward_hooks or {}


def version(tensor: Tensor) -> int:
    """How often `tensor` has been updated in place. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def set_version(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def module_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The live tables of a module's own parameters, buffers and children."""
    return module._parameters, module._buffers, module._modules


def active_transform() -> str | None:
    """The kind of transform, other than reverse-mode autograd, that the caller runs under."""
    if torch._C._are_functorch_transforms_active():
        return "a torch.func transform"
    return "forward-mode differentiation" if torch.autograd.forward_ad._current_level >= 0 else None


def raw_state(generator: random.Random) -> bytes:
    """Equal for equal `getstate()[1]`, and thirty times quicker."""
    header, size = object.__basicsize__, random.Random.__mro__[1].__basicsize__
    return ctypes.string_at(id(generator) + header, size - header)


def global_python_generator() -> random.Random:
    return random._inst


class _FunctionArguments(threading.local):
    rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]] | None = None


_arguments = _FunctionArguments()
_interceptors: list[None] = []
_intercepting = threading.Lock()


def _apply(cls: Any, *args: Any, **kwargs: Any) -> Any:
    if _arguments.rewrite is not None:
        args = _arguments.rewrite(args)
    return vars(torch._C._FunctionBase)["apply"].__get__(None, cls)(*args, **kwargs)


@contextlib.contextmanager
def rewriting_function_arguments(
    rewrite: Callable[[tuple[Any, ...]], tuple[Any, ...]],
) -> Iterator[None]:
    """Passes the arguments of every `Function.apply` on this thread through `rewrite`.

    This can go once `Function.apply` consults function modes.
    """
    base: Any = torch.autograd.function._SingleLevelFunction
    outer, _arguments.rewrite = _arguments.rewrite, rewrite
    with _intercepting:
        _interceptors.append(None)
        base.apply = classmethod(_apply)
    try:
        yield
    finally:
        _arguments.rewrite = outer
        with _intercepting:
            _interceptors.pop()
            if not _interceptors:
                del base.apply
