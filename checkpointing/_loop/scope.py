"""What code inside a body can learn of the loop that runs it."""

import contextlib
import threading
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor

from .terms import Gate, Term

F = TypeVar("F", bound=Callable[..., Any])

# The code of our own functions that a compiled body must not call, with the reason to give and
# whether the function runs more of the user's code.
UNTRACEABLE: dict[types.CodeType, tuple[str, bool]] = {}


def untraceable(reason: str, *, runs_a_body: bool = False) -> Callable[[F], F]:
    """Marks a function as a graph break for `compile=True`. `reason` completes "the body ..."."""

    def mark(function: F) -> F:
        UNTRACEABLE[function.__code__] = reason, runs_a_body
        return function

    return mark


@dataclass
class StepLog:
    """Collects, for verification, what the running steps do that shows in neither state nor `ys`.

    That is their surrogate losses, and the shapes of the graphs of the loops that run inside them.
    """

    has_surrogate: bool = False
    losses: list[Tensor] = field(default_factory=list)
    inner_shapes: list[Any] = field(default_factory=list)
    gate: Gate | None = None  # The steps have one if they are replayed for a higher derivative.
    term_count: int = 0

    def take(self) -> list[Tensor]:
        """Returns the losses so far, and forgets them and any shapes that nobody took."""
        losses, self.losses, self.inner_shapes = self.losses, [], []
        return losses

    def take_inner_shapes(self) -> list[Any]:
        shapes, self.inner_shapes = self.inner_shapes, []
        return shapes


@dataclass(frozen=True)
class Scope:
    """What the innermost running loop of this thread tells the code in its body."""

    recomputing: bool = False
    log: StepLog | None = None
    proxies: Mapping[int, Tensor] = field(default_factory=dict)  # Keyed by the original's id.
    # The nodes of captured tensors, while a replay runs on another thread than made them.
    foreign: Collection[Any] = ()


class _Thread(threading.local):
    scope = Scope()


_thread = _Thread()


def current() -> Scope:
    return _thread.scope


def next_term() -> Term | None:
    """Numbers a surrogate loss of the running steps, or an inner loop, if they have a gate."""
    if (log := _thread.scope.log) is None or log.gate is None:
        return None
    log.term_count += 1
    return Term(log.gate, log.term_count)


def with_proxies(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Each tensor, or else the proxy that the running replay uses for it."""
    proxies = _thread.scope.proxies
    return [proxies.get(id(tensor), tensor) for tensor in tensors]


@contextlib.contextmanager
def entered(scope: Scope) -> Iterator[None]:
    outer, _thread.scope = _thread.scope, scope
    try:
        yield
    finally:
        _thread.scope = outer


@untraceable("calls is_recomputing()")
def is_recomputing() -> bool:
    """True while a step runs for the second or a later time, so that a body can log once."""
    return _thread.scope.recomputing
