"""The modes, flags and hook tables that decide what an operation does, and how to set them."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.utils import parametrize

AutocastState = list[tuple[str, torch.dtype, bool, bool]]  # The arguments of `torch.autocast`.
Hooks = tuple[Callable[..., Any], Callable[..., Any]]  # A pack hook and an unpack hook.

_FORWARD_HOOKS = ("forward_pre_hooks", "forward_hooks")
_BACKWARD_HOOKS = ("backward_pre_hooks", "backward_hooks")
_HOOK_OPTIONS = ("forward_hooks_with_kwargs", "forward_hooks_always_called")

# The names of a module's own hook tables.
FORWARD_HOOKS = tuple(f"_{name}" for name in _FORWARD_HOOKS)
BACKWARD_HOOKS = tuple(f"_{name}" for name in _BACKWARD_HOOKS)
HOOK_TABLES = (
    *FORWARD_HOOKS,
    *BACKWARD_HOOKS,
    *(f"_{name}" for name in _HOOK_OPTIONS),
    "_forward_pre_hooks_with_kwargs",
)
_call = operator.methodcaller("__call__")
_global_tables = operator.attrgetter(
    *(f"_global_{name}" for name in (*_FORWARD_HOOKS, *_BACKWARD_HOOKS, *_HOOK_OPTIONS))
)


def global_hook_tables() -> tuple[dict[int, Any], ...]:
    """The live tables of the hooks that are called for every module."""
    return _global_tables(nn.modules.module)


class KernelFlags(NamedTuple):
    """What `sdpa_kernel`, `cudnn.flags`, TF32, determinism and the default dtype are set to."""

    flash_attention: bool
    efficient_attention: bool
    math_attention: bool
    cudnn_attention: bool
    overrideable_attention: bool
    attention_order: list[int]
    mkldnn: bool
    cudnn: bool
    cudnn_benchmark: bool
    cudnn_deterministic: bool
    cuda_matmul: str
    cuda_convolution: str
    cuda_rnn: str
    mkldnn_matmul: str
    mkldnn_convolution: str
    mkldnn_rnn: str
    deterministic: tuple[bool, bool]  # The second says that it only warns.
    default_dtype: torch.dtype


@functools.cache
def _flags() -> list[tuple[Callable[[], Any], Callable[[Any], object]]]:
    """A getter and a setter for each of the `KernelFlags`, in their order."""
    native = torch._C
    attention = ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    names = [(f"_get_{name}_sdp_enabled", f"_set_sdp_use_{name}") for name in attention]
    names += [
        (f"_get_{name}", f"_set_{name}")
        for name in (
            *("sdp_priority_order", "mkldnn_enabled"),
            *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        )
    ]
    flags = [(getattr(native, get), getattr(native, put)) for get, put in names]
    flags += [
        (
            functools.partial(native._get_fp32_precision_getter, backend, operation),
            functools.partial(native._set_fp32_precision_setter, backend, operation),
        )
        for backend in ("cuda", "mkldnn")
        for operation in ("matmul", "conv", "rnn")
    ]
    deterministic = (
        lambda: (
            native._get_deterministic_algorithms(),
            native._get_deterministic_algorithms_warn_only(),
        ),
        lambda pair: native._set_deterministic_algorithms(pair[0], warn_only=pair[1]),
    )
    return [*flags, deterministic, (torch.get_default_dtype, torch.set_default_dtype)]


@functools.cache
def _flag_getters() -> list[Callable[[], Any]]:
    return [get for get, _ in _flags()]


def kernel_flags() -> KernelFlags:
    return KernelFlags._make(map(_call, _flag_getters()))


def attention_order() -> list[int]:
    return torch._C._get_sdp_priority_order()


def rounding_of(flags: KernelFlags, *, has_convolution: bool) -> torch.dtype | None:
    """Half precision, which has as many digits as TF32, if those flags let CUDA's kernels use TF32.

    cuDNN's convolutions do by default, and may choose another algorithm on autograd's thread.
    """
    uses_tf32 = flags.cuda_matmul == "tf32" or (
        has_convolution and flags.cuda_convolution == "tf32"
    )
    return torch.float16 if uses_tf32 else None


def set_kernel_flags(values: KernelFlags) -> None:
    for (get, put), value in zip(_flags(), values):
        if get() != value:
            put(value)


def function_modes() -> list[Any]:
    """This thread's stack of function modes. The default device is one of them."""
    return torch.overrides._get_current_function_mode_stack()


def has_modes() -> bool:
    """Whether this thread has a function mode or a dispatch mode."""
    return bool(torch._C._len_torch_function_stack() or torch._C._len_torch_dispatch_stack())


def is_device_mode(mode: Any) -> bool:
    from torch.utils._device import DeviceContext

    return isinstance(mode, DeviceContext)


def set_function_modes(modes: Sequence[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def dispatch_modes() -> list[Any]:
    return [torch._C._get_dispatch_stack_at(i) for i in range(torch._C._len_torch_dispatch_stack())]


@contextlib.contextmanager
def pushed_dispatch_mode(mode: Any) -> Iterator[None]:
    """Makes `mode` active without its `__enter__`, which may reset it."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


def push_dispatch_mode(mode: Any) -> None:
    torch._C._push_on_torch_dispatch_stack(mode)


def remove_dispatch_mode(mode: Any) -> None:
    """Takes `mode` off this thread's stack, wherever it is, if it is there."""
    if any(other is mode for other in dispatch_modes()):
        above = []
        while (top := torch._C._pop_torch_dispatch_stack(None)) is not mode:
            above.append(top)
        for other in reversed(above):
            push_dispatch_mode(other)


def is_dispatching_to(mode: Any) -> bool:
    """Whether `mode` would see an operator now. It would not inside its own handler."""
    is_hidden = torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)
    return not is_hidden and any(other is mode for other in dispatch_modes())


@contextlib.contextmanager
def lifting_the_first_calls_check() -> Iterator[contextlib.AbstractContextManager[Any]]:
    """AOTAutograd checks a graph's first call under a mode, which this yields to be entered."""
    found = dispatch_modes()[-1:]
    if not found or type(found[0]).__name__ != "_AnalyzeCustomOpInputOutputMode":
        yield contextlib.nullcontext()
        return
    remove_dispatch_mode(found[0])
    try:
        yield found[0]
    finally:
        push_dispatch_mode(found[0])


@contextlib.contextmanager
def as_at_the_top_level() -> Iterator[None]:
    """Lets a program's own code run from below autograd, with no mode and no autocast."""
    from torch.utils._python_dispatch import _disable_current_modes

    native: Any = torch._C
    keys = native.DispatchKey
    included = native.DispatchKeySet(keys.BackendSelect).add(keys.ADInplaceOrView)
    with (
        _disable_current_modes(),
        native._ForceDispatchKeyGuard(included, _autocast_keys()),
        native._EnableTorchFunction(),
    ):
        yield


def autocast_state() -> AutocastState:
    cached = torch.is_autocast_cache_enabled()
    return [
        (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cached)
        for kind in _autocast_devices(torch.accelerator.current_accelerator())
    ]


@functools.cache
def _autocast_devices(accelerator: torch.device | None) -> list[str]:
    kinds = ["cpu"] if accelerator is None else ["cpu", accelerator.type]
    return list(filter(torch.amp.is_autocast_available, kinds))


def autocast_state_without_a_mode(op: Any) -> AutocastState:
    """What the kernel of a custom operator would run under. A dispatch mode turns autocast off."""
    native: Any = torch._C
    if native._dispatch_has_kernel_for_any_dispatch_key(op.name(), _autocast_keys()):
        return []  # The operator's own rule has turned it off too.
    with native._RestorePythonTLSSnapshot():
        return autocast_state()


@contextlib.contextmanager
def autocasting(state: AutocastState) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for then, now in zip(state, autocast_state()):
            if then != now:
                stack.enter_context(torch.autocast(*then))
        yield


def set_multithreading(is_enabled: bool) -> None:
    torch._C._set_multithreading_enabled(is_enabled)


@functools.cache
def mode_switches() -> tuple[Any, Any, Any]:
    """Contexts that hide operators from function modes, dispatch modes and `torch.func`."""
    native: Any = torch._C
    return native.DisableTorchFunction, native._DisableTorchDispatch, native._DisableFuncTorch


def without_function_modes() -> contextlib.AbstractContextManager[None]:
    return torch._C.DisableTorchFunction()


@functools.cache
def _autocast_keys() -> Any:
    native: Any = torch._C
    keys = [key for name, key in native.DispatchKey.__members__.items() if "Autocast" in name]
    return functools.reduce(operator.or_, map(native.DispatchKeySet, keys))


@functools.cache
def _mode_keys() -> Any:
    native: Any = torch._C
    # A backward with `is_grads_batched` runs in `VmapMode`, which forbids random numbers.
    names = ["Python", "PythonTLSSnapshot", "PreDispatch", "VmapMode"]
    names += ["FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"]
    keys = [native.DispatchKeySet(native._dispatch_key_parse(name)) for name in names]
    return functools.reduce(operator.or_, keys, _autocast_keys())


def without_dispatch_modes() -> contextlib.AbstractContextManager[None]:
    """Hides operators from dispatch modes and subclasses, `torch.func` transforms and autocast.

    This context and `without_function_modes` are native, so an interrupt cannot leave them entered.
    """
    return torch._C._ExcludeDispatchKeyGuard(_mode_keys())


def without_inference_mode() -> contextlib.AbstractContextManager[None]:
    return torch._C._InferenceMode(False)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    with without_function_modes(), without_dispatch_modes():
        yield


def allows_saved_tensor_hooks() -> bool:
    return torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None


def saved_tensor_hooks() -> Hooks | None:
    """The pack and unpack hooks that are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def push_saved_tensor_hooks(hooks: Hooks) -> None:
    torch._C._autograd._push_saved_tensors_default_hooks(*hooks)


def remove_saved_tensor_hooks(hooks: Hooks) -> None:
    """Takes them off this thread's stack, wherever they are, if they are there."""
    above = []
    while (top := saved_tensor_hooks()) is not None:
        torch._C._autograd._pop_saved_tensors_default_hooks()
        if top == hooks:
            break
        above.append(top)
    for other in reversed(above):
        push_saved_tensor_hooks(other)


@contextlib.contextmanager
def without_top_saved_tensor_hooks() -> Iterator[None]:
    hooks = saved_tensor_hooks()
    assert hooks is not None
    remove_saved_tensor_hooks(hooks)
    try:
        yield
    finally:
        push_saved_tensor_hooks(hooks)


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Lifts them. Hooks that do nothing, put on top, would be refused by `torch.func`."""
    with contextlib.ExitStack() as stack:
        while hooks := saved_tensor_hooks():
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def parametrization_cache() -> tuple[int, dict[Any, Any]]:
    """How many `parametrize.cached()` contexts are open, and the live cache."""
    return parametrize._cache_enabled, parametrize._cache


def set_parametrization_cache(depth: int, cache: dict[Any, Any]) -> None:
    parametrize._cache_enabled, parametrize._cache = depth, cache
