"""Gives a replay the caller's own tensors in place of a stored state's copies, where it can.

A body may tell a tensor by its identity, as a dict of learning rates does. The original can serve
only while it is the same as the copy, and if no step changes it.
"""

import itertools
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..._tensors import SMALL, is_freed, is_plain, nbytes
from ..._torch.graph import Edge, edge_of, gradient_edge
from ..._torch.modes import without_modes
from ..._torch.objects import grad_mark, tensor_hooks, version
from ..._tree import Nest
from ..._tree.traits import traits_of
from ..proxies import detached_proxy
from ..segment import Segment
from .containers import SharedContainers
from .crossing import Crossing
from .entry import Boundary


@dataclass(eq=False)
class _Original:
    """A tensor that crossed directly, as it was when a state was stored."""

    tensor: weakref.ref[Tensor] | None  # This is None if a replay must not use it.
    version: int
    is_leaf: bool  # Whether it is a leaf that requires grad.
    grad: Tensor | weakref.ref[Tensor] | None  # A small one is copied.
    grad_mark: tuple[int, int] | None
    # Whether it is a computed tensor of the initial state that no step has updated or captured.
    is_forgotten: bool = False

    def get(self) -> Tensor | None:
        tensor = None if self.tensor is None else self.tensor()
        return tensor if tensor is not None and version(tensor) == self.version else None


class Identities(NamedTuple):
    """What is stored beside the copies of a state."""

    tensors: dict[int, _Original]  # Keyed by the index of the state tensor.
    containers: dict[int, Any]  # Those that the body can name, by their numbers.


class Originals:
    """The originals of one loop's stored states. `nearby` are the tensors that the body names."""

    def __init__(self, nearby: Mapping[int, Tensor], containers: SharedContainers) -> None:
        self.containers, self._nearby = containers, nearby
        self._noted: weakref.WeakSet[_Original] = weakref.WeakSet()
        self._captured: Mapping[Edge, Tensor] | None = None  # It is None in the forward pass.
        self._lent: dict[int, _Original] = {}  # Those in the state that was loaded last, by id.
        self._first: dict[int, _Original] | None = None  # Those of the initial state.

    def note(self, state: Crossing) -> Identities:
        tensors = {
            index: self._original(tensor)
            for index, tensor in enumerate(state.nest.tensors)
            if index in state.direct or not tensor.requires_grad
        }
        self._first = tensors if self._first is None else self._first
        return Identities(tensors, self.containers.among(state.containers))

    def forgotten(self) -> dict[int, Tensor]:
        """The tensors of `InitialCarry.forget` that are still alive, by their indices."""
        refs = {i: one.tensor for i, one in (self._first or {}).items() if one.is_forgotten}
        return {i: t for i, ref in refs.items() if ref is not None and (t := ref()) is not None}

    def finish(self, captured: Mapping[Edge, Tensor]) -> None:
        """Ends the forward pass. A replay would change again what the steps have changed."""
        self._captured = captured
        for original in self._noted:
            tensor = original.get()
            if tensor is None or (original.is_leaf and grad_mark(tensor) != original.grad_mark):
                original.tensor = None
        for original in (self._first or {}).values():
            if (tensor := original.get()) is not None and tensor.grad_fn is not None:
                original.is_forgotten = edge_of(tensor) not in captured
        self.containers.finish()

    def usable(self, copies: Nest, identities: Identities) -> dict[int, Tensor]:
        """The originals that can take the place of their copies, by their indices."""
        parts = copies.structure.parts
        traits = {part.detail: part.traits for part in parts if part.kind == "tensor"}
        # A replay would bind the attributes of these to its own tensors.
        owners = {b.detail for a, b in itertools.pairwise(parts) if a.kind == "linked"}
        return {
            index: tensor
            for index, original in identities.tensors.items()
            if (tensor := original.get()) is not None
            and index not in owners
            and traits_of(tensor) == traits[index]
            and self._can_replace(tensor, copies.tensors[index], original)
        }

    def resume(self, copies: Nest, identities: Identities) -> Crossing:
        """The state that a replay starts from."""
        tensors, direct, self._lent = list(copies.tensors), set(), {}
        usable = self.usable(copies, identities)
        for index, original in identities.tensors.items():
            copy = tensors[index]
            if (tensor := usable.get(index)) is not None:
                tensors[index], self._lent[id(tensor)] = tensor, original
                direct.update([index] if tensor.requires_grad else [])
            elif original.is_leaf:
                grad = original.grad() if isinstance(original.grad, weakref.ref) else original.grad
                copy.grad = None if grad is None else grad.clone()
                direct.add(index)
            elif original.is_forgotten:  # As in the forward pass, it is from outside, and no leaf.
                with torch.enable_grad():
                    tensors[index] = Boundary().enter([copy], None)[0]
                direct.add(index)
        self.containers.borrow()
        return Crossing(copies._replace(tensors=tensors), direct, identities.containers)

    def connect(self, segment: Segment) -> list[tuple[Tensor, Tensor]]:
        """Gives a recording from the first step an entry for each tensor of `InitialCarry.forget`.

        Returns those that are still alive, each with its proxy, since the body may capture them.
        """
        pairs, alive = [], self.forgotten()
        for index, given in segment.direct.items():
            if self._first and self._first[index].is_forgotten:
                proxy = detached_proxy(given) if given is alive.get(index) else given
                segment.entries[index] = gradient_edge(proxy)
                pairs += [(alive[index], proxy)] if index in alive else []
        return pairs

    def _original(self, tensor: Tensor) -> _Original:
        if (lent := self._lent.get(id(tensor))) is not None and lent.get() is tensor:
            return lent
        is_leaf = tensor.requires_grad and tensor.is_leaf
        grad: Any = tensor.grad if is_leaf else None
        if grad is not None:
            grad = grad.detach().clone() if nbytes([grad]) <= SMALL else weakref.ref(grad)
        reference = weakref.ref(tensor) if self._is_from_outside(tensor) else None
        mark = grad_mark(tensor) if is_leaf else None
        self._noted.add(original := _Original(reference, version(tensor), is_leaf, grad, mark))
        return original

    def _is_from_outside(self, tensor: Tensor) -> bool:
        """A tensor that a replay has made is nobody's original."""
        if self._captured is None or id(tensor) in self._nearby:
            return True
        return tensor.requires_grad and edge_of(tensor) in self._captured

    def _can_replace(self, tensor: Tensor, copy: Tensor, original: _Original) -> bool:
        assert self._captured is not None
        if tensor.requires_grad != copy.requires_grad or not is_plain(tensor) or tensor.is_meta:
            return False
        if original.is_forgotten:
            if tensor_hooks(tensor):  # Only a recording has a proxy, so it could be hooked again.
                return False
        elif tensor.requires_grad and self._captured.get(edge_of(tensor)) is not tensor:
            return False  # Its gradient would have nowhere to go.
        # A comparison stalls an accelerator, so there it takes a sign that identity may matter.
        if not (tensor.is_cpu or isinstance(tensor, nn.Parameter) or id(tensor) in self._nearby):
            return False
        # A write through `.data`, or by batch norm, raises no version.
        with without_modes():
            is_alike = tensor.dtype == copy.dtype and tensor.device == copy.device
            return is_alike and not is_freed(tensor) and torch.equal(tensor, copy)
