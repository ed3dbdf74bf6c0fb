"""The values that replays start from: inputs, states that cross a cut, and what is kept."""

import weakref

from torch import Tensor, nn

from .._storage import Held, Tier
from .._tensors import SMALL, whole
from .._torch.dispatch import hidden_from_dynamo
from .._torch.modes import without_modes
from .._torch.objects import base_of, version, version_witness_below_autograd
from . import errors, reasons
from .report import Usage


def is_weight(tensor: Tensor) -> bool:
    base = base_of(tensor)
    return isinstance(base, nn.Parameter) or (base.requires_grad and base.is_leaf)


class StoredValue:
    """Keeps one value for replays: where it is until that is written to, as a copy, or in a tier."""

    def __init__(self, tensor: Tensor, why_kept: str | None, usage: Usage) -> None:
        """The value is all of the storage of `tensor`."""
        self.is_held, self._counted = True, False
        self.nbytes, self.why_kept = tensor.untyped_storage().nbytes(), why_kept
        self.is_weight = is_weight(tensor)
        self.cuts = 0  # The number of cuts that need it.
        self.last_cut = -1  # The position of the latest of them.
        self._usage = usage
        self._base: Tensor | None = None
        self._in_tier: Held | None = None
        self._witness: Tensor | None = None  # It has the version counter of the program's tensor.
        self.share(tensor)

    @property
    def is_on_device(self) -> bool:
        return self._base is not None

    @property
    def shares_memory(self) -> bool:
        """Whether a write by the program would change it."""
        return self._witness is not None

    @property
    def is_in_use(self) -> bool:
        """Whether the program still has the tensor whose memory it shares."""
        return self.shares_memory and self._owner() is not None

    def share(self, tensor: Tensor) -> None:
        self._move(whole(tensor.untyped_storage()), None, version_witness_below_autograd(tensor))
        self._version, self._owner = version(tensor), weakref.ref(base_of(tensor))

    def offload(self, tier: Tier) -> None:
        if self._base is not None and self.nbytes > SMALL and tier.offloads(self._base):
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
        if self._is_freed():
            raise errors.freed()
        if self._is_updated():
            raise errors.updated(self.nbytes)
        return self._base

    def copy_in_case(self) -> None:
        """Stops sharing the program's memory, unless it is too late for that."""
        if self.shares_memory and not self._is_freed() and not self._is_updated():
            self._move(self.get().clone(), None)

    @hidden_from_dynamo
    def copy(self) -> None:
        if self.why_kept == reasons.INPUT:
            self.why_kept = reasons.OVERWRITTEN
            self._count(1)
        if self.shares_memory:
            with without_modes():
                self.copy_in_case()

    def copy_unless_weight(self) -> None:
        """Weights are often handed to NumPy for a log, and seldom to be written to."""
        if not self.is_weight:
            with without_modes():
                self.copy_in_case()

    def release(self) -> None:
        self._count(-1)
        self.is_held, self._base, self._in_tier, self._witness = False, None, None, None

    __del__ = release

    def _is_freed(self) -> bool:
        return self._base is not None and self._base.untyped_storage().nbytes() < self.nbytes

    def _is_updated(self) -> bool:
        return self._witness is not None and version(self._witness) != self._version

    def _move(
        self, base: Tensor | None, in_tier: Held | None, witness: Tensor | None = None
    ) -> None:
        self._count(-1)
        self._base, self._in_tier, self._witness = base, in_tier, witness
        self._count(1)

    def _count(self, sign: int) -> None:
        if self._counted != (sign > 0) and self.why_kept != reasons.INPUT:
            self._counted = sign > 0
            self._usage.add_stored(sign * self.nbytes, self.why_kept, on_device=self.is_on_device)
