"""Which tensors from outside a region its function reads and writes, as the observer sees them."""

import weakref

from torch import Tensor

from .._errors import CheckpointError
from .._torch.dispatch import hidden_from_dynamo
from .._torch.modes import without_function_modes
from .._torch.objects import base_of, storage_address, version


class Accesses:
    def __init__(self) -> None:
        # These are addresses of storages. A stale one costs only memory.
        self.outside: set[int | None] = set()
        self.written: set[int | None] = set()
        # The tensors that are written to, each with whether it required grad before that.
        self.targets: dict[int, tuple[weakref.ref[Tensor], bool]] = {}
        self._weights: list[tuple[weakref.ref[Tensor], int, int | None]] = []
        self.accumulating: list[weakref.ref[Tensor]] = []  # The function adds to their `.grad`.
        # If it takes a gradient, it may also add to that of these, should they retain one.
        self.computed: list[weakref.ref[Tensor]] = []
        self._grads: list[tuple[Tensor, Tensor | None, int]] = []

    @hidden_from_dynamo
    def note(self, tensor: Tensor, writes: bool) -> None:
        with without_function_modes():
            base = base_of(tensor)
            self.outside.add(address := storage_address(tensor))
            if writes:
                self.written.add(address)
                self.targets.setdefault(id(base), (weakref.ref(base), base.requires_grad))
            elif base.requires_grad and base.is_leaf:
                self._weights.append((weakref.ref(base), version(base), address))
                self._grads.append((base, grad := base.grad, 0 if grad is None else version(grad)))
            elif tensor.requires_grad:
                self.computed.append(weakref.ref(tensor))

    def finish(self, arguments: list[weakref.ref[Tensor]], *, changes_gradients: bool) -> None:
        self.computed = [*self.computed, *arguments] if changes_gradients else []
        for leaf, grad, then in self._grads if changes_gradients else ():
            if leaf.grad is not grad or (grad is not None and version(grad) != then):
                self.accumulating.append(weakref.ref(leaf))
        self._grads = []

    def receiving_gradients(self) -> list[Tensor]:
        retaining = [t for ref in self.computed if (t := ref()) is not None and t.retains_grad]
        return retaining + [leaf for ref in self.accumulating if (leaf := ref()) is not None]

    def check_weights(self) -> None:
        """In half precision, verification would take an optimiser's step for rounding."""
        for reference, then, address in self._weights:
            weight = reference()
            if weight is not None and version(weight) != then and address not in self.written:
                raise CheckpointError(
                    f"a weight of shape {tuple(weight.shape)} that a checkpoint uses was updated "
                    "in place before backward, so the call cannot be replayed. Call backward "
                    "before the update (an optimiser step, say)."
                )
