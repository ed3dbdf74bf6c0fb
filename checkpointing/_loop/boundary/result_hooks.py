"""Moves the hooks that the caller puts on the final state into the replay of the last steps.

In the plain loop such a hook runs after the body's own, and sees the tensor's whole gradient. That
includes what comes from the last `y` and from the other results, which the loop's node never shows.
"""

import collections
import functools
import weakref
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from ..._errors import CheckpointError
from ..._torch.graph import Node, is_wanted
from ..._torch.hook_tables import connect_hook_table, has_hook_table, set_hook_table
from ..._tree.objects import is_library
from .hooks import Hook
from .retained import add_to_grad

_PARTIAL = (
    "a tensor of the loop's final state retains its gradient or has a hook that changes it, and "
    "that would see only a part of the gradient, as the tensor is a view or the loop runs with "
    "create_graph=True or compile=True. Do it on a clone of the result, or run the plain loop "
    "with block_size=0."
)


class _Table(collections.OrderedDict[int, Any]):
    """The hooks of one output of the loop's node. It wraps each as it is registered."""

    def __init__(self, node: Node, *, is_inner: bool, can_defer: bool) -> None:
        super().__init__()
        self._node, self.is_inner, self._can_defer = weakref.ref(node), is_inner, can_defer
        # Whether the caller's hooks have changed the gradient. It is None until they are called.
        self.has_changed: bool | None = None
        self._is_connected = False

    def attach(self, result: Tensor) -> None:
        self._result = weakref.ref(result)
        set_hook_table(result, self)

    def result(self) -> Tensor | None:
        """None if it is gone, or if an in-place update has given it another history."""
        result = self._result()
        return result if result is not None and has_hook_table(result, self) else None

    def __setitem__(self, key: int, hook: Any) -> None:
        if not self._is_connected and (result := self.result()) is not None:
            self._is_connected = True
            connect_hook_table(result)
        if key not in self and not isinstance(hook, _Wrapped):
            hook = _Wrapped(hook, weakref.ref(self), is_the_bodys=False)
        super().__setitem__(key, hook)

    def is_replayed(self) -> bool:
        """Whether the running backward goes through the node, and does not just stop there."""
        node = self._node()
        return node is not None and any(is_wanted(child) for child, _ in node.next_functions)

    def defers(self) -> bool:
        return self.is_inner and self._can_defer and not torch.is_grad_enabled()


class _Wrapped:
    def __init__(self, hook: Hook, table: weakref.ref[_Table], *, is_the_bodys: bool) -> None:
        self.hook, self._table, self._is_the_bodys = hook, table, is_the_bodys
        # A library's hook prepares for the backward, as FSDP's gathers the weights. It cannot wait.
        function = hook.func if isinstance(hook, functools.partial) else hook
        self.can_wait = not (is_the_bodys or is_library(getattr(function, "__module__", None)))

    def __call__(self, grad: Tensor | None) -> Any:
        if grad is None or (table := self._table()) is None:
            return None
        if (self._is_the_bodys or (self.can_wait and table.defers())) and table.is_replayed():
            return None
        result = self.hook(grad)
        if self.can_wait:
            table.has_changed = table.has_changed or result is not None
        return result


class ResultHooks:
    """Looks after the hooks of the final state's tensors, which `node` has computed.

    `results` are keyed by their indices. Those at the indices `inner` may get a gradient from other
    outputs, or have hooks from the body. `of_body` has the hooks from the last steps. A replay can
    call the hooks of those in `deferring`.
    """

    def __init__(
        self,
        node: Node,
        results: Mapping[int, Tensor],
        inner: Collection[int],
        of_body: Mapping[int, list[Hook]],
        deferring: Collection[int],
    ) -> None:
        self._tables: dict[int, _Table] = {}
        self._hooked = set(of_body)
        for index, result in results.items():
            table = self._tables[index] = _Table(
                node, is_inner=index in inner, can_defer=index in deferring
            )
            table.attach(result)
            # A replay registers these again, so they serve a backward that stops at the result.
            for hook in of_body.get(index, ()):
                result.register_hook(_Wrapped(hook, weakref.ref(table), is_the_bodys=True))

    def deferred(self, cotangents: Mapping[int, Tensor], count: int) -> dict[int, list[Hook]]:
        """The hooks that the replay must call, by the index of the state tensor.

        `cotangents` are those of the state, and `count` includes those of the `ys`.
        """
        hooks: dict[int, list[Hook]] = {}
        for index, table in self._tables.items():
            has_changed, table.has_changed = table.has_changed, None
            if not table.is_inner:
                continue
            output = table.result()
            retains = output is not None and output.retains_grad
            wrapped = map(_unwrapped, table.values())
            found = [entry.hook for entry in wrapped if entry is not None and entry.can_wait]
            if not table.defers():
                is_partial = index in self._hooked or count > (index in cotangents)
                if is_partial and (retains or (found and has_changed is not False)):
                    raise CheckpointError(_PARTIAL)
                continue
            if retains and output is not None:
                counted = [cotangents[index]] if index in cotangents else []
                found.append(functools.partial(add_to_grad, output, counted))
            if found:
                hooks[index] = found
        return hooks


def _unwrapped(entry: Any) -> _Wrapped | None:
    """`spare_hooks` may have put a wrapper of its own around it."""
    entry = entry if isinstance(entry, _Wrapped) else getattr(entry, "hook", None)
    return entry if isinstance(entry, _Wrapped) else None


def refuse_deferred(hooks: Mapping[int, list[Hook]]) -> None:
    """A chain of recomputed nodes cannot call the hooks that have waited for a replay."""
    if hooks:
        raise CheckpointError(_PARTIAL)
