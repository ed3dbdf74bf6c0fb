"""Runs a region's function once, and lists what autograd saves meanwhile."""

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
class Recording(Packer):
    """One run's saved tensors, in order. They are held weakly, as the function may free a graph.

    `users` are the user's own saved-tensor hooks around the region, which may change the values.
    """

    def __init__(self, users: Hooks | None, wanted: Container[int] = ()) -> None:
        self.saved: list[weakref.ref[Saved]] = []
        # The nodes of custom Functions, each with the tensors that it keeps as attributes.
        self.functions: list[tuple[weakref.ref[Node], dict[str, Saved]]] = []
        self.held: dict[int, Saved] = {}  # Those at the `wanted` positions.
        self._users, self._wanted = users, wanted

    def pack(self, tensor: Tensor) -> Saved:
        if self._users is None:
            saved = Saved(tensor)
        else:
            saved = Saved(self._users[1](self._users[0](tensor)), checks_version=False)
            saved.requires_grad = tensor.requires_grad
        return self._add(saved)

    def _add(self, saved: Saved) -> Saved:
        if len(self.saved) in self._wanted:
            self.held[len(self.saved)] = saved
        self.saved.append(weakref.ref(saved))
        return saved

    def call_function(
        self, outer: Callable[..., Any] | None, run: Callable[[], Any], function: type, args: Any
    ) -> Any:
        result = run() if outer is None else outer(run, function, args)
        if not self.is_suspended and (node := node_of_call(function, result)) is not None:
            attributes = {
                name: self._add(Saved(tensor, checks_version=False))
                for name, tensor in tensor_attributes(node).items()
            }
            self.functions.append((weakref.ref(node), attributes))
        return result

    def end(self) -> None:
        """A graph that the function has kept from a replay holds this object through its hooks."""
        self.held, self.functions, self._wanted = {}, [], ()

    def alive(self) -> Sequence[tuple[int, Saved]]:
        return [(i, saved) for i, ref in enumerate(self.saved) if (saved := ref()) is not None]
