"""Measures the memory of steps, from their graphs and from the tensors that they make."""

import math
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._internals import Node, gradient_shapes, node_number, saved_tensors
from .._tensors import dense_part, is_plain

Storage = torch.UntypedStorage

# Host memory, measured as resident size: a node with its saved variables, and a tensor's header.
NODE_BYTES, TENSOR_BYTES = 900, 300


def storage_of(tensor: Tensor) -> Storage:
    return (tensor if is_plain(tensor) else dense_part(tensor.detach())).untyped_storage()


def saved_storages(nodes: Iterable[Node]) -> set[Storage]:
    return {storage_of(tensor) for node in nodes for tensor in saved_tensors(node)}


def gradient_bytes(node: Node) -> list[int]:
    return [math.prod(shape) * dtype.itemsize for shape, dtype in gradient_shapes(node)]


def gradients_in_flight(nodes: Sequence[Node], skipped: Callable[[Node], bool]) -> int:
    """The most bytes of gradients alive as backward crosses `nodes`, but for `skipped` ones'."""
    waiting: dict[Node, dict[int, int]] = {}
    alive = peak = 0
    for node in sorted(nodes, key=node_number, reverse=True):
        made = 0
        for child, slot in node.next_functions:
            if child is not None and not skipped(child):
                size = gradient_bytes(child)[slot]
                if slot in waiting.setdefault(child, {}):
                    made += size  # added to the one that waits, then freed
                else:
                    waiting[child][slot] = size
                    alive += size
        # A derivative's formula makes about one temporary of the size of what it is given.
        peak = max(peak, alive + made + max(gradient_bytes(node), default=0))
        alive -= sum(waiting.pop(node, {}).values())
    return peak


class Allocations(TorchFunctionMode):
    """The most bytes alive at once among the tensors that torch functions return."""

    def __init__(self) -> None:
        super().__init__()
        self.peaks: dict[str, int] = {}  # by the type of device
        self._alive: dict[str, int] = {}
        self._met: weakref.WeakKeyDictionary[Storage, object] = weakref.WeakKeyDictionary()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        for storage in _storages([*args, *(kwargs or {}).values()]):
            self._met.setdefault(storage, None)
        result = func(*args, **(kwargs or {}))
        for storage in _storages([result]):
            if storage not in self._met:
                kind, size = storage.device.type, storage.nbytes()
                self._count(kind, size)
                self._met[storage] = weakref.finalize(storage, _uncount, self._alive, kind, size)
        return result

    def _count(self, kind: str, size: int) -> None:
        self._alive[kind] = self._alive.get(kind, 0) + size
        self.peaks[kind] = max(self.peaks.get(kind, 0), self._alive[kind])


def _uncount(alive: dict[str, int], kind: str, size: int) -> None:
    alive[kind] -= size


def _storages(items: Iterable[Any]) -> Iterable[Storage]:
    for item in items:
        if isinstance(item, (tuple, list)):
            yield from _storages(item)
        elif isinstance(item, Tensor) and is_plain(item):
            if torch.func.debug_unwrap(item, recurse=False) is item:
                yield item.untyped_storage()
