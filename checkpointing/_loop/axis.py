"""The dimension along which a scan slices its `xs` and stacks its `ys`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Axis:
    """Says where each step's slice lies. A window is the slices of a range of steps."""

    length: int | None  # For a loop with a condition, this is the most steps, if there is a limit.
    dim: int = 0
    reverse: bool = False

    def window(self, sequence: Tensor, start: int, stop: int, dim: int | None = None) -> Tensor:
        first = (self.length or 0) - stop if self.reverse else start
        return sequence.narrow(self.dim if dim is None else dim, first, stop - start)

    def with_steps(self, window: Tensor) -> Tensor:
        """The window with its steps along `dim`, as it has them already."""
        return window

    def split(self, window: Tensor) -> Sequence[Tensor]:
        """The slices of a window, in the order in which the steps take them."""
        slices = window.unbind(self.dim)
        return slices[::-1] if self.reverse else slices

    def join(self, slices: Sequence[Tensor]) -> Tensor:
        """The inverse of `split`."""
        return torch.stack(list(slices[::-1] if self.reverse else slices), self.dim)

    def divide(self, sequence: Tensor, sizes: Sequence[int]) -> Sequence[Tensor]:
        """Consecutive windows of those sizes, in the order in which the steps take them."""
        order = -1 if self.reverse else 1
        return sequence.split_with_sizes(sizes[::order], self.dim)[::order]

    def unite(self, windows: Sequence[Tensor]) -> Tensor:
        """The inverse of `divide`."""
        if len(windows) == 1:
            return windows[0]
        return torch.cat(list(windows[::-1] if self.reverse else windows), self.dim)
