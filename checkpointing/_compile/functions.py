"""Keeps a custom Function's backward, which may be any Python code, faithful in a kernel."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._objects import reachable
from .._torch.graph import Edge, Node, function_of, search
from .._torch.objects import module_tables, version
from .graph_break import GraphBreak
from .purity import Codes, Contents, check_unchanged, globals_of, held_by

Gradients = Sequence[Tensor | None]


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


class BackwardValues:
    """What Functions read in backward. A kernel has the values from when the loop ran."""

    def __init__(self, roots: list[Any], codes: Codes) -> None:
        self._roots, self._codes = roots, codes
        self._names = {name for code in codes for name in code.co_names}
        self._then = self._read()

    def check(self) -> None:
        try:
            check_unchanged(self._then, self._read())
        except GraphBreak:
            raise CheckpointError(
                "a value that a custom Function's backward can read has changed since the compiled "
                "loop ran. Change it after backward, or use compile=False."
            ) from None

    def _read(self) -> Contents:
        named = globals_of(self._codes)
        items = reachable([*self._roots, *named], open_up=self._parts)
        return [(None, named), *((item, self._parts(item)) for item, _ in items)]

    def _parts(self, item: Any) -> list[Any]:
        """Of a module's attributes, only those that the code names."""
        if isinstance(item, Tensor):
            return [version(item)]
        if isinstance(item, nn.Module) and "getattr" not in self._names:
            tables = vars(item), *module_tables(item)
            return [v for table in tables for name, v in table.items() if name in self._names]
        return held_by(item)
