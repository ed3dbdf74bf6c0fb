"""Cuts, at which the values in use are stored, and how to find places where those are few."""

import weakref
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .snapshots import Snapshot
    from .stored import StoredValue

# It gives that many of the latest contexts, and how the bytes in use change before each.
History = Callable[[int], tuple[list[int], list[int]]]

_FEWEST_REMEMBERED, _MOST_REMEMBERED = 512, 1024  # These are numbers of operations.


class Cut:
    """The values that operations from `position` on read, and that were made before it."""

    def __init__(self, position: int, running_total: int) -> None:
        self.position, self.running_total = position, running_total
        self._members: list[weakref.ref[StoredValue]] = []
        # What the block after it was the first to read, and cannot be computed.
        self.pinned: list[weakref.ref[StoredValue | Snapshot]] = []

    def add(self, stored: "StoredValue") -> None:
        stored.cuts += 1
        self._members.append(weakref.ref(stored))

    @property
    def own_bytes(self) -> int:
        """What dropping it would free on the compute device."""
        own = (stored for stored in self._alive() if stored.cuts == 1 and not stored.is_permanent)
        return sum(stored.nbytes for stored in own if stored.is_on_device)

    @property
    def droppable_bytes(self) -> int:
        """The same, with the values that other cuts need too."""
        return sum(stored.nbytes for stored in self._alive() if not stored.is_permanent)

    def pinned_bytes(self) -> int:
        """The part of `pinned` that nothing but the record holds."""
        self.pinned = [weak for weak in self.pinned if weak() is not None]
        alive = filter(None, (weak() for weak in self.pinned))
        return sum(stored.nbytes for stored in alive if stored.is_only_for_replay())

    def sever(self) -> None:
        """Its values stay stored, and what lies before it is no longer needed for them."""
        for stored in self._alive():
            stored.sever()

    def prefetch(self) -> None:
        has_begun = False
        for stored in self._alive():
            has_begun |= stored.prefetch(together=has_begun)

    def drop(self) -> None:
        for stored in self._alive():
            stored.cuts -= 1
            if not stored.cuts and not stored.is_permanent:
                stored.release()
        self._members = []

    def _alive(self) -> list["StoredValue"]:
        return [stored for member in self._members if (stored := member()) is not None]


class CutFinder:
    """Learns from the latest operations where a cut would have stored little.

    What crosses a cut is known only afterwards. But loops and stacks of layers repeat themselves,
    so a place is recognised by its *context*: the operators around it and the size of a result.
    A wrong guess costs memory or time, and never changes a result.
    """

    def __init__(self) -> None:
        self.cheapest = self.dearest = 0
        self._costs: dict[int, int] = {}

    def learn(self, history: History, since_last_cut: int) -> None:
        length = min(max(_FEWEST_REMEMBERED, 2 * since_last_cut), _MOST_REMEMBERED)
        contexts, changes = history(length)
        # The latest places look too cheap, since some of their values are yet to be read.
        settled, crossing = len(contexts) * 3 // 4, 0
        costs: dict[int, int] = {}
        for index in reversed(range(len(contexts))):
            crossing -= changes[index + 1]
            if index < settled:
                costs[contexts[index]] = max(crossing, costs.get(contexts[index], 0))
        repeated = [context for context, count in Counter(contexts).items() if count > 1]
        self._costs = costs
        self.cheapest = min(
            list(filter(None, map(costs.get, repeated))) or costs.values(), default=0
        )
        self.dearest = max(costs.values(), default=0)

    def knows(self, context: int) -> bool:
        """Whether the program has been there before, so that a cheap place should come again."""
        return context in self._costs

    def is_cheap(self, context: int, slack: float) -> bool:
        """Whether a cut in that context should store nearly the least, give or take that share."""
        return self._costs.get(context, self.dearest) <= self._most(slack)

    def cheap_contexts(self, slack: float) -> set[int]:
        most = self._most(slack)
        return {context for context, cost in self._costs.items() if cost <= most}

    def _most(self, slack: float) -> float:
        # A large value that crosses every cut is stored once, and must not make all places alike.
        return self.cheapest + slack * min(self.cheapest, self.dearest - self.cheapest)
