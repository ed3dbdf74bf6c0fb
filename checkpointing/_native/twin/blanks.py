"""Remembers which storages may have uninitialised bytes, of those that observed operators made."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from ..._tensors import storage_behind

_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


def is_blank(tensor: Tensor) -> bool:
    return storage_behind(tensor) in _storages


def mark_blank(tensor: Tensor) -> None:
    if (storage := storage_behind(tensor)) is not None:
        _storages.add(storage)


def mark_filled(tensor: Tensor) -> None:
    """All the elements of that tensor have been given values."""
    if is_blank(tensor) and tensor.nbytes >= tensor.untyped_storage().nbytes():
        _storages.discard(tensor.untyped_storage())


def copies_a_blank(name: str, arguments: Sequence[Any]) -> bool:
    return name in ("clone", "_to_copy") and is_blank(arguments[0])
