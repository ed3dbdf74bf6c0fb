"""Keeps a custom Function's backward, which may be any Python code, faithful in a kernel."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ..._errors import CheckpointError
from ..._internals.graph import Node, function_of
from ..purity import Untraceable, check_unchanged, contents_under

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


class BackwardValues:
    """The Python objects that those Functions can read in backward, as a kernel has them."""

    def __init__(self, nodes: Collection[Node]) -> None:
        self._roots = [function_of(node).backward for node in nodes]
        self._roots += [v for n in nodes for v in vars(n).values() if not isinstance(v, Tensor)]
        self._then = contents_under(self._roots)

    def check(self) -> None:
        try:
            check_unchanged(self._then, contents_under(self._roots))
        except Untraceable:
            raise CheckpointError(
                "a Python object that a custom Function's backward can read has changed since the "
                "compiled loop ran. Make the value a tensor, change it after backward, or use "
                "compile=False."
            ) from None
