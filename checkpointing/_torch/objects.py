"""The hidden parts of tensors, modules, generators and the thread's modes."""

import contextlib
import ctypes
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn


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


def alias(tensor: Tensor) -> Tensor:
    """The same memory and strides, which autograd takes for a copy: it may be updated in place."""
    return torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def is_lazy_zero(tensor: Tensor) -> bool:
    """Whether it stands for zeros and has no memory, like the gradient of `sgn`."""
    return tensor._is_zerotensor()


def is_batched(tensor: Tensor) -> bool:
    """Whether it stands for several tensors, as in a backward with `is_grads_batched`."""
    transforms = torch._C._functorch
    return transforms.is_legacy_batchedtensor(tensor) or transforms.is_batchedtensor(tensor)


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


def global_module_hooks() -> list[Callable[..., Any]]:
    tables = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [hook for table in tables for hook in list(table.values())]


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    return torch._C._DisableAutocast()


@contextlib.contextmanager
def without_saved_tensor_hooks() -> Iterator[None]:
    """Lifts them. Hooks that do nothing, put on top, would be refused by `torch.func`."""
    with contextlib.ExitStack() as stack:
        while hooks := torch._C._autograd._top_saved_tensors_default_hooks(True):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            stack.callback(torch._C._autograd._push_saved_tensors_default_hooks, *hooks)
        yield


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In as few launches as the device allows."""
    torch._foreach_copy_(targets, sources)
