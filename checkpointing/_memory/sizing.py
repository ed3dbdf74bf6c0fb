"""The bytes that a step's graph holds, that its forward makes, and that its backward needs."""

import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._operators import tensors_among
from .._storage import stored_bytes
from .._tensors import dense_part, is_plain, storage_of
from .._torch.functorch import is_wrapped
from .._torch.graph import Node, gradient_shapes, is_leaf_node, node_number, saved_tensors
from .._torch.node_names import is_cast, is_transpose

Storage = torch.UntypedStorage


def storage_bytes(storages: Iterable[Storage]) -> int:
    return sum(map(Storage.nbytes, storages))


def copy_bytes(tensors: Iterable[Tensor]) -> int:
    """What copies of `tensors` take."""
    return sum(stored_bytes(dense_part(tensor.detach())) for tensor in tensors)


def saved_storages(nodes: Iterable[Node]) -> set[Storage]:
    return {storage_of(tensor) for node in nodes for tensor in saved_tensors(node)}


def saved_casts(nodes: Iterable[Node]) -> dict[int, Storage]:
    """Saved copies of leaves in another precision, at most one for each leaf, by the leaf's id."""
    casts = {}
    for tensor in (tensor for node in nodes for tensor in saved_tensors(node)):
        if (maker := tensor.grad_fn) is not None and is_transpose(maker.name()):
            maker = maker.next_functions[0][0]
        if maker is not None and is_cast(maker.name()):
            source: Node = maker.next_functions[0][0]
            if is_leaf_node(source) and source.variable.itemsize > tensor.itemsize:
                casts[id(source.variable)] = storage_of(tensor)
    return casts


def gradients_in_flight(nodes: Sequence[Node], activations: Iterable[Storage]) -> int:
    """The most that backward adds as it crosses `nodes` and frees their `activations`.

    The sums for the leaves are not included.
    """
    order = sorted(nodes, key=node_number, reverse=True)
    saved = {node: saved_storages([node]) for node in order}
    last_user = {storage: node for node in order for storage in saved[node]}
    freed: Counter[Node] = Counter()
    for storage in activations:
        freed[last_user.get(storage)] += storage.nbytes()
    waiting: dict[Node, dict[int, int]] = {}
    largest = max((storage.nbytes() for storage in last_user), default=0)
    # A node may have thousands of outputs.
    gradient_bytes = functools.cache(functools.partial(_gradient_bytes, ragged=largest))
    alive = peak = 0
    for node in order:
        given, computes = max(gradient_bytes(node), default=0), bool(saved[node])
        # A formula makes about one temporary. A node that saved nothing hands on what it is given.
        passing = given if computes else 0
        for child, slot in node.next_functions:
            if child is None:
                continue
            size = gradient_bytes(child)[slot]
            if not is_leaf_node(child) and slot not in waiting.setdefault(child, {}):
                waiting[child][slot] = size
                alive += size
            elif computes or size != given:
                passing += size  # It is added to the gradient that waits there, and then freed.
            elif is_leaf_node(child):
                passing += size  # Autograd does not add in place to a view, as of `weight.T`.
        peak = max(peak, alive + passing)
        alive -= sum(waiting.pop(node, {}).values()) + freed[node]
    return peak


def _gradient_bytes(node: Node, ragged: int) -> list[int]:
    """The shape of a jagged gradient does not give its size, so that is taken to be `ragged`."""
    return [
        math.prod(shape) * dtype.itemsize if all(type(n) is int for n in shape) else ragged
        for shape, dtype in gradient_shapes(node)
    ]


class Allocations(TorchFunctionMode):
    """Follows the tensors that torch functions return while one step runs."""

    def __init__(self) -> None:
        super().__init__()
        self.peaks: Counter[str] = Counter()  # The most bytes at once, by device type.
        self.made: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._alive: Counter[str] = Counter()
        self._met: weakref.WeakSet[Storage] = weakref.WeakSet()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        self._met.update(_storages([*args, *(kwargs or {}).values()]))
        result = func(*args, **(kwargs or {}))
        for storage in _storages([result]):
            if storage not in self._met:
                self._count(storage)
        return result

    def _count(self, storage: Storage) -> None:
        kind, size = storage.device.type, storage.nbytes()
        self._met.add(storage)
        self.made.add(storage)
        self._alive[kind] += size
        self.peaks[kind] = max(self.peaks[kind], self._alive[kind])
        weakref.finalize(storage, self._alive.subtract, {kind: size})


def _storages(items: Any) -> list[Storage]:
    return [t.untyped_storage() for t in tensors_among(items) if is_plain(t) and not is_wrapped(t)]
