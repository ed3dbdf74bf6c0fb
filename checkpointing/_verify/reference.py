"""The reference values: a small summary of the forward pass, to compare replays with."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import dense_part, finite
from .fingerprint import Fingerprint
from .sketch import Sketch, sketch_dtype


class SurrogateTotals:
    """The surrogate losses of a pass, summed so that the order of the steps does not matter."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def add(self, losses: list[Tensor]) -> None:
        self.count += len(losses)
        for device, dtype in dict.fromkeys((loss.device, loss.dtype) for loss in losses):
            alike = [
                dense_part(loss) for loss in losses if (loss.device, loss.dtype) == (device, dtype)
            ]
            wide = torch.float64 if device.type == "cpu" else sketch_dtype(alike)
            values = finite(torch.stack(alike).to(wide))
            self._add((device, dtype), torch.stack([values, values.abs()]).sum(1))

    def merge(self, other: "SurrogateTotals") -> None:
        self.count += other.count
        for key, pair in other.sums.items():
            self._add(key, pair)

    def totals(self) -> list[Tensor]:
        """The losses as an enclosing loop sees them: one of each device and type."""
        return [pair[0].to(dtype) for (_, dtype), pair in self.sums.items()]

    def _add(self, key: tuple[torch.device, torch.dtype], pair: Tensor) -> None:
        self.sums[key] = self.sums[key] + pair if key in self.sums else pair


class Reference(NamedTuple):
    """What the replays of a loop must reproduce.

    The tail is the last recording of the forward pass. Backward may reverse it without a replay,
    and the replays must then end at `tail_start` and leave out `tail_surrogates`.
    """

    final: Fingerprint
    ys: list[Sketch]  # For each leaf of `y`, a sketch of every step.
    surrogates: SurrogateTotals
    tail_start: Fingerprint | None
    tail_surrogates: SurrogateTotals
