"""Makes a body compute with detached proxies in place of some of the tensors that it captures.

Differentiating with respect to a proxy fires none of the original's hooks, and does not enter the
graph that the original came from.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch.patches import rewriting_function_arguments
from .._torch.script import rewriting_script_calls


class ProxyMode(TorchFunctionMode):
    """Swaps the arguments of every torch function for their proxies.

    `table` maps the id of a tensor, which the caller keeps alive, to its proxy.
    """

    def __init__(self, table: Mapping[int, Tensor]) -> None:
        super().__init__()
        self._table = table
        self.saw_hook = False

    def swap(self, item: Any) -> Any:
        kind = type(item)
        if kind is tuple or kind is list:
            return kind([self.swap(part) for part in item])
        if isinstance(item, (tuple, list)) and any(id(part) in self._table for part in item):
            return self.swap(tuple(item))  # This is a named tuple, which `stack` may be given.
        return self._table.get(id(item), item)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            # If Dynamo traced the swap, it would guard on each tensor's id and recompile at every
            # step. A compiled graph runs as a Function, so its arguments are swapped there.
            return func(*args, **(kwargs or {}))
        if func is Tensor.register_hook:
            if id(args[0]) in self._table:  # The forward pass has put this hook on the original.
                return func(torch.empty(0, requires_grad=True), *args[1:], **(kwargs or {}))
            self.saw_hook = True
        return func(*self.swap(args), **{k: self.swap(v) for k, v in (kwargs or {}).items()})

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with self, rewriting_function_arguments(self.swap), rewriting_script_calls(self._table):
            yield


def detached_proxy(tensor: Tensor) -> Tensor:
    """A leaf with the same numbers, but none of the history or hooks."""
    with torch.no_grad():
        return tensor.detach().requires_grad_(tensor.requires_grad)
