"""How a tensor lies on its storage."""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from ..._tensors import whole
from ..._torch.objects import version_alias_below_autograd, with_negative_bit


class View(NamedTuple):
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    def on(self, storage: torch.UntypedStorage, version_of: Tensor | None = None) -> Tensor:
        """That tensor on `storage`. It shares the version counter of `version_of`, if given."""
        tensor = whole(storage, self.dtype).as_strided(self.shape, self.strides, self.offset)
        if version_of is not None:
            data, tensor = tensor, version_of.detach()
            tensor.data = data
        tensor = tensor.conj() if self.is_conj else tensor
        return with_negative_bit(tensor) if self.is_neg else tensor


def versioned_base(tensor: Tensor) -> Tensor:
    """All of the tensor's storage as bytes, with the tensor's own version counter."""
    base = version_alias_below_autograd(tensor)
    base.data = whole(tensor.untyped_storage())
    return base


def view_of(tensor: Tensor) -> View:
    """Equal views are one object, since the record has one for every input of every operation."""
    offset, is_conj, is_neg = tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    return _interned(tensor.dtype, tensor.shape, tensor.stride(), offset, is_conj, is_neg)


_interned = functools.lru_cache(4096)(View)
