"""Keeps a custom Function's backward, which may be any Python code, faithful in a kernel."""

import collections
import functools
import inspect
from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._torch.graph import Edge, Node, function_of, search
from .._torch.objects import module_tables, version
from .._tree.code import assigned_outside, opcodes_of
from .._tree.objects import Found, is_library, parts, reachable
from .contents import Held, changes, held_by
from .graph_break import GraphBreak, Remedy
from .purity import Codes, globals_of

Gradients = Sequence[Tensor | None]

_FILLING = frozenset({"append", "appendleft", "extend", "insert", "setdefault", "update", "pop"})


class FunctionMask:
    """Multiplies the gradients into and out of `node` by a mask: one if autograd would run it.

    A kernel leaves out whatever depends only on cotangents that are None. But a Function may add a
    gradient of its own. So it must run, on zeros, whenever autograd would run it, and it must give
    nothing otherwise.
    """

    def __init__(self, node: Node, device: torch.device) -> None:
        self.mask = torch.ones((), dtype=torch.bool, device=device)
        self.none_edges: set[int] = set()  # The indices of the edges for which it returns None.
        node.register_prehook(self._scale)
        node.register_hook(self._leave)

    def _scale(self, grads: Gradients) -> tuple[Tensor | None, ...]:
        return tuple([None if grad is None else grad * self.mask for grad in grads])

    def _leave(self, grads: Gradients, _: Gradients) -> tuple[Tensor | None, ...]:
        self.none_edges = {index for index, grad in enumerate(grads) if grad is None}
        return self._scale(grads)


def receivers(root: Node, nodes: Collection[Node], masked: dict[Node, FunctionMask]) -> set[Node]:
    """The nodes under `root` that are sent a gradient other than None. `nodes` is its graph."""

    def follow(edge: Edge) -> list[Edge]:
        skipped = masked[edge[0]].none_edges if edge[0] in masked else ()
        return [child for i, child in enumerate(edge[0].next_functions) if i not in skipped]

    senders = [root, *(node for node in nodes if node in masked)]
    roots = (child for node in senders for child in follow((node, 0)))
    return {node for node, _ in search(roots, follow=follow).edges}


def backward_roots(nodes: Collection[Node]) -> list[Any]:
    """The backward of each of those Functions, and what its forward has left for it."""
    kept = [value for node in nodes for value in vars(node).values()]
    return [*(function_of(node).backward for node in nodes), *kept]


def refuse_side_effects(nodes: Collection[Node]) -> None:
    """Tracing runs a backward one extra time, so one that visibly has an effect is not traced."""
    for function in {inspect.unwrap(function_of(node).backward) for node in nodes}:
        if not inspect.isfunction(function) or is_library(function.__module__):
            continue
        code = function.__code__
        stores = opcodes_of(code)
        outer = [found.item for found in reachable([function], open_up=_variables)]
        fills = any(isinstance(item, (list, dict, set, collections.deque)) for item in outer) and (
            "STORE_SUBSCR" in stores or not _FILLING.isdisjoint(code.co_names)
        )
        if fills or "STORE_ATTR" in stores or "print" in code.co_names or assigned_outside(code):
            place = f"{code.co_filename}:{code.co_firstlineno}"
            raise GraphBreak(
                "calls a Function whose backward has a side effect", Remedy.OUTSIDE, place
            )


def _variables(item: Any) -> list[Any]:
    return [] if isinstance(item, nn.Module) else parts(item)


class BackwardValues:
    """What Functions read in backward. A kernel has the values from when the loop ran."""

    def __init__(self, roots: list[Any], codes: Codes) -> None:
        named_parts = functools.partial(_named_parts, {n for code in codes for n in code.co_names})
        self._then = [named := Held.of(Found(None), lambda: globals_of(codes))]
        for found in reachable([*roots, *named.then], open_up=named_parts):
            self._then.append(Held.of(found, functools.partial(named_parts, found.item)))

    def check(self) -> None:
        if changes(self._then):
            raise CheckpointError(
                "a value that a custom Function's backward can read has changed since the compiled "
                "loop ran. Change it after backward, or use compile=False."
            )


def _named_parts(names: set[str], item: Any) -> list[Any]:
    """Of a module's attributes, only those that the code names."""
    if isinstance(item, Tensor):
        return [version(item)]
    if isinstance(item, nn.Module) and "getattr" not in names:
        tables = vars(item), *module_tables(item)
        return [value for table in tables for name, value in table.items() if name in names]
    return held_by(item)
