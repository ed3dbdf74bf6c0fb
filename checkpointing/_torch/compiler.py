"""Tracing to FX graphs, partitioning them, and Inductor. Each is imported when it is used."""

import concurrent.futures
import functools
import math
import sys
import types
from collections.abc import Callable, Collection, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from .launches import Launches, launches_of, with_products

F = TypeVar("F", bound=Callable[..., Any])
P = ParamSpec("P")
R = TypeVar("R")

_COMPILED_MODULES = ("torch._inductor", "torch._functorch._aot_autograd")


def is_compiled_frame(frame: types.FrameType) -> bool:
    """Whether that frame enters code that `torch.compile` has wrapped, or belongs to Inductor."""
    module = frame.f_globals.get("__name__") or ""
    return frame.f_code.co_name == "compile_wrapper" or module.startswith("torch._inductor")


def is_import_frame(frame: types.FrameType) -> bool:
    """Whether that frame is the one in which Python imports a module that it does not have yet."""
    return frame.f_code.co_name == "_find_and_load" and "importlib" in frame.f_globals["__name__"]


def is_operator(item: Any) -> bool:
    return isinstance(item, (torch._ops.OpOverload, torch._ops.OpOverloadPacket))


def is_operator_frame(frame: types.FrameType) -> bool:
    """Whether that frame calls an operator through `torch.ops`, as a custom one is called."""
    kinds = torch._ops.OpOverload, torch._ops.OpOverloadPacket
    return any(frame.f_code is kind.__call__.__code__ for kind in kinds)


def is_called_by_compiled_code() -> bool:
    """Whether one of the nearest Python callers is a graph from `torch.compile`, or its wrapper."""
    return "torch._dynamo" in sys.modules and _is_called_from(_COMPILED_MODULES)


def is_called_by_inductor() -> bool:
    return "torch._inductor.output_code" in sys.modules and _is_called_from(("torch._inductor",))


def _is_called_from(modules: tuple[str, ...]) -> bool:
    frame: Any = sys._getframe(2)
    for _ in range(6):
        if frame is None:
            return False
        if str(frame.f_globals.get("__name__")).startswith(modules):
            return True
        frame = frame.f_back
    return False


def updated_inputs_of_a_forward_graph(graph: Any) -> Collection[int] | None:
    """None for a backward graph, which reuses its inputs, and for a CUDA graph, its outputs."""
    options = graph.fx_kwargs
    return (
        None
        if options.get("is_backward") or options.get("cudagraphs")
        else graph.mutated_input_idxs
    )


def argument_checks() -> tuple[types.CodeType, ...]:
    """PyTorch's code that branches on a tensor's value only to raise an error."""
    base, loss = torch.distributions.Distribution, torch.nn.functional.gaussian_nll_loss
    return base.__init__.__code__, base._validate_sample.__code__, loss.__code__


def batch_norm_that_declares_its_updates(*args: Any) -> tuple[Tensor, ...]:
    return torch.ops.aten._native_batch_norm_legit.default(*args)


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    """PyTorch's own decomposition reads the value of an index that has no dimensions."""
    return tensor.reshape(-1)[index.reshape(-1)].reshape(index.shape)


def _decompositions() -> dict[Any, Any]:
    """Inductor's own, without `grid_sample`, which is several times faster in PyTorch's kernel."""
    # They read other modules of Inductor, and count on its entry to import them.
    import torch._inductor.compile_fx
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.lowering import lowerings, make_fallback

    table: dict[Any, Any] = {**select_decomp_table(), torch.ops.aten.take.default: _take}
    table.pop(sample := torch.ops.aten.grid_sampler_2d.default)
    if sample not in lowerings:
        make_fallback(sample, warn=False, override_decomp=True)
    return table


def operator_graph(fn: Callable[..., Any], specs: Sequence[Any], rules: dict[Any, Any]) -> Any:
    """The FX graph of `fn` on tensors of those specs. `rules` decompose some of its operators."""
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.proxy_tensor import make_fx

    with FakeTensorMode(allow_non_fake_inputs=True):
        return make_fx(lambda *tensors: fn(*tensors), rules)(*(spec.empty() for spec in specs))


def functional_graph(fn: Callable[..., Any], specs: Sequence[Any], rules: dict[Any, Any]) -> Any:
    """Like `operator_graph`, in Inductor's operators, none of them in place."""
    from torch._functorch.compile_utils import fx_graph_cse
    from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize

    table = {**_decompositions(), **rules}
    module = operator_graph(dispatch_functionalize(fn, FunctionalTensorMode()), specs, table)
    module.graph.eliminate_dead_code()
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        (source,) = node.all_input_nodes  # Nothing writes to a copy now, so an input can serve.
        if source.op == "placeholder" and source.meta["val"].stride() == node.meta["val"].stride():
            node.replace_all_uses_with(source)
            module.graph.erase_node(node)
    for node in module.graph.nodes:
        # FX would write such a number into its code as `nanj` or `infj`, which Python lacks.
        if any(type(item) is complex and not math.isfinite(item.imag) for item in node.args):
            raise NotImplementedError("FX cannot write a complex number that is not finite")
    return torch.fx.GraphModule(module, fx_graph_cse(module.graph))


def worth_saving(joint: Any, primals: int, results: int) -> list[Any]:
    """The nodes of a forward-and-backward graph that backward should be given, not recompute."""
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    graph = torch.fx.Graph()
    copies = {  # The partitioner tells the inputs apart by these names.
        node: graph.placeholder(f"primals_{i}" if i < primals else f"tangents_{i}")
        for i, node in enumerate(joint.graph.find_nodes(op="placeholder"))
    }
    for node, copy in copies.items():
        copy.meta = dict(node.meta)
    graph.output(graph.graph_copy(joint.graph, copies))
    originals = {copy.name: node for node, copy in copies.items()}
    forward, _ = min_cut_rematerialization_partition(
        torch.fx.GraphModule(joint, graph), None, num_fwd_outputs=results
    )
    outputs: Any = forward.graph.output_node().args[0]
    return [originals[node.name] for node in outputs[results:]]


@functools.cache
def _probe_vector_instructions() -> None:
    """Inductor builds a test program for each instruction set in turn. This builds them at once."""
    from torch._inductor import cpu_vec_isa

    flags = set(cpu_vec_isa.x86_isa_checker())
    sets = [isa for isa in cpu_vec_isa.supported_vec_isa_list if flags.issuperset(str(isa).split())]
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(bool, sets))


def inductor_kernel(
    module: Any, options: dict[str, Any], products: Any
) -> tuple[Callable[..., Sequence[Tensor]], Launches | None]:
    """Compiles a functional FX graph without attributes, for the layouts of its trace.

    The kernel calls the `mm` and `addmm` of `products`.
    """
    import copy

    from torch._functorch import config as aot_config
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    from . import inductor_patches

    likes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    if any(like.is_cpu for like in likes):
        _probe_vector_instructions()
    fresh = torch.fx.GraphModule(module, copy.deepcopy(module.graph))
    for node in fresh.graph.nodes:
        node.meta = {}
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with mode:
        inputs: list[Any] = [
            torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for t in likes
        ]
    # Dividing integers gives the default type, which torch 2.11 leaves out of its own cache's key.
    config: Any = torch.compiler.config
    tag = f"{config.cache_key_tag} {inductor_patches.REVISION} {torch.get_default_dtype()}"
    context = torch._guards.tracing(torch._guards.TracingContext(mode))
    compiled: list[Any] = []

    def compile_inner(*args: Any, **kwargs: Any) -> Any:
        compiled.append(compile_fx_inner(*args, **kwargs))
        return compiled[-1]

    with (
        config.patch(cache_key_tag=tag),
        aot_config.patch(enable_autograd_cache=False),  # A hit there would skip `compile_inner`.
        context,
        inductor_patches.applied(),
    ):
        compile_fx(fresh, inputs, compile_inner, options, _decompositions())
    # AOTAutograd's own wrapper has nothing to do for a functional graph. It would run the first
    # call under a dispatch mode, in which operators such as `pinv` ignore their lazy conjugates.
    (boxed,) = compiled
    boxed.current_callable = with_products(boxed.current_callable, products)
    return lambda *tensors: boxed(list(tensors)), launches_of(boxed.current_callable, inputs)


def only_inlined(function: F) -> F:
    """Dynamo may trace `function` within its caller, but does not start a graph from it."""
    frames: Any = torch._C._dynamo.eval_frame
    strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
    frames.set_code_exec_strategy(function.__code__, strategy)
    return function


def break_the_graph(why: str) -> None:
    """For code that Dynamo is tracing. With `fullgraph=True`, its error gives that reason."""
    torch._dynamo.graph_break(msg=why)


def outside_dynamo(fn: Callable[P, R]) -> Callable[P, R]:
    """Makes `fn` a graph break under `torch.compile`, without importing Dynamo for everyone."""
    disabled = functools.cache(lambda: torch.compiler.disable(fn))

    @functools.wraps(fn)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(fn)(*args, **kwargs)
        return (disabled() if "torch._dynamo" in sys.modules else fn)(*args, **kwargs)

    return call
