"""What a recorder asks of the policy. No operator that the policy runs is recorded.

A `base` is a flat tensor over the whole of a storage. A `why` says why something is kept, in the
report's words.
"""

from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from .._operators import Estimate, Operator

if TYPE_CHECKING:
    from .extension import Value


class Stored(Protocol):
    """What the policy puts in `Value.stored`."""

    is_held: bool

    def get(self) -> Tensor:
        """A base that holds the value. It must not be written to."""

    def copy(self) -> None:
        """An operator is about to write to the storage that the value was in."""


class Policy(Protocol):
    INPUT: str  # The `why` of a value from outside the region.
    FOREIGN: str  # The `why` of memory that something other than an operator may have written.
    UNUSUAL: str  # The `why` of results of tensors that are not plain.
    ASKED: str  # The `why` of results of `kept_operators`.
    EFFECTS: str  # The `why` of results of an opaque call whose kernel has had an effect.
    COMPILED: str  # The `why` of results of compiled code.
    BUFFER: str  # The `why` of a buffer that is filled in parts, and of the copies of those.

    # These are called before an operator runs.

    def on_due(self, context: int, in_use: int) -> None:
        """The block may end, by a threshold in the `Counts`. `context` identifies the place.

        A cut would store about `in_use` bytes or more. That is the size of the latest results, or
        of the largest argument that the block has made.
        """

    def make_room(self, incoming: int) -> None:
        """The operator is expected to allocate that many bytes, and so to exceed `due_bytes`."""

    def estimate(
        self,
        operator: Operator,
        tensors: Sequence[tuple[int, Sequence[int], int]],
        integers: Mapping[int, Sequence[int]],
        is_on_host: bool,
    ) -> Estimate:
        """The operator is called with shapes that are new."""

    def is_library(self, code: CodeType) -> bool:
        """Whether a site lies in the caller of that code instead."""

    def site(self, code: CodeType | None, line: int, operator: Operator | None) -> int:
        """The number of a new site. 0 stands for small tensors, and 1 for the policy's own."""

    def note_function(self, result: Tensor) -> None:
        """The operator is the first to read that tensor, which a custom Function has made."""

    def note_stream(self, device: torch.device) -> None:
        """The operator runs on the current stream of that device, which may be a new one."""

    def parts(self, tensor: Tensor) -> list[Tensor]:
        """The plain tensors that change when an operator writes to one that is not plain."""

    def why_not_recorded_without_grad(self) -> str | None:
        """Grad is disabled."""

    def is_buffer(self, partial_writes: int, is_long_unused: bool) -> bool:
        """The operator uses a small part of a value from before the latest cut.

        That many writes to such parts have come since the last use of the whole. If that use was
        before the previous block, the storage `is_long_unused`.
        """

    def copy_part(self, tensor: Tensor) -> Tensor:
        """What to record in place of a part of a buffer."""

    def why_not_read(self, tensor: Tensor, result_bytes: int) -> str | None:
        """Without grad, an operator is the first to read a tensor that cannot be computed."""

    def why_not_gathered(self, old: int, again: int) -> str | None:
        """The operator joins tensors, of which `again` have been joined before.

        Of the others, `old` have not been used since the latest cut.
        """

    def snapshot(self, tensor: Tensor) -> Tensor | None:
        """What to record in place of a tensor that NumPy may share. None trusts it from now on."""

    def store(self, value: "Value", tensor: Tensor, base: Tensor) -> None:
        """The value is needed, and crosses the latest cut or cannot be computed.

        `base` shares the version counter of `tensor`.
        """

    def flags(self, operator: Operator, dtype: torch.dtype) -> Any:
        """The global settings for that operator, whose first tensor has that type."""

    def fills(self, arguments: Sequence[Any]) -> bool:
        """Whether an operator that `scatters` writes to every row, with those arguments."""

    def before_call(
        self, operator: Operator, arguments: Sequence[Any]
    ) -> Callable[[list[Any]], list[Any]] | None:
        """What repeats an operator that `has_repeater`, unless a plain call would."""

    def after_call(
        self, repeat: Any, result: Tensor | None
    ) -> Callable[[list[Any]], list[Any]] | None:
        """What takes the place of `repeat`, now that the operator has given that first result.

        Its `share_of_cost` compares its time with the operator's.
        """

    # These serve the saved-tensor hooks.

    def why_unknown(self, tensor: Tensor) -> str | None:
        """Autograd saves a tensor that no operator has shown. None takes it for an input."""

    def note_tangent(self, tensor: Tensor) -> None:
        """Autograd saves a tensor that may have a forward-mode tangent."""

    def parts_to_pack(self, tensor: Tensor) -> dict[str, Tensor]:
        """Those of the tensors inside a wrapper that may be dropped, by their names."""

    def pack_unusual(self, tensor: Tensor, is_output: bool, parts: dict[str, Any]) -> Any:
        """Packs a tensor that is not plain. The result has the packed `parts` as an attribute."""

    def unpack_unusual(self, packed: Any, checks_version: bool, parts: dict[str, Tensor]) -> Tensor:
        """Its `parts` have been unpacked."""

    def identity_of_unusual(self, packed: Any) -> Any:
        """The tensor, or the attributes of a wrapper that has died, or None."""

    def keep(self, value: "Value", base: Tensor) -> None:
        """A saved storage cannot be dropped."""

    def keep_reassigned(self, tensor: Tensor) -> object:
        """A saved tensor has been given other `.data`. It is counted while the result lives."""

    def sketch(self, base: Tensor) -> Any:
        """A few numbers that stand for the contents."""

    def offload(self, value: "Value", base: Tensor, position: int) -> None:
        """Stores a saved storage that is about to be dropped, and that nothing else holds."""

    def prepare(self, position: int) -> None:
        """The region has ended, and backward needs a tensor from outside the `prepared` span."""

    def restore(self, packed: Any, position: int, running_total: int, is_stored: bool) -> None:
        """Backward needs a dropped tensor, which was saved at that position and running total."""

    # These are called during a replay.

    def set_flags(self, flags: Any) -> None: ...

    def store_state(
        self, position: int, running_total: int, state: list[tuple["Value", Tensor]]
    ) -> None:
        """The replay has reached one of the cuts that it was given."""

    def verify(
        self, expected: Any, actual: Any, dtype: torch.dtype, made_by: Operator | None
    ) -> None:
        """Compares two sketches of one storage."""

    def refusal(self, cause: str, *details: Any) -> Exception:
        """The error for "version" and a shape, for "size" and an operator, or for "lost"."""
