"""All that the engine knows of steps."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._state import Structure


@dataclass(frozen=True)
class Axis:
    """Where each step's slice sits in `xs` and `ys`."""

    length: int | None  # None until a condition ends the loop
    dim: int = 0
    reverse: bool = False

    def window(self, sequence: Tensor, start: int, stop: int, dim: int | None = None) -> Tensor:
        first = (self.length or 0) - stop if self.reverse else start
        return sequence.narrow(self.dim if dim is None else dim, first, stop - start)

    def split(self, window: Tensor) -> Sequence[Tensor]:
        """The slices of a window, in the order that the steps take them."""
        slices = window.unbind(self.dim)
        return slices[::-1] if self.reverse else slices

    def join(self, slices: Sequence[Tensor]) -> Tensor:
        return torch.stack(list(slices[::-1] if self.reverse else slices), self.dim)

    def divide(self, sequence: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive windows of those sizes, in the order that the steps take them."""
        order = -1 if self.reverse else 1
        return sequence.split_with_sizes(sizes[::order], self.dim)[::order]

    def unite(self, windows: Sequence[Tensor]) -> Tensor:
        if len(windows) == 1:
            return windows[0]
        return torch.cat(list(windows[::-1] if self.reverse else windows), self.dim)


class Steps(Protocol):
    @property
    def eager(self) -> "Steps":
        """The same steps, differentiable any number of times."""

    @property
    def outputs(self) -> Structure | None:
        """The structure of `y`, once a step has run."""

    @property
    def static(self) -> bool:
        """Whether all further steps are known to capture and to save what the last one did."""

    def stride(self, start: int, state_bytes: int, room: int) -> int:
        """How many steps from `start` to run in one call, if the graphs of `room` steps fit."""

    def run(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        """Runs steps `start` to `stop` under autograd, from windows of `xs` to windows of `ys`."""

    def skim(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        """Like `run`, for a graph that nobody will reverse. Static steps need not build one."""

    def finish(self) -> None:
        """Called when the first pass is over."""
