"""The hidden parts of tensors, modules, generators and the thread's modes."""

import contextlib
import ctypes
import functools
import itertools
import operator
import random
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .functorch import has_dual_level, layers

# A distribution and a TensorDict keep the leading dimensions of their tensors under these names.
BATCH_SHAPE_ATTRIBUTES = ("_batch_shape", "_batch_size")
_COMPILED = frozenset({"dynamo_ctx", "_compiled_call_impl"})
INNER_TABLES = "_parameters", "_buffers", "_modules"
_version = operator.attrgetter("_version")
_inner_tables = operator.itemgetter(*INNER_TABLES)


def tensor_hooks(tensor: Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of what `tensor.register_hook` has been given."""
    return tensor._backward_hooks or {}


def accumulation_hooks(leaf: Tensor) -> dict[int, Callable[..., Any]]:
    """The live table of what `leaf.register_post_accumulate_grad_hook` has been given."""
    return leaf._post_accumulate_grad_hooks or {}


def version(tensor: Tensor) -> int:
    """How often `tensor` has been updated in place. Inference tensors keep no count."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = layers(tensor)[-1]  # A wrapper of `torch.func` misses some updates, or all.
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[Tensor]) -> list[int]:
    """The `version` of each, with no Python for each in the usual case."""
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)):
        return list(map(version, tensors))
    try:
        return list(map(_version, tensors))
    except RuntimeError:
        return list(map(version, tensors))


def grad_mark(tensor: Tensor) -> tuple[int, int] | None:
    """A value that changes when a leaf's `.grad` is assigned or updated in place."""
    grad = tensor.grad if tensor.is_leaf else None
    return None if grad is None else (id(grad), version(grad))


def set_version(tensor: Tensor, count: int) -> None:
    if not tensor.is_inference():
        torch._C._autograd._unsafe_set_version_counter((tensor,), (count,))


def alias(tensor: Tensor) -> Tensor:
    """The same memory and strides, which autograd takes for a copy: it may be updated in place."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def is_view(tensor: Tensor) -> bool:
    """Whether autograd records an in-place update of `tensor` on another tensor, its base."""
    return tensor._base is not None


def is_lazy_zero(tensor: Tensor) -> bool:
    """Whether it stands for zeros and has no memory, like the gradient of `sgn`."""
    return tensor._is_zerotensor()


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for several tensors, as in a backward with `is_grads_batched`."""
    transforms = torch._C._functorch
    return transforms.is_legacy_batchedtensor(tensor) or transforms.is_batchedtensor(tensor)


def module_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The live tables of a module's own parameters, buffers and children."""
    tables = module._parameters, module._buffers, module._modules
    if isinstance(tables[1], dict):
        return tables
    # TorchScript's tables are not dicts, so these are copies. Use `setattr` to change them.
    parameters, buffers, children = (dict(table.items()) for table in tables)
    return parameters, buffers, children


def hides_its_calls(module: nn.Module) -> bool:
    """Whether `module` is scripted or compiled, so that no hook sees it call its children."""
    own = vars(module)
    return (
        isinstance(module, torch.jit.ScriptModule)
        or "_compiled_call_impl" in own
        or "dynamo_ctx" in own
    )


def has_attribute(module: nn.Module, names: set[str]) -> bool:
    """Whether `module` itself has something of one of those names. True if it hides its calls."""
    own = vars(module)
    if type(children := own.get("_modules")) is not dict or "dynamo_ctx" in own:
        return True
    for name in names:
        if name in own or name in children or name in own["_parameters"] or name in own["_buffers"]:
            return True
    return "_compiled_call_impl" in own


def any_has_attribute(modules: list[nn.Module], names: set[str]) -> bool:
    """`has_attribute` for any of them, with no Python for each: a model may have hundreds."""
    tables = list(map(vars, modules))
    try:
        inner = list(itertools.chain.from_iterable(map(_inner_tables, tables)))
    except KeyError:  # TorchScript keeps them elsewhere.
        return True
    if set(map(type, inner)) != {dict}:
        return True
    return not (names | _COMPILED).isdisjoint(set().union(*tables, *filter(None, inner)))


def runs_on_cudnn(module: nn.Module) -> bool:
    weight = next(module.parameters(), None)
    return weight is not None and weight.is_cuda and torch.backends.cudnn.enabled


def is_capturing_a_graph() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_uninitialised(module: nn.Module) -> bool:
    """Whether `module` is a lazy one that has not made its weights yet."""
    return "_initialize_hook" in vars(module) and module.has_uninitialized_params()  # type: ignore[operator]


def after_initialisation(module: Any, callback: Callable[[], None]) -> None:
    """Calls `callback` between the initialisation that a lazy module is about to do and `forward`.

    The module has looked up its hooks by now, so one of its methods is wrapped for that one call.
    """

    def initialise(*args: Any, **kwargs: Any) -> None:
        del module.initialize_parameters
        module.initialize_parameters(*args, **kwargs)
        if not module.has_uninitialized_params():
            module._initialize_hook.remove()
            callback()

    module.initialize_parameters = initialise


def compiled_original(function: Callable[..., Any]) -> Any:
    """The function that `torch.compile` has wrapped as `function`, if it has."""
    return vars(function).get("_torchdynamo_orig_callable")


def is_tensor_container(kind: type) -> bool:
    """Whether `kind` has told PyTorch that it is a nest of tensors, as a TensorDict has."""
    return kind in torch.utils._pytree.SUPPORTED_NODES


def version_alias(tensor: Tensor) -> Tensor:
    """A tensor that shares the version counter of `tensor`, but not its memory."""
    if tensor.is_inference():  # It has no counter.
        return _nothing(tensor.device).detach()  # The caller may assign to its `.data`.
    # Some backends accept new data only if it has the same conjugate and negative bits.
    tensor = tensor.conj() if tensor.is_conj() else tensor
    witness = (with_negative_bit(tensor) if tensor.is_neg() else tensor).detach()
    with torch._C.DisableTorchFunction():  # The compiler would take this for the body's doing.
        witness.data = _nothing(tensor.device)
    return witness


def version_alias_below_autograd(tensor: Tensor) -> Tensor:
    """`version_alias` for a dispatch mode, where `detach` would otherwise start a new counter."""
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return version_alias(tensor)


def version_alias_of_a_wrapper(wrapper: Tensor) -> Tensor:
    """The same for a subclass that has no memory of its own. It holds no inner tensor."""
    keys = torch._C.DispatchKey
    with (
        torch._C._DisableTorchDispatch(),
        torch._C._SetExcludeDispatchKeyGuard(keys.ADInplaceOrView, False),
    ):
        return Tensor.detach(wrapper)


@functools.cache
def _nothing(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.empty(0, device=device)


def without_own_graph(tensor: Tensor) -> Tensor:
    """What a pack hook may keep of `tensor`. An output with its own node would be a cycle."""
    transforms = torch._C._functorch
    if transforms.is_gradtrackingtensor(tensor):  # `detach` would cut the outer levels' graphs too.
        level = transforms.maybe_get_level(tensor)
        return transforms._wrap_for_grad(transforms.get_unwrapped(tensor), level)
    return tensor if tensor.grad_fn is None else tensor.detach()


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def with_negative_bit(tensor: Tensor) -> Tensor:
    return torch._neg_view(tensor)


def has_no_memory(tensor: Tensor) -> bool:
    """Whether its storage is only a placeholder, as a meta tensor's and a lazy zero's are."""
    return tensor.is_meta or tensor._is_zerotensor()


def storage_address(tensor: Tensor) -> int | None:
    """Tells its storage from all others that are alive, without making a Python object of it."""
    return torch._C._storage_address(tensor) if torch._C._has_storage(tensor) else None  # type: ignore[attr-defined]


def storage_addresses(tensors: Sequence[Tensor]) -> list[int | None]:
    """The `storage_address` of each, with no Python for each in the usual case."""
    native: Any = torch._C
    have_storages = all(map(native._has_storage, tensors))
    return list(map(native._storage_address if have_storages else storage_address, tensors))


def address_of(storage: torch.UntypedStorage | None) -> int | None:
    """What `storage_address` gives for a tensor on it."""
    return None if storage is None else storage._cdata


def owners_of(storage: torch.UntypedStorage) -> int:
    """The number of tensors and the like that hold it, apart from its Python object."""
    return torch._C._storage_Use_Count(storage._cdata) - 1


def dispatches_in_python(kind: type[Tensor]) -> bool:
    """Whether that class has a `__torch_dispatch__` of its own."""
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The strided tensors that hold the indices and the values of a sparse or nested one."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    return [tensor.values()] if tensor.is_nested and tensor.layout == torch.strided else []


def is_in_custom_function() -> bool:
    """Whether a Function's `forward` is running, which alone turns forward-mode gradients off."""
    return not torch._C._is_fwd_grad_enabled()


def is_under_torch_func() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_transformed() -> bool:
    """Whether the caller runs under `torch.func` or forward mode."""
    return is_under_torch_func() or has_dual_level()


def raw_fields(item: object, native: type) -> Any:
    """A live view of those fields of `item` that its base class `native`, written in C, defines."""
    header = object.__basicsize__
    return memory_at(id(item) + header, native.__basicsize__ - header)


def memory_at(address: int, size: int) -> Any:
    """A view whose attribute `raw` gives those bytes. It does not keep their owner alive."""
    return _array_of(size).from_address(address)


@functools.lru_cache(16)
def _array_of(size: int) -> Any:
    """ctypes remembers these classes only until the next collection."""
    return ctypes.c_char * size


def bytes_of(tensor: Tensor) -> bytes:
    """The memory of a contiguous CPU tensor. No patch of `data_ptr` sees this."""
    return memory_at(torch._C.TensorBase.data_ptr(tensor), tensor.nbytes).raw


def global_numpy_generator(numpy: Any) -> Any:
    return numpy.random.mtrand._rand


def global_python_generator() -> random.Random:
    return random._inst


def global_module_hooks() -> list[Callable[..., Any]]:
    tables = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [hook for table in tables for hook in list(table.values())]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


def schema_of(op: Any) -> Any:
    """The declaration of an operator. A higher-order operator has none."""
    return getattr(op, "_schema", None)


def native_call(op: Any) -> Callable[..., Any]:
    """Calls `op` without the Python frame of its `__call__`."""
    return op._op


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies in one launch for each type. With mixed types, PyTorch would copy one by one."""
    for dtype in dict.fromkeys(target.dtype for target in targets):
        pairs = [pair for pair in zip(targets, sources) if pair[0].dtype == dtype]
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])


def tangent_of(tensor: Tensor) -> Tensor | None:
    """Its forward-mode tangent. Unlike `unpack_dual`, this adds no node to the graph."""
    with torch.no_grad():
        return torch._unpack_dual(tensor, 0)[1]


def overloads_of(item: object) -> list[Any] | None:
    """The overloads that something from `torch.ops` stands for. None for anything else."""
    if isinstance(item, torch.library.CustomOpDef):
        return [item._opoverload]
    if isinstance(item, torch._ops.OpOverloadPacket):
        overloads = (getattr(item, name) for name in item.overloads())
        return [op for op in overloads if torch._C._dispatch_has_kernel(op.name())]
    return [item] if isinstance(item, torch._ops.OpOverload) else None


def is_composite(op: Any) -> bool:
    """Whether the operator only calls other operators."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU")
