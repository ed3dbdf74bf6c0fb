"""The `ys` of a scan, filled in as the steps run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._tensors import blank_like
from .stacking import Stacker


class Outputs:
    """Copies each window of `ys` into its place, so that the windows need not be kept.

    If the `length` is not known, or the `ys` are not stacked, they are put together at the end.
    """

    def __init__(self, stacker: Stacker, length: int | None) -> None:
        self.ys: list[Tensor] = []
        # For each leaf that requires grad, a step before which it did not.
        self.differentiable: dict[int, int] = {}
        self._stacker, self._length = stacker, length if stacker.stacks else None
        self._pieces: list[list[Tensor]] = []

    def write(self, windows: Sequence[Tensor], start: int, stop: int) -> None:
        for index, window in enumerate(windows, self._stacker.first_leaf(start)):
            if window.requires_grad:
                self.differentiable.setdefault(index, start)
        windows = self._stacker.to_keep(windows, start)
        if self._length is None:
            self._pieces += [windows] if windows else []
            return
        axis = self._stacker.axis
        for index, window in enumerate(windows):
            if window.is_sparse:
                raise ValueError(
                    "sparse ys cannot be stacked. Pass stack=False to get them as a list."
                )
            if index == len(self.ys):
                self.ys.append(blank_like(window, axis.dim, self._length))
            elif window.dtype != self.ys[index].dtype:  # `torch.stack` promotes in the same way.
                wider = torch.promote_types(window.dtype, self.ys[index].dtype)
                self.ys[index] = self.ys[index].to(wider)
            axis.window(self.ys[index], start, stop).copy_(window)

    def finish(self) -> None:
        if self._pieces:
            self.ys, self._pieces = self._stacker.unite(self._pieces), []
