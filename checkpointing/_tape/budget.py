"""How many bytes a region may add on the compute device."""

import contextlib
import math
import re
from typing import Literal, NamedTuple

import torch

from .._sizes import parse_bytes
from .._storage import streams
from .usage import Usage

_PERCENTAGE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*%\s*")
_OTHER_FORMS = "It can also be a share such as '50%', or 'auto'."
_SHARE_OF_FREE = 0.85  # The rest is for the allocator's fragments and the libraries' workspaces.


class Share(NamedTuple):
    """A share of what autograd would hold."""

    fraction: float


Wish = int | Share | Literal["auto"] | None


def parse_budget(given: object) -> Wish:
    if given is None:
        return None
    if isinstance(given, str) and given.strip().lower() == "auto":
        return "auto"
    if isinstance(given, str) and (match := _PERCENTAGE.fullmatch(given)):
        if not float(match[1]):
            raise ValueError(f"memory_budget must be positive, not {given!r}")
        return Share(float(match[1]) / 100)
    try:
        if not (isinstance(given, float) and 0 < given <= 1):
            return parse_bytes(given, "memory_budget")
    except ValueError as error:
        raise ValueError(f"{error}. {_OTHER_FORMS}") from None
    raise ValueError(f"memory_budget is in bytes, so {given!r} is too small. {_OTHER_FORMS}")


class Budget:
    def __init__(self, wish: Wish, usage: Usage) -> None:
        self._wish, self._usage = wish, usage
        self._free: int | None = None

    @property
    def limit(self) -> float | None:
        """None asks for the least that is possible with one replay of each operator."""
        if isinstance(self._wish, Share):
            is_all = self._wish.fraction >= 1
            return math.inf if is_all else self._wish.fraction * self._usage.most_saved
        return self._free if self._wish == "auto" else self._wish

    @property
    def is_share(self) -> bool:
        """Whether the limit grows with what autograd saves."""
        return isinstance(self._wish, Share)

    def allowance(self, nbytes: int) -> int:
        """Room for something that is only helpful: that much, or a small part of a fixed budget."""
        limit = None if self.is_share else self.limit
        return nbytes if limit is None else min(nbytes, int(limit) // 32)

    def note_device(self, device: torch.device) -> None:
        """The region is about to run its first operator there."""
        if self._wish == "auto" and self._free is None and streams.serves(device):
            # A backend whose allocator cannot tell gets no budget, which takes little memory.
            with contextlib.suppress(RuntimeError):
                self._free = int(_SHARE_OF_FREE * torch.accelerator.get_memory_info(device)[0])
                # The caching allocator's idle blocks are free too.
                idle = torch.accelerator.memory_reserved(device)
                idle -= torch.accelerator.memory_allocated(device)
                self._free += int(_SHARE_OF_FREE * idle)

    def note_new_gradient(self, nbytes: int) -> None:
        """Backward will give a leaf its first `.grad`, which a budget does not count."""
        if self._free is not None:
            self._free = max(1, self._free - nbytes)
