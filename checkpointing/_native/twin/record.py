"""The record: values, and the operations that make them."""

import dataclasses
import enum
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._operators import Estimate, Operator
from .ledger import COPY_SITE, Ledger
from .views import View


def nothing() -> None:
    """Behaves like a dead weak reference."""


_NO_ESTIMATE = Estimate(0, 0, 0, 0)


class Access(enum.Enum):
    READ = enum.auto()
    UPDATE = enum.auto()  # The operator reads it and writes to it, or writes to a part of it.
    OVERWRITE = enum.auto()  # The operator replaces all of its storage, and does not read that.
    STATISTICS = enum.auto()  # The operator writes to it, but no result depends on it.


@dataclasses.dataclass
class Argument:
    """One tensor among a call's arguments."""

    tensor: Tensor
    position: int
    index_in_list: int | None
    access: Access


class Blank(NamedTuple):
    """Stands for the old value of a storage that an operator does not read."""

    nbytes: int
    device: torch.device


class Input(NamedTuple):
    position: int
    index_in_list: int | None
    access: Access
    value: "Value | Blank"
    view: View


@dataclasses.dataclass(eq=False, slots=True)
class Operation:
    """One call of an operator. It does not refer to its results, which refer to it."""

    operator: Operator
    position: int  # Operations are numbered as they start.
    running_total: int  # The bytes that autograd had saved before it.
    grad_mode: bool  # Some kernels make a workspace only with grad enabled.
    arguments: list[Any]  # These have None in the place of each input.
    inputs: list[Input] = dataclasses.field(default_factory=list)
    flags: Any = None
    repeat: Callable[[list[Any]], list[Any]] | None = None
    estimate: Estimate = _NO_ESTIMATE
    own_cost: float = 0
    cost: float = 0  # This is `cost_now(0)` as it was when the call ended.

    def cost_now(self, depth: int) -> float:
        """Its own cost, with a share of that of the unsaved results that it reads.

        Results may be saved after they are read, as a custom Function's are, so this looks again to
        that depth. Several operations may share the work behind a result, hence only a share.
        """
        read = (one.value for one in self.inputs if isinstance(one.value, Value))
        makers = [value.operation for value in read if value.operation and value.saved() is None]
        costs = (maker.cost_now(depth - 1) if depth else maker.cost for maker in makers)
        return self.own_cost + 0.85 * max(costs, default=0)


class Value:
    """One version of one storage. Without an `operation`, it cannot be computed again."""

    __slots__ = (
        *("nbytes", "operation", "result", "why_kept", "stored", "saved", "last_read"),
        *("is_incomplete", "is_workspace", "__weakref__"),
    )

    def __init__(
        self,
        nbytes: int,
        operation: Operation | None = None,
        result: int = 0,
        why_kept: str | None = None,
    ) -> None:
        self.nbytes, self.operation, self.why_kept = nbytes, operation, why_kept
        self.result = result  # Its index among the results, or the complement of the input's.
        self.stored: Any = None
        self.saved: Callable[[], Any] = nothing
        self.last_read = self.position  # The latest operation that made it or read it.
        self.is_incomplete = False  # Some of its bytes were written by no operator.
        self.is_workspace = False  # Its bytes may differ in a replay, without harm.

    @property
    def position(self) -> int:
        return -1 if self.operation is None else self.operation.position

    @property
    def is_stored(self) -> bool:
        return self.stored is not None and self.stored.is_held

    def weak(self) -> Callable[[], "Value | None"]:
        return weakref.ref(self)

    def sever(self) -> None:
        self.operation = None


class Contents(NamedTuple):
    position: int = 0
    resident: int = 0
    held: int = 0
    working: int = 0
    by_site: tuple[int, ...] = ()


@dataclasses.dataclass
class Counts:
    ledger: Ledger = dataclasses.field(default_factory=Ledger)
    peak: int = 0
    near_peak: Contents = dataclasses.field(default_factory=Contents)
    cost: float = 0
    recomputed_cost: float = 0
    operators: int = 0
    recomputed: int = 0
    effects: int = 0
    running_total: int = 0
    saved: int = 0
    most_saved: int = 0
    resident: int = 0
    largest: int = 0
    storages: int = 0
    has_emptied: bool = False
    due_total: int = 0
    due_position: int = 0
    due_contexts: set[int] = dataclasses.field(default_factory=set)
    due_bytes: int = 0
    prepared: tuple[int, int] = (0, -1)

    @property
    def in_memory(self) -> int:
        return self.resident + self.ledger.bytes

    def count(self, tensor: Tensor) -> None:
        self.ledger.add(tensor.untyped_storage(), COPY_SITE)

    def sweep(self) -> None:
        """This ledger hears of each death at once."""

    def note_peak(self, working: int, position: int) -> None:
        if self.in_memory + working > self.peak:
            self.peak, sites = self.in_memory + working, self.ledger.by_site
            by_site = tuple(sites[site] for site in range(max(sites, default=0) + 1))
            self.near_peak = Contents(position, self.resident, self.ledger.bytes, working, by_site)
