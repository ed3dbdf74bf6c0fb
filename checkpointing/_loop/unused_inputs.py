"""Keeps autograd from running the user's code for inputs that the loss does not depend on.

The loop's node has an edge to every input. For one that gets no gradient, autograd would call its
hooks with None, and the custom Functions that it came from with zeros, where the plain loop's
backward would not have come at all.
"""

import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor

from .._torch.graph import (
    Edge,
    Node,
    after_backward,
    backward_id,
    function_of,
    is_leaf_node,
    search,
)
from .._torch.hook_tables import skip_backward_unless
from .._torch.objects import accumulation_hooks, tensor_hooks

_PACKAGE = __name__.partition(".")[0]

# The edges that each running backward has searched, so that many loops in a row search them once.
_searched: weakref.WeakValueDictionary[int, set[Edge]] = weakref.WeakValueDictionary()


def spare_hooks(tensors: Iterable[Tensor | None], nodes: Iterable[Node]) -> None:
    """Makes the hooks of `tensors`, and the leaves and Functions under `nodes`, skip None."""
    edges = _unsearched([(node, 0) for node in nodes])
    leaves = {node: node.variable for node, _ in edges if is_leaf_node(node)}
    for tensor in (*tensors, *leaves.values()):
        if tensor is not None:
            _make_conditional(tensor_hooks(tensor), lambda grad: grad is not None)
    for node, leaf in leaves.items():
        if hooks := accumulation_hooks(leaf):
            _make_conditional(hooks, _arrival(node))
    for node in {node for node, _ in edges}:
        # Our own Functions expect None, and a loop's node has its own inputs to spare.
        if (function := function_of(node)) and function.__module__.partition(".")[0] != _PACKAGE:
            skip_backward_unless(node, _arrival(node))


def _unsearched(roots: list[Edge]) -> list[Edge]:
    if not roots:
        return []
    if (searched := _searched.get(key := backward_id())) is None:
        searched = _searched[key] = set()
        after_backward(searched.clear)  # The callback is what keeps the set alive.
    found = search(roots, follow=lambda edge: () if edge in searched else edge[0].next_functions)
    edges = [edge for edge in found.edges if edge not in searched]
    searched.update(edges)
    return edges


class _ConditionalHook(NamedTuple):
    hook: Callable[[Tensor], Any]
    allows: Callable[[Any], bool]

    def __call__(self, tensor: Any) -> Any:
        return self.hook(tensor) if self.allows(tensor) else None


def _make_conditional(hooks: dict[int, Any], allows: Callable[[Any], bool]) -> None:
    """Wraps `hooks` until this backward ends. A wrapper that a failed backward left is replaced."""
    for key, hook in list(hooks.items()):
        hooks[key] = _ConditionalHook(
            hook.hook if isinstance(hook, _ConditionalHook) else hook, allows
        )
        after_backward(functools.partial(_put_back, hooks, key))


def _put_back(hooks: dict[int, Any], key: int) -> None:
    if isinstance(hook := hooks.get(key), _ConditionalHook):
        hooks[key] = hook.hook


def _arrival(node: Node) -> Callable[[Any], bool]:
    """Returns a function that tells whether `node` was last run with a gradient."""
    missed: list[bool] = []
    handle = node.register_prehook(lambda grads: missed.append(all(g is None for g in grads)))
    after_backward(handle.remove)
    return lambda _: not (missed and missed[-1])
