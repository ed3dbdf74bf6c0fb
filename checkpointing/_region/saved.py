"""What autograd holds in place of a tensor that it has saved inside a region."""

import weakref
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._tensors import is_plain
from .._torch.graph import is_saving_its_tensors, next_node_number, node_number
from .._torch.objects import version, version_alias


class Saved:
    """Holds `tensor` until it is dropped, and again from the replay until backward has used it."""

    counter: Tensor | None = None  # Once it is dropped, this shares its version counter.
    sketch: Any = None
    replayed_sketch: Any = None  # It is compared when a node asks for the tensor.
    identity: Any = None  # Its class and attributes, if a custom Function could miss them.
    is_dropped = False
    is_final = False  # Whether it keeps the replay's tensor, since there will be no other replay.
    _memory: tuple[Any, ...] | None = None

    def __init__(self, tensor: Tensor, *, checks_version: bool = True) -> None:
        self.number = next_node_number()  # The tensors of one node share this.
        # A node that held its own result would be a cycle.
        is_result = (node := tensor.grad_fn) is not None and (
            node_number(node) + 1 >= self.number or is_saving_its_tensors(node)
        )
        self.tensor: Tensor | None = tensor.detach() if is_result else tensor
        self.version = version(tensor) if checks_version else None
        self.requires_grad, self.original = tensor.requires_grad, weakref.ref(tensor)

    def held(self) -> Tensor:
        self.check_version()
        assert self.tensor is not None
        return self.tensor

    def drop(self) -> None:
        tensor, self.tensor, self.is_dropped = self.tensor, None, True
        assert tensor is not None
        self.metadata = tensor.shape, tensor.dtype, tensor.device
        if not is_plain(tensor):
            return
        if vars(tensor):
            self.identity = type(tensor), vars(tensor)
        if not (tensor.is_conj() or tensor.is_neg()):
            storage = weakref.ref(tensor.untyped_storage())
            self._memory = storage, tensor.storage_offset(), tensor.shape, tensor.stride()
        if self.version is not None:
            self.counter = version_alias(tensor)

    def survivor(self) -> Tensor | None:
        """The dropped tensor, if the program still has its memory and may have written to that."""
        if self._memory is None or (storage := self._memory[0]()) is None or not storage.nbytes():
            return None
        _, dtype, device = self.metadata
        return torch.empty(0, dtype=dtype, device=device).set_(storage, *self._memory[1:])

    def check_version(self) -> None:
        """Autograd makes this check only where there are no hooks."""
        counter = self.counter if self.is_dropped else self.tensor
        if counter is not None and self.version is not None and version(counter) != self.version:
            shape = tuple(self.metadata[0] if self.is_dropped else counter.shape)
            raise CheckpointError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {shape} that was saved in a checkpoint is "
                f"at version {version(counter)}, and was at version {self.version}. Autograd "
                "refuses that without a checkpoint too. Update it out of place, or after backward."
            )
