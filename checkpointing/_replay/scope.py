"""What code inside a body can learn of the loop that runs it."""

import contextlib
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Witness:
    """Collects the surrogate losses of one pass, which reach neither the state nor the outputs."""

    used: bool = False
    losses: list[Tensor] = field(default_factory=list)


@dataclass
class Gate:
    """While shut, surrogate losses add no gradient."""

    shut: bool = False


@dataclass(frozen=True)
class Scope:
    recomputing: bool = False
    witness: Witness | None = None
    gates: tuple[Gate, ...] = ()
    stand_ins: Mapping[int, Tensor] = field(default_factory=dict)  # by the id of the original


class _Thread(threading.local):
    scope = Scope()


_thread = _Thread()


def current() -> Scope:
    return _thread.scope


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    outer, _thread.scope = _thread.scope, scope
    try:
        yield
    finally:
        _thread.scope = outer


def is_recomputing() -> bool:
    """True while a step runs for the second or a later time, so that a body can log once."""
    return _thread.scope.recomputing
