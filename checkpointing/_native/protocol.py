"""What a recorder asks of the policy. No operator that the policy runs is recorded.

A `base` is a flat tensor over the whole of a storage. A `why` says why something is kept, in the
report's words.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from .._operators import Operator

if TYPE_CHECKING:
    from .extension import Value


class Stored(Protocol):
    """What the policy puts in `Value.stored`."""

    is_held: bool

    def get(self) -> Tensor:
        """A base that holds the value. It must not be written to."""

    def copy(self) -> None:
        """An operator is about to write to the storage that the value was in."""

    def copy_unless_weight(self) -> None:
        """Something other than an operator may write to that storage from now on."""


class Policy(Protocol):
    INPUT: str  # The `why` of a value from outside the region.
    FOREIGN: str  # The `why` of memory that something other than an operator may have written.
    UNUSUAL: str  # The `why` of results of tensors that are not plain.

    # These are called before an operator runs.

    def on_due(self, context: int) -> None:
        """A threshold in the `Counts` has been reached. `context` identifies the place."""

    def note_stream(self, device: torch.device) -> None:
        """The operator runs on the current stream of that device, which may be a new one."""

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """The plain tensors that change when an operator writes to one that is not plain."""

    def why_not_recorded_without_grad(self) -> str | None:
        """Grad is disabled."""

    def why_not_copied(self, value: "Value", tensor: Tensor) -> str | None:
        """The operator updates a value from before the latest cut, which nothing has read."""

    def why_not_gathered(self, count: int) -> str | None:
        """The operator joins tensors, of which that many are from before the latest cut."""

    def snapshot(self, tensor: Tensor) -> Tensor | None:
        """What to record in place of a tensor that NumPy may share. None trusts it from now on."""

    def store(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        """The value is needed, and crosses the latest cut or cannot be computed.

        `base` shares the version counter of `tensor`.
        """

    def flags(self, operator: Operator, dtype: torch.dtype) -> Any:
        """The global settings for that operator, whose first tensor has that type."""

    def before_draw(
        self, operator: Operator, arguments: Sequence[Any]
    ) -> Callable[[list[Any]], list[Any]] | None:
        """What repeats a random operator with the same draws, unless it draws nothing."""

    def after_draw(self, repeat: Any, result: Tensor) -> Callable[[list[Any]], list[Any]]:
        """What takes the place of `repeat`, now that the operator has given that first result."""

    # These serve the saved-tensor hooks.

    def why_unknown(self, tensor: Tensor) -> str | None:
        """Autograd saves a tensor that no operator has shown. None takes it for an input."""

    def pack_unusual(self, tensor: Tensor, is_output: bool) -> Any:
        """Packs a tensor that is not plain."""

    def unpack_unusual(self, packed: Any, checks_version: bool) -> Tensor: ...

    def identity_of_unusual(self, packed: Any) -> Tensor | None: ...

    def keep(self, value: "Value", base: Tensor) -> None:
        """A saved storage cannot be dropped."""

    def keep_reassigned(self, tensor: Tensor) -> object:
        """A saved tensor has been given other `.data`. It is counted while the result lives."""

    def sketch(self, base: Tensor) -> Any:
        """A few numbers that stand for the contents."""

    def restore(self, packed: Any, position: int, mass: int, is_stored: bool) -> None:
        """Backward needs a dropped tensor, which was saved at that position and mass."""

    # These are called during a replay.

    def set_flags(self, flags: Any) -> None: ...

    def store_state(self, position: int, mass: int, state: list[tuple["Value", Tensor]]) -> None:
        """The replay has reached one of the cuts that it was given."""

    def verify(
        self, expected: Any, actual: Any, dtype: torch.dtype, made_by: Operator | None
    ) -> None:
        """Compares two sketches of one storage."""

    def refusal(self, cause: str, *details: Any) -> Exception:
        """The error for "version" and a shape, for "size" and an operator, or for "lost"."""
