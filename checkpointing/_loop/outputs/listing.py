"""`stack=False`: the `y`s are returned as a list, so they may differ from step to step."""

import itertools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..._tensors import dense_part, overlap, sharing_storage
from ..._torch.objects import version, version_alias
from ..._tree import Nest, flatten, tensors_in
from ..._verify.compare import first_difference, mismatch
from ..axis import Axis
from .stacking import Stacker


class _Whole(Axis):
    """Each tensor of each step is a leaf of its own, and so is its only window."""

    def window(self, sequence: Tensor, start: int, stop: int, dim: int | None = None) -> Tensor:
        return sequence

    def with_steps(self, window: Tensor) -> Tensor:
        return (dense_part(window.detach()) if window.is_nested else window).unsqueeze(0)


class Lister(Stacker):
    """Numbers the tensors of all the `y`s in the order in which the steps return them."""

    stacks = False

    def __init__(self, axis: Axis) -> None:
        super().__init__(_Whole(None))
        self._reverse = axis.reverse
        self._nests: list[Nest] = []  # Each step's `y`, without its tensors.
        self._firsts = [0]  # The number of each step's first leaf.

    def first_leaf(self, start: int) -> int:
        return self._firsts[start]

    def collect(self, y: Any, step: int) -> list[Tensor]:
        nest = flatten(y, share=False)
        if step < len(self._nests):
            then = self._nests[step].structure
            if (path := first_difference(then, nest.structure, "y")) is not None:
                raise mismatch(step, step + 1, path)
        else:
            self._nests.append(nest._replace(tensors=[]))
            self._firsts.append(self._firsts[-1] + len(nest.tensors))
        if self.watching and self._has_storages:
            self.latest = [leaf.detach() for leaf in nest.tensors]
            for number, leaf in enumerate(nest.tensors, self._firsts[step]):
                alias = version_alias(leaf) if self._is_slice(leaf) else leaf.detach()
                self._watched.append((alias, version(leaf), number, None))
        return nest.tensors

    def stack(self, ys: list[Tensor], carry: Any, start: int) -> list[Tensor]:
        if self.listed is not None:
            self.listed.note(ys, self._firsts[start], tensors_in(carry))
        return ys

    def to_keep(self, windows: Sequence[Tensor], start: int) -> list[Tensor]:
        if self.listed is None:
            return super().to_keep(windows, start)
        kept, first = list(windows), self._firsts[start]
        for a, b in itertools.pairwise(self._firsts[start:]):
            if slices := [n for n in range(a, b) if self._is_slice(windows[n - first])]:
                # Copies of overlapping slices would miss each other's updates.
                groups = sharing_storage(
                    {id(y): y for y in windows[a - first : b - first]}.values()
                )
                tied = {id(y) for group in filter(overlap, groups) for y in group}
                for n in (n for n in slices if id(windows[n - first]) not in tied):
                    kept[n - first] = self.listed.copy(windows[n - first], n)
        self.latest = [y.detach() for y in kept[len(kept) - len(self.latest) :]]
        return super().to_keep(kept, start)

    def unite(self, pieces: Sequence[Sequence[Tensor]]) -> list[Tensor]:
        return [leaf for piece in pieces for leaf in piece]

    def build(self, ys: Sequence[Tensor]) -> list[Any]:
        bounds = zip(self._firsts, self._firsts[1:])
        built = [nest.with_tensors(ys[a:b]) for nest, (a, b) in zip(self._nests, bounds)]
        return built[::-1] if self._reverse else built

    def path(self, leaf: int) -> str:
        step = self._step_of(leaf)
        return self._nests[step].structure.path("y", leaf - self._firsts[step])

    def _name(self, number: int) -> str:
        return f"{self.path(number)} of step {self._step_of(number)}"

    def _step_of(self, leaf: int) -> int:
        return next(step for step, first in enumerate(self._firsts[1:]) if leaf < first)
