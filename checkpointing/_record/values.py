"""The record: values, the operations that make them, and the copies that are stored of some.

A value is one version of one storage. So views need no record, and `.data` hides no write.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._storage import Held, Tier
from .._tensors import SMALL
from .._torch.objects import has_no_memory, version, with_negative_bit
from .draws import RandomState
from .operators import Operator
from .report import Usage

INPUT = "input"  # This is the `why_kept` of a value from outside, which the program itself holds.
BEHIND_THE_DISPATCHER = "memory that NumPy or a foreign kernel may have written"
UNUSUAL = "sparse, nested, quantised or subclassed tensors, and results of them"
COMPILED = "results of compiled code"

PLAIN = (Tensor, nn.Parameter)

SHARDED = (
    "If a layer is under fully_shard, give it reshard_after_forward=False, or shard only a module "
    "around the rematerialized code."
)

T = TypeVar("T")
Weak = Callable[[], T | None]  # This is a weak reference, or `nothing`.


def nothing() -> None:
    """Behaves like a dead weak reference."""


class View(NamedTuple):
    """How a tensor lies on its storage."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_conj: bool
    is_neg: bool

    def of(self, base: Tensor) -> Tensor:
        """That tensor on the storage of `base`, which has no conjugate or negative bit."""
        dtype, shape, strides, offset, is_conj, is_neg = self
        if base.dtype is not dtype:
            base = whole(base.untyped_storage(), dtype)
        tensor = base.as_strided(shape, strides, offset)
        tensor = tensor.conj() if is_conj else tensor
        return with_negative_bit(tensor) if is_neg else tensor


def view_for(tensor: Tensor) -> View:
    """Equal views are one object, since a record holds one for every input of every operation."""
    offset, is_conj, is_neg = tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()
    return _shared_view(tensor.dtype, tensor.shape, tensor.stride(), offset, is_conj, is_neg)


_shared_view = functools.lru_cache(4096)(View)


def storage_behind(tensor: Tensor) -> torch.UntypedStorage | None:
    """Its storage. A sparse or meta tensor, a wrapper and a lazy zero have no real one."""
    try:
        storage = tensor.untyped_storage()
    except RuntimeError:
        return None
    return None if has_no_memory(tensor) or tensor.is_nested or tensor.is_quantized else storage


def whole(storage: torch.UntypedStorage, dtype: torch.dtype) -> Tensor:
    """All of `storage`, as a flat tensor."""
    return torch.empty(0, dtype=dtype, device=storage.device).set_(storage)


def copy_of(base: Tensor) -> Tensor:
    """A copy of the whole storage of `base`."""
    return whole(base.untyped_storage().clone(), base.dtype)


class Operation:
    """One call of an operator. It does not refer to its results, which refer to it."""

    __slots__ = (
        *("operator", "arguments", "keywords", "inputs", "written", "stored"),
        *("random", "flags", "grad_mode", "position", "mass"),
    )
    operator: Operator
    arguments: list[Any]  # The positional and then the keyword arguments, with None for tensors.
    keywords: tuple[str, ...]
    # For each tensor: its argument, its index if that is a list, its value and its view.
    inputs: list[tuple[int, int | None, "Value", View]]
    written: list["Value"]  # The inputs that it overwrites.
    stored: list["StoredValue"]  # Those of its inputs that are stored for it.
    random: RandomState | None
    flags: tuple[Any, ...]  # See `kernel_flags`.
    grad_mode: bool  # Some kernels make a workspace only with grad enabled.
    position: int  # Operations are counted from 0.
    mass: int  # The bytes that autograd had saved before it. Distances are measured in these.


class Value:
    """One version of one storage. Without an `operation`, it cannot be computed again."""

    __slots__ = (
        "last_cut",
        "last_read",
        "nbytes",
        "operation",
        "position",
        "result",
        "stored",
        "why_kept",
    )

    def __init__(
        self,
        nbytes: int,
        operation: Operation | None = None,
        result: int = 0,
        why_kept: str | None = None,
    ) -> None:
        self.nbytes, self.operation, self.why_kept = nbytes, operation, why_kept
        self.result = result  # Its index among the results, or the complement of that in `written`.
        self.position = -1 if operation is None else operation.position
        # The positions of the latest operation that read it, and of the latest cut that stores it.
        self.last_read = self.last_cut = self.position
        self.stored: Weak[StoredValue] = nothing

    def held(self) -> "StoredValue | None":
        stored = self.stored()
        return stored if stored is not None and stored.is_held else None


class StoredValue:
    """Keeps a value for replays: in the storage tier, or where it is until it is written to."""

    def __init__(
        self, value: Value, base: Tensor, tier: Tier, usage: Usage, *, is_counted: bool = False
    ) -> None:
        """`is_counted` says that its memory is already counted in `usage`, as a saved tensor."""
        self.nbytes, self.why_kept, self.is_held = value.nbytes, value.why_kept, True
        self.cuts = 0  # The number of cuts that need it.
        self._usage, self._counted = usage, False
        self._base: Tensor | None = base
        self._in_tier: Held | None = None
        self.witness: Tensor | None = None  # It has the version counter of the program's tensor.
        self._version: int | None = None
        self._is_a_copy = False
        if value.why_kept is None and value.nbytes > SMALL and tier.offloads(base):
            self._base, self._in_tier = None, tier.put([base])
        if not is_counted:
            self._count(1)
        value.stored = weakref.ref(self)

    @property
    def is_on_device(self) -> bool:
        return self._base is not None

    @property
    def shares_memory(self) -> bool:
        """Whether a write by the program would change it."""
        return self._base is not None and not self._is_a_copy

    def get(self) -> Tensor:
        """A tensor on a storage that holds the value. It must not be written to."""
        if self._in_tier is not None:
            return self._in_tier.get()[0]
        assert self._base is not None
        if self._base.untyped_storage().nbytes() < self.nbytes:
            raise CheckpointError(
                "the memory of a tensor that the rematerialized code read was freed before "
                f"backward, so that code cannot be replayed. {SHARDED}"
            )
        if self.witness is not None and self._version not in (None, version(self.witness)):
            raise CheckpointError(
                f"a tensor of {self._base.numel():,} elements that the rematerialized code "
                "read was updated in place before backward, so that code cannot be replayed. Call "
                "backward first, update a clone, or move the update inside rematerialize."
            )
        return self._base

    def copy(self) -> None:
        """Stops sharing the program's memory, which is about to change."""
        if self._base is not None and not self._is_a_copy:
            self._count(-1)
            self._base, self._is_a_copy, self.witness = copy_of(self._base), True, None
            if self.why_kept == INPUT:
                self.why_kept = "inputs that were overwritten"
            self._count(1)

    def watch(self) -> None:
        """From now on no write is seen, so the version of the program's tensor is checked."""
        self._version = None if self.witness is None else version(self.witness)

    def release(self) -> None:
        if self.is_held:
            self._count(-1)
            self.is_held, self._base, self._in_tier, self.witness = False, None, None, None

    __del__ = release

    def _count(self, sign: int) -> None:
        if self._counted != (sign > 0) and self.why_kept != INPUT:
            self._counted = sign > 0
            self._usage.add_stored(sign * self.nbytes, self.why_kept, on_device=self.is_on_device)


class Memory(weakref.ref[torch.UntypedStorage]):
    """What the recorder knows of one storage, for as long as that lives."""

    __slots__ = ("key", "owner", "saved", "snapshot", "unwritten", "value", "was_read", "writes")
    key: int
    value: Value  # Its present version.
    saved: Weak[Any]  # Its `SavedValue`, if autograd has saved it.
    writes: int | None  # The in-place updates seen. A tensor with a higher version had another.
    unwritten: int  # The bytes that no operator has filled. A foreign kernel may have.
    was_read: bool
    owner: Weak[Tensor]  # The tensor through which it was stored.
    snapshot: Tensor | None  # The latest copy of what was read, if NumPy shares it.
