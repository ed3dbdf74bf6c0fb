"""Blocks of equal size. Each step runs twice, in memory of order `sqrt(length)` at best."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from .actions import Action, Advance, Free, Progress, Record, Store
from .capacity import require_at_least
from .passes import backward_by_cuts

_FIRST_BLOCK = 4


@dataclass(frozen=True)
class Uniform:
    """Stores the states at multiples of `block_size` (Chen et al., 2016).

    With `keep_last`, the forward pass records the last block, which then runs only once.
    """

    length: int
    block_size: int
    keep_last: bool = False

    def __post_init__(self) -> None:
        require_at_least(0, length=self.length)
        require_at_least(1, block_size=self.block_size)

    @property
    def span(self) -> int:
        return self.block_size

    def forward(self, at: Progress) -> Iterator[Action]:
        for cut in self._multiples(at.position, self.length):
            yield Advance(cut)
            if not self.keep_last or cut + self.block_size < self.length:
                yield Store(cut)
        if at.position < self.length:
            yield Record(self.length) if self.keep_last else Advance(self.length)

    def backward(self, at: Progress) -> Iterator[Action]:
        return backward_by_cuts(at, lambda start, stop, _: self._multiples(start, stop))

    def _multiples(self, start: int, stop: int) -> range:
        return range(start - start % self.block_size + self.block_size, stop, self.block_size)


@dataclass(frozen=True)
class Doubling:
    """Uniform blocks for a loop of unknown length, merged in pairs as it grows.

    Each step runs twice. Past the first few blocks, both their size and their number stay within a
    factor `sqrt(2)` of `sqrt(length)`.
    """

    @property
    def span(self) -> int:
        return _FIRST_BLOCK

    def forward(self, at: Progress) -> Iterator[Action]:
        position = at.position
        while True:
            size = _doubled_block(position)
            position += size
            yield Advance(position)
            if _doubled_block(position) > size:
                yield from map(Free, range(size, position, 2 * size))
            yield Store(position)

    def backward(self, at: Progress) -> Iterator[Action]:
        return Uniform(at.position, _doubled_block(at.position)).backward(at)


def _doubled_block(position: int) -> int:
    size = _FIRST_BLOCK
    while position >= 2 * size**2:
        size *= 2
    return size


def default_block_size(length: int) -> int:
    """About the square root, as a multiple of eight, which is what one CUDA graph captures."""
    root = math.isqrt(max(0, length - 1)) + 1
    return root if root < 16 else 8 * round(root / 8)
