"""Lets a body compute with stand-ins wherever it names certain captured tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._internals import rewriting_function_arguments


class StandIns(TorchFunctionMode):
    """`table` maps the id of a tensor, which the caller keeps alive, to its stand-in."""

    def __init__(self, table: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._table = table
        self.saw_hook = False

    def swap(self, item: Any) -> Any:
        kind = type(item)
        if kind is tuple or kind is list:
            return kind([self.swap(part) for part in item])
        return self._table.get(id(item), item)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.saw_hook |= func is Tensor.register_hook
        return func(*self.swap(args), **{k: self.swap(v) for k, v in (kwargs or {}).items()})

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self, rewriting_function_arguments(self.swap):
            yield


def stand_in(tensor: Tensor) -> Tensor:
    """A leaf with the same numbers, but none of the history or hooks."""
    with torch.no_grad():
        return tensor.detach().requires_grad_(tensor.requires_grad)
