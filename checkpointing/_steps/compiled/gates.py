"""Keeps a custom Function's backward, which may be any Python code, faithful in a kernel."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._errors import CheckpointError
from ..._internals.graph import Node, function_of
from ..._internals.objects import module_tables, version
from ..._reach import named_globals, reachable
from ..purity import Codes, Contents, Untraceable, check_unchanged, held_by

Gradients = Sequence[Tensor | None]


class Gate:
    """Multiplies what goes into and out of `node` by a seed, which is one where backward gets to.

    Kernels drop what only absent cotangents lead to. A Function may add gradient of its own, so it
    must run, on zeros, whenever autograd would run it, and must give nothing otherwise.
    """

    def __init__(self, node: Node, device: torch.device) -> None:
        self.seed = torch.ones((), dtype=torch.bool, device=device)
        self.barren: set[int] = set()  # the edges for which it returns None
        node.register_prehook(self._scale)
        node.register_hook(self._leave)

    def _scale(self, grads: Gradients) -> tuple[Tensor | None, ...]:
        return tuple([None if grad is None else grad * self.seed for grad in grads])

    def _leave(self, grads: Gradients, _: Gradients) -> tuple[Tensor | None, ...]:
        self.barren = {index for index, grad in enumerate(grads) if grad is None}
        return self._scale(grads)


def fed(root: Node, nodes: Collection[Node], gates: dict[Node, Gate]) -> set[Node]:
    """Those under `root`, whose graph is `nodes`, that are sent a gradient other than None."""
    queue, seen = [root, *(node for node in nodes if node in gates)], set()
    for node in queue:
        barren = gates[node].barren if node in gates else ()
        for index, (child, _) in enumerate(node.next_functions):
            if child is not None and child not in seen and index not in barren:
                seen.add(child)
                queue.append(child)
    return seen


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
        except Untraceable:
            raise CheckpointError(
                "a value that a custom Function's backward can read has changed since the compiled "
                "loop ran. Change it after backward, or use compile=False."
            ) from None

    def _read(self) -> Contents:
        named = [value for pair in self._codes.items() for value in named_globals(*pair)]
        items = reachable([*self._roots, *named], open_up=self._parts)
        return [(None, named), *((item, self._parts(item)) for item in items)]

    def _parts(self, item: Any) -> list[Any]:
        """Of a module's attributes, only those that the code names."""
        if isinstance(item, Tensor):
            return [version(item)]
        if isinstance(item, nn.Module) and "getattr" not in self._names:
            tables = vars(item), *module_tables(item)
            return [v for table in tables for name, v in table.items() if name in self._names]
        return held_by(item)
