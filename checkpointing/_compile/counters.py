"""Takes the Python numbers of a loop's state and items through compiled steps."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._loop.items import Items
from .._tree import Part, Structure
from .graph_break import GraphBreak, Remedy, describe
from .symbols import Formulas, Symbol, is_number

_STEPS_AT_ONCE = 4096  # This limits the memory that checking the guards takes.


def changed_numbers(before: Structure, after: Structure) -> list[int]:
    """The places that hold a number before a step, and another one or a symbol after it."""
    return [
        place
        for place, (one, other) in enumerate(zip(before.parts, after.parts))
        if one.kind == other.kind == "value"
        and is_number(one.detail)
        and type(one.detail) is other.detail.__class__
        and (type(other.detail) is Symbol or one.detail != other.detail)
    ]


def with_numbers(structure: Structure, places: Iterable[int], values: Iterable[Any]) -> Structure:
    parts = list(structure.parts)
    for place, value in zip(places, values):
        parts[place] = Part("value", value)
    return Structure(tuple(parts))


def check_items(items: Items) -> None:
    sequence = items.sequence
    if isinstance(sequence, range):
        return
    if items.is_lazy or len(set(map(type, sequence))) > 1 or not is_number(sequence[0]):
        raise GraphBreak("is given items that are not a sequence of numbers", Remedy.TENSOR_XS)


class Counters:
    """The numbers at some `places` of the state, and the item of the step, as symbols.

    It is made before the trace, which runs on `structure` and `item`, and is told its `result`.
    """

    def __init__(
        self, state: Structure, places: Sequence[int], items: Items | None, step: int
    ) -> None:
        self.places, self.formulas, self._items = places, Formulas(), items
        self.structure = with_numbers(state, places, map(self.formulas.input, self._read(state)))
        self.item = None if items is None else self.formulas.input(items.sequence[step])
        self._following: list[int] = []

    def __bool__(self) -> bool:
        return bool(self.places) or self._items is not None

    def learn(self, result: Structure) -> None:
        """`result` is that of the state which the traced step has returned."""
        self._following = list(map(self.formulas.slot, self._read(result)))

    def broken_guards(self, state: Structure, start: int, stop: int | None) -> list[GraphBreak]:
        """The reasons why the trace may not hold for all those steps."""
        if stop is None or not self.formulas.guards:
            return self.formulas.guards
        try:
            for first in range(start, stop, _STEPS_AT_ONCE):
                counters, _ = self._evaluate(state, first, min(stop, first + _STEPS_AT_ONCE))
                state = with_numbers(state, self.places, counters)
        except (ArithmeticError, IndexError, ValueError, TypeError) as error:
            failure = GraphBreak(f"fails for a later value of a counter ({describe(error)})")
            return list(self.formulas.broken) or [failure]
        return list(self.formulas.broken)

    def run(self, state: Structure, start: int, stop: int) -> tuple[Structure, list[Tensor]]:
        """The state's structure after those steps, and the numbers that their kernels need."""
        if not self:
            return state, []
        counters, columns = self._evaluate(state, start, stop)
        feeds = [
            torch.tensor(column, dtype=feed.dtype, device=feed.device)
            for feed, column in zip(self.formulas.feeds, columns)
        ]
        return with_numbers(state, self.places, counters), feeds

    def _evaluate(
        self, state: Structure, start: int, stop: int
    ) -> tuple[Sequence[Any], list[list[Any]]]:
        items = self._items
        xs = itertools.repeat(None, stop - start) if items is None else items.sequence[start:stop]
        return self.formulas.evaluate(self._read(state), self._following, xs)

    def _read(self, structure: Structure) -> list[Any]:
        return [structure.parts[place].detail for place in self.places]
