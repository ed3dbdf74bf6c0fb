"""Lets a body compute with stand-ins wherever it names certain captured tensors."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._internals.interception import rewriting_function_arguments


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
        if isinstance(item, (tuple, list)) and any(id(part) in self._table for part in item):
            return self.swap(tuple(item))  # a named tuple, given to `stack`
        return self._table.get(id(item), item)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            # Traced, the swap would guard on each tensor's id and so compile at every step. A
            # compiled graph runs as a Function, whose arguments are swapped.
            return func(*args, **(kwargs or {}))
        if func is Tensor.register_hook:
            if id(args[0]) in self._table:  # the first pass has put this hook on the original
                return func(torch.empty(0, requires_grad=True), *args[1:], **(kwargs or {}))
            self.saw_hook = True
        return func(*self.swap(args), **{k: self.swap(v) for k, v in (kwargs or {}).items()})

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self, rewriting_function_arguments(self.swap):
            yield


def stand_in(tensor: Tensor) -> Tensor:
    """A leaf with the same numbers, but none of the history or hooks."""
    with torch.no_grad():
        return tensor.detach().requires_grad_(tensor.requires_grad)
