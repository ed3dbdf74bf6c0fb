"""The containers of the state stay the same objects, and are filled again at each boundary.

So a body that also knows one by another name, through a closure say, finds what it has put there.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor

from ..._errors import CheckpointError
from ..._torch.graph import Ownership
from ..._tree import Nest, flatten
from ..._tree.named import NamedObjects


class SharedContainers:
    """The containers of the state that the body can name. Replays borrow them from the caller.

    A replay makes its own copies of the others, which the loop therefore need not keep alive.
    """

    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body
        self._named: dict[int, Any] | None = None  # It is filled when a container is first met.
        self._shared: dict[int, Any] = {}
        self._borrowed: tuple[Nest, dict[int, Any]] | None = None  # What the caller had in them.

    def among(self, containers: Mapping[int, Any]) -> dict[int, Any]:
        if self._named is None and containers:
            items = NamedObjects([self._body]).items
            self._named = {id(item): item for item in items if _is_refillable(item)}
        named = self._named or {}
        shared = {number: c for number, c in containers.items() if id(c) in named}
        self._shared.update({id(container): container for container in shared.values()})
        return shared

    def finish(self) -> None:
        self._named = dict(self._shared)

    def borrow(self) -> None:
        if self._shared and self._borrowed is None:
            self._borrowed = _opened(self._shared.values())

    def give_back(self) -> None:
        if self._borrowed is not None:
            nest, containers = self._borrowed
            nest._replace(originals={}).into(containers, nest.tensors)
            self._borrowed = None


def replace_tensors(containers: Iterable[Any], table: Mapping[int, Tensor]) -> None:
    """Swaps the tensors in `containers` for those that `table` has under their ids."""
    nest, opened = _opened(containers)
    if any(id(tensor) in table for tensor in nest.tensors):
        nest.into(opened, [table.get(id(tensor), tensor) for tensor in nest.tensors])


def _opened(containers: Iterable[Any]) -> tuple[Nest, dict[int, Any]]:
    found: list[Any] = []
    nest = flatten(tuple(containers), open_modules=False, containers=found)
    return nest, dict(enumerate(found))


def _is_refillable(item: Any) -> bool:
    return not (isinstance(item, (Tensor, tuple)) or hasattr(type(item), "__array_interface__"))


class CompiledContainers:
    """Kernels return new containers. Each stands for the one that eager steps left in its place."""

    def __init__(self) -> None:
        self._staying: dict[int, Any] = {}

    def after_eager_steps(self, before: Mapping[int, Any], after: Mapping[int, Any]) -> None:
        self._staying = {number: c for number, c in after.items() if before.get(number) is c}

    def after_kernels(self, made: Mapping[int, Any]) -> dict[int, Any]:
        return {**made, **self._staying}


def refuse_computed_keys(containers: Iterable[Any], steps: Ownership) -> None:
    """A stored state copies no key, and one with a graph would keep that graph alive."""
    for container in containers:
        keys = container if isinstance(container, dict) else ()
        if any(isinstance(key, Tensor) and steps.owns(key.grad_fn) for key in keys):
            raise CheckpointError(
                "a dict in the state has as a key a tensor that a step has computed, which a "
                "replay cannot make again. Key it by a name or a position, or use "
                "checkpointing.rematerialize."
            )
