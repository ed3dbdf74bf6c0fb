"""Counts the bytes of one `rematerialize` region, and prints them."""

import types
from collections import Counter
from typing import TYPE_CHECKING, Any

from .._sizes import format_bytes, table

if TYPE_CHECKING:
    from .._native.extension import Counts


class Usage:
    """The running totals. They hold no tensor, so the caller's report keeps nothing alive."""

    def __init__(self, counts: "Counts", recorder: str) -> None:
        self.counts, self.recorder = counts, recorder
        self.stored = 0  # Stored states, wherever they are.
        self.fixed = 0  # Stored states and kept tensors, on the compute device.
        self.masks = 0  # The bits of random masks, which spare a replay the draws.
        self.unfollowed = 0  # The kept tensors that are not among the recorder's own counts.
        self.kept: Counter[str] = Counter()
        self.most_saved = self.most_held = 0
        self.most_kept: Counter[str] = Counter()

    @classmethod
    def of_nothing(cls) -> "Usage":
        """The usage of a region that does nothing, and so needs no recorder to be built."""
        counts: Any = types.SimpleNamespace(operators=0, recomputed=0)
        return cls(counts, "none")

    def add_stored(self, nbytes: int, why_kept: str | None, *, on_device: bool = True) -> None:
        if why_kept is None:
            self.stored += nbytes
        else:
            self.kept[why_kept] += nbytes
            self.most_kept[why_kept] = max(self.most_kept[why_kept], self.kept[why_kept])
        if on_device:
            self.fixed += nbytes

    def note_peak(self, temporaries: int = 0) -> None:
        counts = self.counts
        self.most_saved = max(self.most_saved, counts.most_saved, counts.saved + self.unfollowed)
        self.most_held = max(
            self.most_held, counts.resident + self.fixed + self.masks + temporaries
        )


class Counted:
    """Reports a saved tensor that the recorder does not follow, for as long as this lives."""

    def __init__(self, usage: Usage, nbytes: int, why: str) -> None:
        self._usage, self._nbytes, self._why = usage, nbytes, why
        self._add(nbytes)
        usage.note_peak()

    def __del__(self) -> None:
        self._add(-self._nbytes)

    def _add(self, nbytes: int) -> None:
        self._usage.unfollowed += nbytes
        self._usage.add_stored(nbytes, self._why)


class Report:
    """What `rematerialize` has done so far. Print it after backward."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    @property
    def saved_bytes(self) -> int:
        """The most that autograd would have held, without inputs and weights."""
        return self._usage.most_saved

    @property
    def held_bytes(self) -> int:
        """The most that was held in its place, on the compute device."""
        return self._usage.most_held

    @property
    def kept_bytes(self) -> dict[str, int]:
        """For each reason why something could not be replayed, the most that was kept."""
        return dict((+self._usage.most_kept).most_common())

    @property
    def operators(self) -> int:
        """The number of operators that were recorded."""
        return self._usage.counts.operators

    @property
    def recomputed(self) -> int:
        """The number of operators that were run again."""
        return self._usage.counts.recomputed

    @property
    def recorder(self) -> str:
        """Which recorder ran: "native", "python", or "none" if the region did nothing."""
        return self._usage.recorder

    def __repr__(self) -> str:
        rows = [
            ("autograd would have held", format_bytes(self.saved_bytes)),
            ("held", format_bytes(self.held_bytes)),
            *((f"kept: {why}", format_bytes(size)) for why, size in self.kept_bytes.items()),
            ("operators recorded", f"{self.operators:,}"),
            ("operators recomputed", f"{self.recomputed:,}"),
            ("recorder", self.recorder),
        ]
        return table(("rematerialize", ""), rows)
