"""The stacked `ys` of a scan, filled in as the steps run."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors import blank_like
from .axis import Axis


class Outputs:
    """Copies each window of `ys` into its place, so that the windows need not be kept."""

    def __init__(self, axis: Axis) -> None:
        self.ys: list[Tensor] = []
        self.differentiable: set[int] = set()
        self._axis = axis

    def write(self, windows: Sequence[Tensor], start: int, stop: int) -> None:
        axis = self._axis
        for index, window in enumerate(windows):
            if window.requires_grad:
                self.differentiable.add(index)
                window = window.detach()
            if index == len(self.ys):
                self.ys.append(blank_like(window, axis.dim, axis.length or 0))
            elif window.dtype != self.ys[index].dtype:  # `torch.stack` promotes in the same way.
                wider = torch.promote_types(window.dtype, self.ys[index].dtype)
                self.ys[index] = self.ys[index].to(wider)
            axis.window(self.ys[index], start, stop).copy_(window)
