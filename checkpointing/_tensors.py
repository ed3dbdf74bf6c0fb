"""Facts about a tensor's memory that hold for sparse tensors and subclasses too."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ._torch.functorch import layers
from ._torch.modes import without_function_modes
from ._torch.objects import (
    base_of,
    dispatches_in_python,
    has_no_memory,
    is_lazy_zero,
    is_under_torch_func,
    sparse_parts,
)

SMALL = 1 << 16  # Up to this many bytes, a copy costs less than finding out whether it is needed.
LARGE = 1 << 20  # Beyond this many bytes, a mere suspicion of a write is not worth a copy.
_ORDINARY = (Tensor, nn.Parameter)


def is_plain(tensor: Any) -> bool:
    """Whether it is an ordinary tensor: of no subclass, and a strided window on one storage."""
    return (
        type(tensor) in _ORDINARY
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized)
    )


def is_weight(tensor: Tensor) -> bool:
    base = base_of(tensor)
    return (base.requires_grad and base.is_leaf) or isinstance(base, nn.Parameter)


def storage_behind(tensor: Tensor) -> torch.UntypedStorage | None:
    """The memory that a kernel would read. A wrapper, a meta tensor and a lazy zero have none."""
    if dispatches_in_python(type(tensor)):
        return None
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        return None
    return None if has_no_memory(tensor) or tensor.is_nested or tensor.is_quantized else storage


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """The storage that holds most of any tensor's bytes, also under `torch.func`."""
    if not is_under_torch_func() and is_plain(tensor):
        return tensor.untyped_storage()
    inner = layers(tensor)[-1]
    with without_function_modes():
        return (inner if is_plain(inner) else dense_part(inner.detach())).untyped_storage()


def is_taken_for_constant(tensor: Tensor) -> bool:
    """Whether code that is given its pointer is trusted not to write to it, to spare a large copy.

    That holds for a weight matrix, and for a batch that is a small part of a data set.
    """
    size = tensor.untyped_storage().nbytes()
    return size > (SMALL if is_weight(tensor) else max(LARGE, 2 * tensor.nbytes))


def whole(storage: torch.UntypedStorage, dtype: torch.dtype = torch.uint8) -> Tensor:
    """All of `storage`, as a flat tensor."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def plain_parts(tensor: Tensor) -> list[Tensor]:
    """The ordinary tensors that hold the numbers of a sparse or nested one."""
    parts = [] if dispatches_in_python(type(tensor)) else sparse_parts(tensor.detach())
    return [part for part in parts if storage_behind(part) is not None]


def is_freed(tensor: Tensor) -> bool:
    """Whether a plain tensor's storage was resized to nothing, as sharding does. A read crashes."""
    return tensor.untyped_storage().nbytes() == 0 and tensor.numel() > 0


def blank_like(window: Tensor, dim: int, length: int) -> Tensor:
    """Uninitialised memory for `length` slices like those of `window`, and sharded like them."""
    shape = list(window.shape)
    shape[dim] = length
    if type(window) is Tensor:
        return window.new_empty(shape)
    return window.narrow(dim, 0, 1).expand(shape).clone(memory_format=torch.contiguous_format)


def dense_part(tensor: Tensor) -> Tensor:
    """The numbers that `tensor` holds in this process, as a strided tensor."""
    if hasattr(tensor, "to_local"):
        return tensor.to_local()
    if tensor.is_sparse:
        return tensor.coalesce().values()
    return tensor if tensor.layout == torch.strided else tensor.values()


def resolved(tensor: Tensor) -> Tensor:
    """A kernel reads the memory, and ignores the flags of a lazy conjugate, negative or zero."""
    return tensor.clone() if is_lazy_zero(tensor) else tensor.resolve_conj().resolve_neg()


def nbytes(tensors: Iterable[Tensor]) -> int:
    return sum(dense_part(t).numel() * t.element_size() for t in tensors)


def sharing_storage(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The groups of two or more plain tensors that lie on one storage."""
    groups: dict[object, list[Tensor]] = {}
    for tensor in filter(is_plain, tensors):
        groups.setdefault(tensor.untyped_storage(), []).append(tensor)
    return [group for group in groups.values() if len(group) > 1]


def strides_of(tensor: Tensor) -> list[int]:
    """The strides that matter, which leaves out those of dimensions of size one."""
    return [stride for stride, size in zip(tensor.stride(), tensor.shape) if size > 1]


def may_repeat_elements(tensor: Tensor) -> bool:
    """Whether two indices of a plain tensor may name one element, as after `expand` or `unfold`."""
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape)):
        if size > 1 and stride <= reach:
            return True
        reach += stride * (size - 1)
    return False


def extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements of a storage lie from a tensor's first to its last, if it has any."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def byte_span(tensor: Tensor) -> range:
    """The bytes of its storage from a plain tensor's first element to its last."""
    count = extent(tensor.shape, tensor.stride()) if tensor.numel() else 0
    start, itemsize = int(tensor.storage_offset()), tensor.element_size()
    return range(start * itemsize, (start + count) * itemsize)


def dense_span(tensor: Tensor) -> range | None:
    """Its `byte_span`, if the tensor has each of those bytes."""
    span = byte_span(tensor)
    return span if len(span) == tensor.nbytes and not may_repeat_elements(tensor) else None


def covers_its_storage(tensor: Tensor) -> bool:
    """Whether a plain tensor has each element of its storage once."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and not may_repeat_elements(tensor)


def overlap(windows: Sequence[Tensor]) -> bool:
    """Whether any two of these windows on one storage have an element in common."""
    if len({window.element_size() for window in windows}) > 1:
        return True
    size = windows[0].untyped_storage().nbytes() // windows[0].element_size()
    marks = torch.zeros(size, dtype=torch.bool, device="cpu")
    for window in windows:
        own = marks.as_strided(window.shape, window.stride(), window.storage_offset())
        if own.any():
            return True
        own.fill_(True)
    return False


def read_only(tensor: Tensor) -> Tensor:
    """A view that autograd refuses to use once its memory has been updated in place."""
    return tensor.unsqueeze(0).unbind()[0]


def finite(tensor: Tensor, *, in_place: bool = False) -> Tensor:
    """Replaces NaN and infinity, which would hide all the other numbers in a sum."""
    return (tensor.nan_to_num_ if in_place else tensor.nan_to_num)(0.7, 1.3, -1.9)
