"""Moves the hooks that the caller puts on the final state into the replay of the last steps.

In the plain loop such a hook runs after the body's own, and sees the tensor's whole gradient. That
includes what comes from the last `y` and from the other results, which the loop's node never shows.
"""

import collections
import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._errors import CheckpointError
from ..._operators import tensors_among
from ..._torch.graph import Node, is_wanted
from ..._torch.hook_tables import connect_hook_table, has_hook_table, set_hook_table
from ..._tree.objects import is_library
from ..gradients import Cotangents
from .hooks import Hook
from .readers import Readers
from .retained import add_to_grad

_PARTIAL = (
    "a result of a loop retains its gradient or has a hook that uses it, and that would see only a "
    "part of the gradient, as the tensor is a view, the hook is one of PyTorch's own, or the loop "
    "runs with create_graph=True or compile=True. Do it on a clone of the result, or run the plain "
    "loop with block_size=0."
)


class _Table(collections.OrderedDict[int, Any]):
    """The hooks of one output of the loop's node. It wraps each as it is registered."""

    def __init__(self, node: Node, *, is_inner: bool, can_defer: bool) -> None:
        super().__init__()
        self._node, self.is_inner, self.can_defer = weakref.ref(node), is_inner, can_defer
        self.zeros: Callable[[], Tensor] | None = None  # It is set with the first hook.

    def attach(self, result: Tensor) -> None:
        self._result = weakref.ref(result)
        set_hook_table(result, self)

    def result(self) -> Tensor | None:
        """None if it is gone, or if an in-place update has given it another history."""
        result = self._result()
        return result if result is not None and has_hook_table(result, self) else None

    def __setitem__(self, key: int, hook: Any) -> None:
        if self.zeros is None and (result := self.result()) is not None:
            self.zeros = _like(result)
            connect_hook_table(result)
        if key not in self and not isinstance(hook, _Wrapped):
            hook = _Wrapped(hook, weakref.ref(self), is_the_bodys=False)
        super().__setitem__(key, hook)

    def is_watched(self) -> bool:
        retains = (result := self.result()) is not None and result.retains_grad
        return retains or any(entry.uses_gradient for entry in self.of_caller())

    def of_caller(self) -> list["_Wrapped"]:
        """`spare_hooks` may have put a wrapper of its own around each."""
        hooks = [h if isinstance(h, _Wrapped) else getattr(h, "hook", None) for h in self.values()]
        return [hook for hook in hooks if isinstance(hook, _Wrapped) and not hook.is_the_bodys]

    def is_replayed(self) -> bool:
        """Whether the running backward goes through the node, and does not just stop there."""
        node = self._node()
        return node is not None and any(is_wanted(child) for child, _ in node.next_functions)

    def defers(self) -> bool:
        return self.is_inner and self.can_defer and not torch.is_grad_enabled()


class _Wrapped:
    def __init__(self, hook: Hook, table: weakref.ref[_Table], *, is_the_bodys: bool) -> None:
        self.hook, self._table, self.is_the_bodys = hook, table, is_the_bodys
        # A library's hook may prepare for the backward, as FSDP's gathers the weights, or ask the
        # engine about it. So it cannot wait, unless it is a mere operator.
        function = hook.func if isinstance(hook, functools.partial) else hook
        is_operator = isinstance(function, types.BuiltinFunctionType)
        self.can_wait = is_operator or not is_library(getattr(function, "__module__", None))
        self.uses_gradient = True  # This is assumed until a call shows otherwise.
        self.has_run = False  # Whether it was called ahead of the node, in the running backward.

    def __call__(self, grad: Tensor | None) -> Any:
        if grad is None or (table := self._table()) is None:
            return None
        if (self.is_the_bodys or (self.can_wait and table.defers())) and table.is_replayed():
            return None
        if not (table.is_inner or torch.is_grad_enabled()):
            return self.hook(grad)
        with _Uses(grad) as uses:
            holders = sys.getrefcount(grad)
            result = self.hook(grad)
            is_kept = sys.getrefcount(grad) - (result is grad) > holders
        is_changed = result is not None and result is not grad
        self.has_run, self.uses_gradient = True, uses.found or is_kept or is_changed
        return result


class _Uses(TorchFunctionMode):
    """Finds whether a hook computes with its gradient. One that does not may be given any."""

    def __init__(self, grad: Tensor) -> None:
        super().__init__()
        self._id, self.found = id(grad), False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        # An attribute such as its shape says nothing of its values.
        if getattr(func, "__name__", "") != "__get__" or isinstance(result, Tensor):
            self.found |= self._id in map(id, tensors_among([*args, *(kwargs or {}).values()]))
        return result


class ResultHooks:
    """Looks after the hooks of the final state's tensors, which `node` has computed.

    `results` are keyed by their indices. Those at the indices `inner` may get a gradient from their
    `readers`, or have hooks from the body. `of_body` has the hooks from the last steps. A replay
    can call the hooks of those in `deferring`.
    """

    def __init__(
        self,
        node: Node,
        results: Mapping[int, Tensor],
        inner: Collection[int],
        readers: Readers,
        of_body: Mapping[int, list[Hook]],
        deferring: Collection[int],
    ) -> None:
        self._tables: dict[int, _Table] = {}
        self._hooked, self._readers = set(of_body), readers
        for index, result in results.items():
            table = self._tables[index] = _Table(
                node, is_inner=index in inner, can_defer=index in deferring
            )
            table.attach(result)
            # A replay registers these again, so they serve a backward that stops at the result.
            for hook in of_body.get(index, ()):
                result.register_hook(_Wrapped(hook, weakref.ref(table), is_the_bodys=True))

    def add_listed(self, node: Node, ys: Mapping[int, Tensor], read: Collection[int]) -> None:
        """The index of a listed `y` is the complement of its number, and so is negative."""
        for leaf, y in ys.items():
            self._tables[~leaf] = _Table(node, is_inner=leaf in read, can_defer=True)
            self._tables[~leaf].attach(y)

    def follow(self, node: Node, result: Tensor, alias: Tensor) -> None:
        """The caller gets `alias` in place of `result`."""
        for index, table in self._tables.items():
            if table.result() is result:
                self._tables[index] = _Table(
                    node, is_inner=table.is_inner, can_defer=table.can_defer
                )
                self._tables[index].attach(alias)

    def deferred(self, cotangents: Cotangents) -> dict[int, list[Hook]]:
        """The hooks that the replay must call, by the index of the state tensor."""
        hooks: dict[int, list[Hook]] = {}
        grads = cotangents.state | {~leaf: grad for leaf, grad in cotangents.ys.items()}
        for index, table in self._tables.items():
            if not table.is_inner:
                continue
            found, is_partial = list[Hook](), self._is_partial(index, cotangents)
            for entry in table.of_caller():
                if entry.can_wait and table.defers():
                    found.append(entry.hook)
                elif is_partial:
                    if not entry.has_run and table.zeros is not None:
                        entry(table.zeros())
                    if entry.uses_gradient:
                        raise CheckpointError(_PARTIAL)
                entry.has_run = False
            if (output := table.result()) is not None and output.retains_grad:
                if table.defers():
                    counted = [grads[index]] if index in grads else []
                    found.append(functools.partial(add_to_grad, output, counted))
                elif is_partial:
                    raise CheckpointError(_PARTIAL)
            if found:
                hooks[index] = found
        return hooks

    def refuse_second_gradients(self, replayed: Mapping[int, Tensor]) -> None:
        """`replayed` are a replay's tensors for some results, in a derivative of a gradient.

        That comes back to such a tensor if a node has saved it, as `tanh` saves its result.
        """
        for index, tensor in replayed.items():
            table = self._tables.get(index)
            if table is not None and tensor.requires_grad and table.is_watched():
                tensor.register_hook(functools.partial(_refuse_second, itertools.count()))

    def _is_partial(self, index: int, cotangents: Cotangents) -> bool:
        """Whether the tensor's gradient is added to, or changed, inside the loop."""
        if index < 0:
            return sum(map(len, cotangents)) > (~index in cotangents.ys)
        state, ys = self._readers.get(index, (set(), set()))
        is_read = not (state.isdisjoint(cotangents.state) and ys.isdisjoint(cotangents.ys))
        return is_read or (index in self._hooked and index in cotangents.state)


def _like(tensor: Tensor) -> Callable[[], Tensor]:
    shape = () if tensor.is_nested else tensor.shape
    return functools.partial(torch.zeros, shape, dtype=tensor.dtype, device=tensor.device)


def _refuse_second(calls: Iterator[int], grad: Tensor | None) -> None:
    if grad is not None and next(calls):
        raise CheckpointError(_PARTIAL)


def refuse_deferred(hooks: Mapping[int, list[Hook]]) -> None:
    """A chain of recomputed nodes cannot call the hooks that have waited for a replay."""
    if hooks:
        raise CheckpointError(_PARTIAL)
