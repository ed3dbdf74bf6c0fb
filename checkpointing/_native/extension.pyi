"""What the extension built from `csrc/` provides, and its twin too."""

from collections.abc import Set
from typing import Any

from torch import Tensor

from .protocol import Policy

NAME: str

class Counts:
    """The running totals of one region, in bytes unless they say otherwise."""

    operators: int  # The number recorded, which is also the position of the next one.
    recomputed: int  # The number run again.
    mass: int  # All the storages that autograd has ever saved.
    saved: int  # The part of those that it would hold now.
    most_saved: int
    resident: int  # The part of `saved` that is in memory and waits to be dropped.
    largest: int  # The largest storage that it has saved since the policy cleared this.
    storages: int  # The number of those that it would hold now.
    has_emptied: bool  # That number has fallen to zero since the policy cleared this.
    due_mass: int  # `on_due` is called before each operator while either of these is reached.
    due_position: int
    due_contexts: set[int]  # It is also called in any of these.

class Value:
    """One version of one storage."""

    nbytes: int
    position: int  # That of the operation that makes it, or -1.
    why_kept: str | None
    stored: Any  # The policy's `Stored`, or None.

    def sever(self) -> None:
        """Lets go of the operation that makes it, so it must stay stored."""

class Replay:
    """The operations that lead from stored values to wanted ones, in their original order."""

    def masses(self) -> list[int]:
        """For each operation, the bytes that autograd had saved before it."""

    def crossing_bytes(self) -> list[int]:
        """For each operation, the size of the state that a cut just before it would store."""

    def run(self, cuts: Set[int], /) -> int:
        """Restores the wanted storages, and returns the most bytes that it held at once.

        It calls `store_state` before each operation whose index is in `cuts`.
        """

    def restored_on_devices(self) -> list[Tensor]:
        """A base for each storage that it has restored on an accelerator."""

class Recorder:
    """Records one region of one thread, and provides its saved-tensor hooks."""

    why_paused: str | None  # While this is set, only writes are followed, and results are kept.

    def __init__(self, policy: Policy, counts: Counts, verify: bool, /) -> None: ...
    def start(self) -> None:
        """Begins to observe this thread."""

    def stop(self) -> None:
        """Ends that, if it has begun."""

    def close(self) -> None:
        """Forgets the live storages, and raises an error that observing has met."""

    def introduce(self, tensor: Tensor, /) -> None:
        """Autograd is saving that tensor, which may be a result of a call that has not ended."""

    def pack(self, tensor: Tensor, /) -> Any: ...
    def unpack(self, packed: Any, /) -> Tensor: ...
    def unpack_unchecked(self, packed: Any, /) -> Tensor:
        """Unpacks a tensor even if it has been updated in place."""

    def identity(self, packed: Any, /) -> Tensor | tuple[type, dict[str, Any]] | None:
        """An input that a custom Function saved, or its class and attributes if it has died.

        It is called before that Function's backward is given the tensor, which it may write to.
        """

    def revive(self, packed: Any, tensor: Tensor, /) -> Tensor:
        """Returns what takes the place of an input that has died: `tensor`, unless another has."""

    def cut(self, sever: bool, /) -> None:
        """Ends a block. With `sever`, the operations that no saved tensor needs are freed."""

    def drop(self, allowance: int, /) -> None:
        """Drops the oldest saved storages, until at most that many bytes are resident."""

    def history(self, length: int, /) -> tuple[list[int], list[int]]:
        """The contexts of the latest operations, and how the bytes in use change before each.

        The changes have one more entry, for the next operation. Earlier operations are forgotten.
        """

    def before_foreign_write(self, tensor: Tensor, /) -> None:
        """Calls `copy_unless_weight` on the stored value in that tensor's storage, if any."""

    def plan_replay(
        self, packed: Any, first_position: int, first_mass: int, makes_room: bool, /
    ) -> Replay:
        """Plans to restore `packed`, with what was saved before it since that position and mass.

        With `makes_room`, all other saved storages are dropped first.
        """

def has_callbacks() -> bool:
    """Whether anything observes this thread's operators."""

def is_pool_installed() -> bool:
    """Whether PyTorch's CPU allocator has been replaced."""
