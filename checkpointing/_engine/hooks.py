"""Keeps tensor hooks from being called where the plain loop's graph would not have reached them."""

import functools
import itertools
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from .._internals import AccumulateGrad, Node, after_backward, tensor_hooks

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
    leaves = [node.variable for node in queue if type(node) is AccumulateGrad]
    for tensor in (*tensors, *leaves):
        hooks = {} if tensor is None else tensor_hooks(tensor)
        for key, hook in list(hooks.items()):
            if not _is_spared(hook):
                hooks[key] = functools.partial(_unless_none, hook)
                after_backward(functools.partial(_put_back, hooks, key))


def _unless_none(hook: Hook, grad: Tensor | None) -> Any:
    return None if grad is None else hook(grad)


def _is_spared(hook: Hook | None) -> bool:
    return isinstance(hook, functools.partial) and hook.func is _unless_none


def _put_back(hooks: dict[int, Any], key: int) -> None:
    if _is_spared(hooks.get(key)):
        hooks[key] = hooks[key].args[0]
