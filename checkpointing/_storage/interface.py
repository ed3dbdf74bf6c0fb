"""What the engine asks of storage.

A tier and its stored states may pass between threads, as they do between forward and backward on
an accelerator, but are used by one thread at a time.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor


class Held(Protocol):
    """One state's tensors, waiting somewhere. Dropping the last reference frees them."""

    def prefetch(self, *, together: bool = False) -> None:
        """Hint that `get` comes soon. That cancels earlier hints, unless `together` is true."""

    def get(self) -> list[Tensor]:
        """Return fresh tensors, on their own devices and ready for the current stream."""


class Tier(Protocol):
    """The place where one loop keeps its states."""

    in_flight: int
    """The most extra copies of a state's offloaded tensors on the compute device at once."""

    def put(self, tensors: Sequence[Tensor]) -> Held:
        """Store detached tensors. The caller may update or drop them as soon as this returns."""

    def offloads(self, tensor: Tensor) -> bool:
        """Whether a stored copy of `tensor` leaves its device."""

    def flush(self) -> None:
        """Finish storing: free what was staged, wait for writes, and raise if one failed."""

    def close(self) -> None:
        """End background work and remove all files. The tier can be used again."""
