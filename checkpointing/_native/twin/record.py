"""The record: values, and the operations that make them."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._operators import Operator
from .views import View


def nothing() -> None:
    """Behaves like a dead weak reference."""


class Access(enum.Enum):
    READ = enum.auto()
    UPDATE = enum.auto()  # The operator reads it and writes to it, or writes to a part of it.
    OVERWRITE = enum.auto()  # The operator replaces all of its storage, and does not read that.
    STATISTICS = enum.auto()  # The operator writes to it, but no result depends on it.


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
    mass: int  # The bytes that autograd had saved before it.
    grad_mode: bool  # Some kernels make a workspace only with grad enabled.
    arguments: list[Any]  # These have None in the place of each input.
    inputs: list[Input] = dataclasses.field(default_factory=list)
    flags: Any = None
    repeat: Callable[[list[Any]], list[Any]] | None = None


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

    def sever(self) -> None:
        self.operation = None


@dataclasses.dataclass
class Counts:
    operators: int = 0
    recomputed: int = 0
    mass: int = 0
    saved: int = 0
    most_saved: int = 0
    resident: int = 0
    largest: int = 0
    storages: int = 0
    has_emptied: bool = False
    due_mass: int = 0
    due_position: int = 0
    due_contexts: set[int] = dataclasses.field(default_factory=set)
