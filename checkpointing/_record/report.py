"""Counts the bytes of one `rematerialize` region, and prints them."""

from collections import Counter

from .._sizes import format_bytes, table


class Usage:
    """The running totals. They hold no tensor, so the caller's report keeps nothing alive."""

    def __init__(self) -> None:
        self.saved = 0  # What autograd would hold now.
        self.resident = 0  # The part of that which is in memory and could be dropped.
        self.stored = 0  # Stored states, wherever they are.
        self.fixed = 0  # Stored states and kept tensors, on the compute device.
        self.kept: Counter[str] = Counter()
        self.most_saved = self.most_held = 0
        self.most_kept: Counter[str] = Counter()
        self.operators = self.recomputed = 0

    def add_stored(self, nbytes: int, why_kept: str | None, *, on_device: bool = True) -> None:
        if why_kept is None:
            self.stored += nbytes
        else:
            self.kept[why_kept] += nbytes
            self.most_kept[why_kept] = max(self.most_kept[why_kept], self.kept[why_kept])
        if on_device:
            self.fixed += nbytes

    def add_kept(self, nbytes: int, why: str) -> None:
        self.saved += nbytes
        self.add_stored(nbytes, why)

    def note_peak(self, temporaries: int = 0) -> None:
        self.most_saved = max(self.most_saved, self.saved)
        self.most_held = max(self.most_held, self.resident + self.fixed + temporaries)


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
        return dict(self._usage.most_kept.most_common())

    @property
    def operators(self) -> int:
        """The number of operators that were recorded."""
        return self._usage.operators

    @property
    def recomputed(self) -> int:
        """The number of operators that were run again."""
        return self._usage.recomputed

    def __repr__(self) -> str:
        rows = [
            ("autograd would have held", format_bytes(self.saved_bytes)),
            ("held", format_bytes(self.held_bytes)),
            *((f"kept: {why}", format_bytes(size)) for why, size in self.kept_bytes.items()),
            ("operators recorded", f"{self.operators:,}"),
            ("operators recomputed", f"{self.recomputed:,}"),
        ]
        return table(("rematerialize", ""), rows)
