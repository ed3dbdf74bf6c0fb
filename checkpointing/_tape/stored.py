"""The values that replays start from: inputs, states that cross a cut, and what is kept."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor, nn

from .._storage import Held, Tier
from .._tensors import SMALL, is_weight, storage_behind
from .._torch.dispatch import hidden_from_dynamo
from .._torch.modes import without_dispatch_modes, without_function_modes
from .._torch.objects import base_of, owners_of, version
from . import errors, reasons
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Value


class StoredValue:
    """Keeps one value for replays: in place until that is written to, as a copy, or in a tier."""

    __slots__ = (
        *("is_held", "nbytes", "why_kept", "is_weight", "cuts", "last_cut", "_usage", "_counted"),
        *("is_parameter", "is_a_copy"),
        *("_base", "_in_tier", "_version", "_owner", "_value", "is_permanent", "__weakref__"),
    )

    def __init__(self, value: "Value", tensor: Tensor, base: Tensor, usage: Usage) -> None:
        """`base` is the whole storage of the program's `tensor`, and has its version counter."""
        self.is_held, self._counted, self._usage = True, False, usage
        self.nbytes, self.why_kept, self._value = base.nbytes, value.why_kept, value.weak()
        self.is_permanent = False  # It cannot be computed again, so no cut releases it.
        self.is_weight = self.why_kept == reasons.INPUT and is_weight(tensor)
        self.is_parameter, self.is_a_copy = isinstance(base_of(tensor), nn.Parameter), False
        self.cuts = 0  # The number of cuts that need it.
        self.last_cut = -1  # The position of the latest of them.
        self._base: Tensor | None = None
        self._in_tier: Held | None = None
        self._version: int | None = None  # This is set while the memory is the program's.
        self.share(tensor, base)

    @property
    def is_on_device(self) -> bool:
        return self._base is not None

    @property
    def shares_memory(self) -> bool:
        """Whether a write by the program would change it."""
        return self._version is not None

    @property
    def is_in_use(self) -> bool:
        """Whether the program still has the tensor whose memory it shares."""
        return self.shares_memory and self._owner() is not None

    def is_only_for_replay(self) -> bool:
        """Whether nothing else holds its memory. An input is then counted from now on."""
        base = self._base
        if base is None or self.is_in_use or owners_of(base.untyped_storage()) > 1:
            return False
        if self.why_kept == reasons.INPUT and self._owner() is not None:
            return False  # It is one of the few small copies, of a tensor that the program has.
        if self.why_kept == reasons.INPUT and self.shares_memory:
            self.why_kept = reasons.RELEASED
            self._count(1)
            self._usage.counts.count(base)
        return True

    def sever(self) -> None:
        if self.is_held and (value := self._value()) is not None:
            self.is_permanent = True
            value.sever()

    def park(self, held: Held) -> None:
        self._move(None, held)

    def share(self, tensor: Tensor, base: Tensor) -> None:
        self._move(base, None)
        self._version, self._owner = version(base), weakref.ref(base_of(tensor))

    def offload(self, tier: Tier) -> None:
        if self._base is not None and self.nbytes > SMALL and tier.offloads(self._base):
            with without_function_modes(), without_dispatch_modes():
                self._move(None, tier.put([self._base]))

    def prefetch(self, *, together: bool) -> bool:
        """Returns whether it has anything to fetch."""
        if self._in_tier is not None:
            self._in_tier.prefetch(together=together)
        return self._in_tier is not None

    def get(self) -> Tensor:
        if self._in_tier is not None:
            return self._in_tier.get()[0]
        assert self._base is not None
        if self.shares_memory and self._is_freed():
            raise errors.freed()
        if self._is_updated():
            raise errors.updated(self.nbytes)
        return self._base

    def copy_in_case(self) -> None:
        """Stops sharing the program's memory, unless it is too late for that."""
        if self.shares_memory:
            with without_function_modes(), without_dispatch_modes():
                if not self._is_freed() and not self._is_updated():
                    self.use_copy(self.get().clone())

    def use_copy(self, copy: Tensor) -> None:
        """`copy` has what its memory held, which may have been written to since."""
        if self._base is not None:
            self._move(copy, None)
            self._usage.counts.count(copy)
            self.is_a_copy = True

    def before_backward_may_write(self, tensor: Tensor) -> None:
        """A custom Function may reuse the memory of what it has saved for a gradient."""
        base, value = self._base, self._value()
        if base is None or base.untyped_storage() is not tensor.untyped_storage():
            return
        is_constant = self.why_kept == reasons.INPUT and (
            self.is_weight or not tensor.requires_grad
        )
        is_read = value is not None and value.last_read > value.position
        if is_read and not is_constant and not self._is_freed() and not self._is_updated():
            self.use_copy(base.clone())

    @hidden_from_dynamo
    def copy(self) -> None:
        if self.why_kept == reasons.INPUT:
            self.why_kept = reasons.OVERWRITTEN
            self._count(1)
        self.copy_in_case()

    def release(self) -> None:
        self._count(-1)
        self.is_held, self._base, self._in_tier, self._version = False, None, None, None

    def __del__(self) -> None:
        if hasattr(self, "_version"):  # An interrupt may have cut `__init__` short.
            self.release()

    def _is_freed(self) -> bool:
        return self._base is not None and self._base.untyped_storage().nbytes() < self.nbytes

    def _is_updated(self) -> bool:
        if self._base is None or self._version in (None, version(self._base)):
            return False
        # After `t.data = other`, the version of `t` counts the updates of other memory.
        storage = self._base.untyped_storage()
        if (owner := self._owner()) is not None:
            return storage_behind(owner) is storage
        return owners_of(storage) > 1

    def _move(self, base: Tensor | None, in_tier: Held | None) -> None:
        self._count(-1)
        self._base, self._in_tier, self._version, self.is_a_copy = base, in_tier, None, False
        if base is not None:
            self._usage.stored_in[id(base.untyped_storage())] = self
        self._count(1)

    def _count(self, sign: int) -> None:
        if self._counted != (sign > 0) and self.why_kept != reasons.INPUT:
            self._counted = sign > 0
            if self.why_kept is not None:
                self._usage.add_kept(sign * self.nbytes, self.why_kept)
            elif self.is_on_device:
                self._usage.states += sign * self.nbytes
