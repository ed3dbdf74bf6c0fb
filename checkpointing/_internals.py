"""Every call into what PyTorch and CPython keep private. Each has a test of its own."""

import contextlib
import ctypes
import functools
import random
import re
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Node = Any  # C++ nodes and the contexts of Python Functions share no base class
Edge = tuple[Node, int]

AccumulateGrad: Any = torch._C._functions.AccumulateGrad  # type: ignore[attr-defined]


def next_node_number() -> int:
    """The number that this thread's next autograd node gets. Threads count separately."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Node) -> int:
    return node._sequence_nr()


def is_node_of(node: Node, function: type) -> bool:
    """Whether that Python Function made `node`."""
    return getattr(node, "_forward_cls", None) is function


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


def accumulation_hooks(leaf: Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of what `leaf.register_post_accumulate_grad_hook` has been given."""
    return leaf._post_accumulate_grad_hooks or {}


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


class _ModuleWatchers(threading.local):
    callbacks: tuple[Callable[[nn.Module], None], ...] = ()


_watchers = _ModuleWatchers()
_watches: list[None] = []
_watching = threading.Lock()
# Dynamo guards on the keys of the global hooks, so a new key for each loop would compile again.
_HOOK_KEY = -1
# It warns that a global hook fires twice for a compiled module, which does not harm this one.
_QUIET = ("ignore", re.compile(r"Using `torch.compile\(module\)` when there"), UserWarning, None, 0)


def _before_module_call(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling():
        for callback in _watchers.callbacks:
            callback(module)


@contextlib.contextmanager
def watching_module_calls(callback: Callable[[nn.Module], None]) -> Iterator[None]:
    """Shows `callback` each module that this thread calls outside compiled code, before it runs."""
    hooks, outer = nn.modules.module._global_forward_pre_hooks, _watchers.callbacks
    # Not `catch_warnings`, which is unsafe across threads and makes shown warnings show again.
    filters: Any = warnings.filters
    with _watching:
        _watches.append(None)
        hooks[_HOOK_KEY] = _before_module_call
        filters.insert(0, _QUIET)
    try:
        _watchers.callbacks = (*outer, callback)
        yield
    finally:
        _watchers.callbacks = outer
        with _watching:
            _watches.pop()
            if not _watches:
                hooks.pop(_HOOK_KEY, None)
            if _QUIET in filters:
                filters.remove(_QUIET)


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


GradientWatcher = Callable[[Sequence[Any], Sequence[Tensor], Sequence[Any], bool], None]


class _GradientWatchers(threading.local):
    callbacks: tuple[GradientWatcher, ...] = ()


_gradient_watchers = _GradientWatchers()
_engine_runners: list[Callable[..., Any]] = []  # the first is the one that was replaced


def _run_watched_backward(*args: Any, **kwargs: Any) -> Any:
    if len(args) >= 5:
        roots, cotangents, _, create_graph, targets = args[:5]
        for callback in _gradient_watchers.callbacks:
            callback(roots, cotangents, targets, create_graph)
    return torch.autograd.graph._engine_run_backward(*args, **kwargs)


@contextlib.contextmanager
def watching_gradients(callback: GradientWatcher) -> Iterator[None]:
    """Shows `callback` the roots, cotangents, targets and `create_graph` of this thread's calls to
    `autograd.grad` and `backward`, before they run. A function mode would slow every operation.
    """
    autograd: Any = torch.autograd
    outer = _gradient_watchers.callbacks
    with _intercepting:
        _engine_runners.append(autograd._engine_run_backward)
        autograd._engine_run_backward = _run_watched_backward
    try:
        _gradient_watchers.callbacks = (*outer, callback)
        yield
    finally:
        _gradient_watchers.callbacks = outer
        with _intercepting:
            autograd._engine_run_backward = _engine_runners.pop()


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return _disable_current_modes()


def operator_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, tuple[Any, bool]]:
    """Each argument that `op` is given, by name, and whether `op` declares that it writes to it."""
    declared = op._schema.arguments
    given = {**{argument.name: value for argument, value in zip(declared, args)}, **kwargs}
    return {a.name: (given[a.name], a.is_write) for a in declared if a.name in given}


def global_module_hooks() -> list[Callable[..., Any]]:
    tables = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [hook for table in tables for hook in list(table.values())]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In as few launches as the device allows."""
    torch._foreach_copy_(targets, sources)


def batch_norm_that_declares_its_updates(*args: Any) -> tuple[Tensor, ...]:
    return torch.ops.aten._native_batch_norm_legit.default(*args)


def functional_graph(
    fn: Callable[..., Any], layouts: Sequence[Any], mutates: bool, rules: dict[Any, Any]
) -> Any:
    """The FX graph of `fn` on tensors of those layouts, in Inductor's operators, none in place."""
    from torch._functorch.compile_utils import fx_graph_cse
    from torch._inductor.decomposition import select_decomp_table
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
    from torch.fx.experimental.proxy_tensor import make_fx

    if mutates:
        fn = dispatch_functionalize(fn, FunctionalTensorMode())
    with FakeTensorMode(allow_non_fake_inputs=True):
        inputs = [layout.empty() for layout in layouts]
        module = make_fx(lambda *tensors: fn(*tensors), {**select_decomp_table(), **rules})(*inputs)
    module.graph.eliminate_dead_code()
    return torch.fx.GraphModule(module, fx_graph_cse(module.graph))


def worth_saving(joint: Any, primals: int, results: int) -> list[Any]:
    """The nodes of a forward-and-backward graph that backward should be given, not recompute."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    graph = torch.fx.Graph()
    copies = {  # the partitioner tells inputs apart by these names
        node: graph.placeholder(f"primals_{i}" if i < primals else f"tangents_{i}")
        for i, node in enumerate(joint.graph.find_nodes(op="placeholder"))
    }
    for node, twin in copies.items():
        twin.meta = dict(node.meta)
    graph.output(graph.graph_copy(joint.graph, copies))
    originals = {twin.name: node for node, twin in copies.items()}
    forward, _ = min_cut_rematerialization_partition(
        torch.fx.GraphModule(joint, graph), None, num_fwd_outputs=results
    )
    outputs: Any = forward.graph.output_node().args[0]
    return [originals[node.name] for node in outputs[results:]]


def inductor_kernel(module: Any, options: dict[str, Any]) -> Callable[..., Sequence[Tensor]]:
    """Compiles an FX graph for inputs with the shapes and strides that it was traced with."""
    import copy

    import torch._inductor
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    likes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    fresh = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in fresh.graph.nodes:
        node.meta = {}
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with mode:
        inputs: list[Any] = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in likes
        ]
    with torch._guards.tracing(torch._guards.TracingContext(mode)):
        return torch._inductor.compile(fresh, inputs, options)
