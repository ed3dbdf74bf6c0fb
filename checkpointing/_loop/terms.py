"""Has each backward add a surrogate loss once, however many replays of its step it passes through.

The plain loop has one node for each term. After `create_graph=True`, a checkpointed loop has
several: one in the replay behind the loop's own node, and one in each derivative of its block. A
term is known by its block and its ordinal there, and the first of its nodes that a backward reaches
adds it. Gradients are linear in the terms, so it does not matter which node that is.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._torch.graph import after_backward, backward_id

# A block's first step and an ordinal in that block. If the ordinal is that of an inner loop, the
# path of the term in that loop follows.
Path = tuple[int, ...]
Decision = Callable[[Path], bool]  # Whether to add the term with that path.


class Gate:
    """Decides on the terms of one block, while one of the block's derivatives is computed.

    At any other time the backward is one that the body runs itself, which adds every term.
    """

    def __init__(self) -> None:
        self.decide: Decision = lambda _: True

    @contextlib.contextmanager
    def deciding(self, decide: Decision) -> Iterator[None]:
        before, self.decide = self.decide, decide
        try:
            yield
        finally:
            self.decide = before


class Term(NamedTuple):
    """A surrogate loss in one run of a block, or an inner loop that has some."""

    gate: Gate
    ordinal: int

    def is_due(self, inner: Path = ()) -> bool:
        return self.gate.decide((self.ordinal, *inner))


class LoopTerms:
    """The terms of one loop that each running backward has reached.

    `outer` stands for the loop itself, if it runs in a block of an enclosing loop.
    """

    def __init__(self, outer: Term | None) -> None:
        # Whether a backward may reach a term twice. Every replay must then go through a `Gate`.
        self.may_repeat = outer is not None
        self._outer = outer
        self._reached: dict[int, set[Path]] = {}  # Keyed by `backward_id`.
        self._shared: set[Path] | None = None

    @contextlib.contextmanager
    def as_one_backward(self) -> Iterator[None]:
        """A backward that starts in here counts as a part of the running one."""
        before, self._shared = self._shared, self._reached_so_far()
        try:
            yield
        finally:
            self._shared = before

    def decision(self, block: int) -> Decision:
        """For one derivative of a block in the running backward, and for its later replays."""
        reached = self._reached_so_far()

        @functools.cache
        def decide(inner: Path) -> bool:
            if (path := (block, *inner)) in reached:
                return False
            reached.add(path)
            return self._outer is None or self._outer.is_due(path)

        return decide

    def _reached_so_far(self) -> set[Path]:
        if self._shared is not None:
            return self._shared
        if (key := backward_id()) not in self._reached:
            self._reached[key] = set()
            after_backward(functools.partial(self._reached.__delitem__, key))
        return self._reached[key]
