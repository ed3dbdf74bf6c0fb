"""What the first pass produced, in the little that is kept to check replays against."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._tensors import dense_part
from .fingerprint import Fingerprint, finite
from .scope import Witness


class Tally:
    """The surrogate losses of a pass, summed so that the order of the steps does not matter."""

    def __init__(self) -> None:
        self.count = 0
        self.sums: dict[tuple[torch.device, torch.dtype], Tensor] = {}

    def add(self, witness: Witness) -> None:
        losses, witness.losses = witness.losses, []
        self.count += len(losses)
        for loss in losses:
            wide = torch.float32 if loss.device.type == "mps" else torch.float64
            value = finite(dense_part(loss).to(wide))
            self._add((loss.device, loss.dtype), torch.stack([value, value.abs()]))

    def merge(self, other: "Tally") -> None:
        self.count += other.count
        for key, pair in other.sums.items():
            self._add(key, pair)

    def totals(self) -> list[Tensor]:
        """The losses as an enclosing loop sees them: one of each device and type."""
        return [pair[0].to(dtype) for (_, dtype), pair in self.sums.items()]

    def _add(self, key: tuple[torch.device, torch.dtype], pair: Tensor) -> None:
        self.sums[key] = self.sums[key] + pair if key in self.sums else pair


class Evidence:
    def __init__(self) -> None:
        self.final: Fingerprint | None = None
        self.ys: Sequence[Tensor] = ()  # a sketch of each step, for each leaf
        self.surrogates = Tally()
