"""The reference values: a small summary of the forward pass, to compare replays with."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._tensors import dense_part
from .fingerprint import Fingerprint, finite


class SurrogateTotals:
    """The surrogate losses of a pass, summed so that the order of the steps does not matter."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def add(self, losses: list[Tensor]) -> None:
        self.count += len(losses)
        for loss in losses:
            wide = torch.float32 if loss.device.type == "mps" else torch.float64
            value = finite(dense_part(loss).to(wide))
            self._add((loss.device, loss.dtype), torch.stack([value, value.abs()]))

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
    ys: list[Tensor]  # For each leaf of `y`, a sketch of every step.
    surrogates: SurrogateTotals
    tail_start: Fingerprint | None
    tail_surrogates: SurrogateTotals
