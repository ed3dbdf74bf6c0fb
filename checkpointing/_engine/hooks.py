"""Keeps tensor hooks from being called where the plain loop's graph would not have reached them."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .._internals.graph import AccumulateGrad, Node, after_backward
from .._internals.objects import accumulation_hooks, tensor_hooks

Hook = Callable[[Tensor], Any]

_LONGEST_SEARCH = 1000  # nodes of the graph before the loop


def spare_hooks(tensors: Iterable[Tensor | None], nodes: Iterable[Node]) -> None:
    """For inputs that get no gradient. Autograd would call their hooks, and those of the leaves
    under their nodes, with None."""
    queue = list(nodes)
    seen = {None, *queue}
    for node in itertools.islice(queue, _LONGEST_SEARCH):
        for child, _ in node.next_functions:
            if child not in seen:
                seen.add(child)
                queue.append(child)
    leaves = {node: node.variable for node in queue if type(node) is AccumulateGrad}
    for tensor in (*tensors, *leaves.values()):
        if tensor is not None:
            _guard(tensor_hooks(tensor), lambda grad: grad is not None)
    for node, leaf in leaves.items():
        if hooks := accumulation_hooks(leaf):
            _guard(hooks, _arrival(node))


class _Guarded(NamedTuple):
    hook: Hook
    allows: Callable[[Any], bool]

    def __call__(self, tensor: Any) -> Any:
        return self.hook(tensor) if self.allows(tensor) else None


def _guard(hooks: dict[int, Any], allows: Callable[[Any], bool]) -> None:
    """For the rest of this backward. After one that failed, the next replaces what it left."""
    for key, hook in list(hooks.items()):
        hooks[key] = _Guarded(hook.hook if isinstance(hook, _Guarded) else hook, allows)
        after_backward(functools.partial(_put_back, hooks, key))


def _put_back(hooks: dict[int, Any], key: int) -> None:
    if isinstance(hook := hooks.get(key), _Guarded):
        hooks[key] = hook.hook


def _arrival(node: Node) -> Callable[[Any], bool]:
    """Tells whether `node` was last run with a gradient."""
    missed: list[bool] = []
    handle = node.register_prehook(lambda grads: missed.append(grads[0] is None))
    after_backward(handle.remove)
    return lambda _: not (missed and missed[-1])
