"""Decides what `scan` goes over: slices of tensors, or the items of an iterable."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import DataLoader

from .._loop.items import Items
from .._tree import Nest, flatten
from .options import count

# These are never nests, and taking them apart to find that out could take long.
_ITERABLES = (Iterator, range, nn.Module, DataLoader)
NO_XS = flatten(None)


class Xs(NamedTuple):
    nest: Nest = NO_XS
    length: int | None = None  # For lazy `items`, this is the most steps, if there is a limit.
    items: Items | None = None


def sequence_of(xs: Any, length: int | None, dim: int, *, reverse: bool = False) -> Xs:
    length = None if length is None else count(length, "length")
    if isinstance(xs, _ITERABLES) and isinstance(xs, Iterable):
        return _items_of(xs, length, reverse)
    nest = flatten(xs, share=False)
    for path, leaf in nest.structure.leaves("xs"):
        if leaf.kind == "value" and leaf.detail is not None and not _makes_a_container(leaf.detail):
            if isinstance(xs, Iterable) and not _looks_like_a_nest(xs, nest):
                return _items_of(xs, length, reverse)
            raise TypeError(
                f"xs must be a nest of tensors and None, or an iterable, but {path} is "
                f"{leaf.detail!r}. To go over the elements of xs, pass iter(xs)."
            )
    if length is None and not nest.tensors and isinstance(xs, (list, tuple)):
        return _items_of(xs, None, reverse)
    return Xs(nest, _one_length(nest, length, dim))


def _items_of(xs: Iterable[Any], length: int | None, reverse: bool) -> Xs:
    items = Items(xs, reverse=reverse)
    if None not in (length, items.length) and length != items.length:
        raise ValueError(f"length is {length}, but xs has {items.length} items")
    return Xs(NO_XS, length if items.is_lazy else items.length, items)


def _looks_like_a_nest(xs: Any, nest: Nest) -> bool:
    """Whether going over its elements is more likely a slip than what the caller wants."""
    if isinstance(xs, (tuple, list)):
        return any(isinstance(element, Tensor) for element in xs)
    return isinstance(xs, Mapping) and bool(nest.tensors)


def _makes_a_container(value: Any) -> bool:
    """Whether `value` is how the `Recipe` of a container, such as a named tuple, makes it."""
    return isinstance(value, type) and not value.__module__.startswith("numpy")


def _one_length(nest: Nest, length: int | None, dim: int) -> int:
    lengths = {} if length is None else {"length": length}
    for path, leaf in nest.structure.leaves("xs"):
        if leaf.kind == "tensor":
            x = nest.tensors[leaf.detail]
            if not -x.dim() <= dim < x.dim():
                raise ValueError(f"{path} has shape {tuple(x.shape)}, which has no dim={dim}")
            lengths[path] = int(x.shape[dim])  # It is a tensor under `torch.jit.trace`.
    if not lengths:
        raise ValueError("length is needed where xs holds no tensor")
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{path}: {size}" for path, size in lengths.items())
        raise ValueError(
            f"xs must have one length along dim={dim}, but has {listed}. To go over the elements "
            "of a list or tuple of tensors, pass iter(xs)."
        )
    return next(iter(lengths.values()))
