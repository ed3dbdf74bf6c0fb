"""Lists what autograd saves while a region's function runs: once in forward, and in each replay."""

import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from torch import Tensor

from .._torch.dispatch import methods_hidden_from_dynamo
from .._torch.graph import Node
from .._torch.modes import Hooks
from .attributes import node_of_call, tensor_attributes
from .loops import Packer
from .saved import Saved


@methods_hidden_from_dynamo
class Run(Packer):
    """`_users` are the user's own saved-tensor hooks around the region, which may change values."""

    _users: Hooks | None

    def pack(self, tensor: Tensor) -> Any:
        raise NotImplementedError

    def add_function(self, node: Node) -> None:
        """A custom Function has returned. The tensors on its `ctx` count as saved too."""
        raise NotImplementedError

    def call_function(
        self, outer: Callable[..., Any] | None, run: Callable[[], Any], function: type, args: Any
    ) -> Any:
        result = run() if outer is None else outer(run, function, args)
        if not self.is_suspended and (node := node_of_call(function, result)) is not None:
            self.add_function(node)
        return result


@methods_hidden_from_dynamo
class Recording(Run):
    """The forward pass. It holds the saved tensors weakly, as the function may free a graph."""

    def __init__(self, users: Hooks | None) -> None:
        self._users = users
        self.saved: list[weakref.ref[Saved]] = []
        # The nodes of custom Functions, each with the tensors that it keeps as attributes.
        self.functions: list[tuple[weakref.ref[Node], dict[str, Saved]]] = []

    def pack(self, tensor: Tensor) -> Saved:
        if self._users is None:
            saved = Saved(tensor)
        else:
            saved = Saved(self._users[1](self._users[0](tensor)), checks_version=False)
            saved.requires_grad = tensor.requires_grad
        self.saved.append(weakref.ref(saved))
        return saved

    def add_function(self, node: Node) -> None:
        named = tensor_attributes(node).items()
        attributes = {name: Saved(tensor, checks_version=False) for name, tensor in named}
        self.saved += map(weakref.ref, attributes.values())
        self.functions.append((weakref.ref(node), attributes))

    def alive(self) -> Sequence[tuple[int, Saved]]:
        return [(i, saved) for i, ref in enumerate(self.saved) if (saved := ref()) is not None]


@methods_hidden_from_dynamo
class Refill(Run):
    """A replay. It counts the saved tensors, and holds those at the `wanted` positions."""

    def __init__(self, users: Hooks | None, wanted: Container[int]) -> None:
        self._users, self._wanted = users, wanted
        self.count = 0
        self.held: dict[int, Tensor] = {}

    def pack(self, tensor: Tensor) -> Tensor:
        users = self._users
        return self._add(tensor if users is None else users[1](users[0](tensor)))

    def add_function(self, node: Node) -> None:
        for tensor in tensor_attributes(node).values():
            self._add(tensor)

    def _add(self, tensor: Tensor) -> Tensor:
        position, self.count = self.count, self.count + 1
        if position in self._wanted:
            tensor = self.held[position] = tensor.detach()
        # A node that held its own result would be a cycle.
        return tensor if tensor.grad_fn is None else tensor.detach()

    def end(self) -> None:
        """A graph that the function has kept from a replay may hold this object."""
        self.held, self._wanted = {}, ()
