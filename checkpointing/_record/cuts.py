"""Cuts, at which the values in use are stored, and how to find places where those are few."""

import weakref
from collections.abc import Hashable

from .values import StoredValue

_FEWEST_REMEMBERED = 512  # At least this many of the latest operations are looked at.


class Cut:
    """The values that operations from `position` on read, and that were made before it."""

    def __init__(self, position: int, mass: int) -> None:
        self.position, self.mass = position, mass
        self._members: list[weakref.ref[StoredValue]] = []
        self.owned: list[StoredValue] = []  # Those that a replay stored, and no operation owns.

    def add(self, stored: StoredValue) -> None:
        stored.cuts += 1
        self._members.append(weakref.ref(stored))

    @property
    def nbytes(self) -> int:
        """What it holds on the compute device."""
        members = (member() for member in self._members)
        return sum(s.nbytes for s in members if s is not None and s.is_on_device)

    def drop(self) -> None:
        for member in self._members:
            if (stored := member()) is not None:
                stored.cuts -= 1
                if not stored.cuts:
                    stored.release()
        self._members, self.owned = [], []


class CutFinder:
    """Learns from the latest operations where a cut would have stored little.

    What crosses a cut is known only afterwards. But loops and stacks of layers repeat themselves,
    so a place is recognised by its *context*: the operators around it and the size of a result.
    A wrong guess costs memory or time, and never changes a result.
    """

    def __init__(self) -> None:
        self.first = 0  # The position of the first operation that is remembered.
        self.contexts: list[Hashable] = []
        self.changes = [0]  # How the crossing bytes change just before each operation.
        self.cheapest = self.dearest = 0
        self.is_repeating = False  # Whether the latest operations were all in known contexts.
        self._costs: dict[Hashable, int] = {}

    def note_read(self, nbytes: int, last_read: int, position: int) -> None:
        """A value that was made or last read at `last_read` is read at `position`."""
        if (index := last_read + 1 - self.first) >= 0:
            self.changes[index] += nbytes
        self.changes[position + 1 - self.first] -= nbytes

    def skip_to(self, position: int) -> None:
        self.first, self.contexts, self.changes = position, [], [0]

    def learn(self, since_last_cut: int) -> None:
        keep = max(_FEWEST_REMEMBERED, 2 * since_last_cut)
        if (excess := len(self.contexts) - keep) > 0:
            del self.contexts[:excess], self.changes[:excess]
            self.first += excess
        # The latest places look too cheap, since some of their values are yet to be read.
        settled, crossing = len(self.contexts) * 3 // 4, 0
        costs: dict[Hashable, int] = {}
        repeated = set()
        for index in reversed(range(len(self.contexts))):
            crossing -= self.changes[index + 1]
            if index < settled:
                if (context := self.contexts[index]) in costs:
                    repeated.add(context)
                costs[context] = max(crossing, costs.get(context, 0))
        self._costs = costs
        self.cheapest = min(map(costs.__getitem__, repeated or costs), default=0)
        self.dearest = max(costs.values(), default=0)
        self.is_repeating = settled >= 16 and repeated.issuperset(self.contexts[settled:])

    def is_cheap(self, context: Hashable, slack: float) -> bool:
        """Whether a cut in that context should store nearly the least, give or take that share."""
        # A large value that crosses every cut is stored once, and must not make all places alike.
        spread = min(self.cheapest, self.dearest - self.cheapest)
        return self._costs.get(context, self.dearest) <= self.cheapest + slack * spread
