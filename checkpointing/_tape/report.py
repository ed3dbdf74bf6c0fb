"""What a `rematerialize` region tells its caller, and what it warns of."""

import math
import os
from collections import Counter
from typing import TYPE_CHECKING

from .._errors import warn
from .._memory.savings import saves_little, warn_of_little_saving
from .._sizes import format_bytes, table
from . import reasons
from .usage import Usage

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SOURCES_SHOWN = 5


class Report:
    """What `rematerialize` has done so far. Print it after backward."""

    def __init__(self, usage: Usage) -> None:
        self._usage = usage

    @property
    def peak_bytes(self) -> int:
        """The most that both passes have added on the compute device, as a budget counts it."""
        return self._usage.counts.peak

    @property
    def peak_by_kind(self) -> dict[str, int]:
        """What the peak consists of, the largest part first."""
        usage, near = self._usage, self._usage.counts.near_peak
        kinds, rest = Counter({"saved tensors": near.resident}), near.held
        for kind, nbytes in {**usage.kept_at_peak, "stored states": usage.states_at_peak}.items():
            kinds[kind] = min(nbytes, rest)
            rest -= kinds[kind]
        kinds["tensors that the program holds"], kinds[self._working()] = rest, near.working
        return dict((+kinds).most_common())

    @property
    def peak_by_source(self) -> dict[str, int]:
        """The same, by the line and the operator that made each tensor."""
        near = self._usage.counts.near_peak
        sources = Counter({self._working(): near.working})
        for name, nbytes in zip(self._usage.sites, near.by_site):
            sources[name] += nbytes
        return dict((+sources).most_common())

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
    def offloaded_bytes(self) -> int:
        """The saved tensors that were sent to the host in place of being recomputed."""
        return self._usage.offloaded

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

    def plot(self, path: str | os.PathLike[str] | None = None) -> "Figure":
        """Draws the memory over both passes with matplotlib, and saves that if given a path."""
        from .drawing import draw

        figure = draw(self._usage)
        if path is not None:
            figure.savefig(path)
        return figure

    def __repr__(self) -> str:
        counts, sources = self._usage.counts, list(self.peak_by_source.items())
        position = counts.near_peak.position
        name, place = ("forward", position) if position >= 0 else ("backward", ~position)
        when = f"{name}, at operator {place:,} of {self.operators:,}"
        rows = [
            ("autograd would have held", format_bytes(self.saved_bytes)),
            ("held in its place", format_bytes(self.held_bytes)),
            *((f"kept: {why}", format_bytes(size)) for why, size in self.kept_bytes.items()),
            *[("offloaded", format_bytes(self.offloaded_bytes))] * bool(self.offloaded_bytes),
            *self._budget(),
            (f"peak ({when})", format_bytes(self.peak_bytes)),
            *((f"  {kind}", format_bytes(size)) for kind, size in self.peak_by_kind.items()),
            ("the peak's largest sources", ""),
            *((f"  {name}", format_bytes(size)) for name, size in sources[:_SOURCES_SHOWN]),
            ("operators recorded", f"{self.operators:,}"),
            ("operators recomputed", f"{self.recomputed:,}"),
            ("recomputation, as a share of the forward pass's time", f"{self._share():.0%}"),
            *self._other_budgets(),
            ("recorder", self.recorder),
        ]
        return table(("rematerialize", ""), rows)

    def _share(self) -> float:
        return self._usage.counts.recomputed_cost / max(1, self._usage.counts.cost)

    def _budget(self) -> list[tuple[str, str]]:
        if (limit := self._usage.limit) is None or limit == math.inf:
            return []
        is_missed = self._usage.has_missed_the_budget
        return [("budget (missed)" if is_missed else "budget", format_bytes(limit))]

    def _working(self) -> str:
        is_backward = self._usage.counts.near_peak.position < 0
        return "gradients and recomputed tensors" if is_backward else "a kernel's workspace"

    def _other_budgets(self) -> list[tuple[str, str]]:
        if (forecast := self._usage.forecast) is None or not forecast.by_price:
            return []
        # What has been recomputed under this peak corrects the forecast for the others.
        actual, foreseen = self._share(), forecast.recomputation(self.peak_bytes)
        smaller, larger = self.peak_bytes * 2 / 3, self.peak_bytes * 3 / 2
        more, less = forecast.recomputation(smaller), forecast.recomputation(larger)
        if actual and foreseen:
            more, less = more + actual - foreseen, less * actual / foreseen
        is_feasible = smaller >= forecast.least
        return [
            (f"  with a budget of {format_bytes(budget)}", text)
            for budget, text in [
                (smaller, f"about {more:.0%}" if is_feasible else "too small"),
                (larger, f"about {less:.0%}"),
            ]
        ]


def warn_of_a_missed_budget(usage: Usage, limit: float, least: int) -> None:
    report = Report(usage)
    kinds, sources = (
        "; ".join(f"{name} ({format_bytes(size)})" for name, size in list(parts.items())[:3])
        for parts in (report.peak_by_kind, report.peak_by_source)
    )
    warn(
        f"rematerialize cannot meet its memory_budget of {format_bytes(limit)}, and holds "
        f"the least that it can. The least budget that would do is {least} bytes "
        f"({format_bytes(least)}). The peak consists of: {kinds}. "
        f"Its largest sources are: {sources}."
    )


def warn_if_all_is_one_call(usage: Usage) -> None:
    if 4 * usage.largest_call > 3 * usage.most_saved and saves_little(
        usage.largest_call, usage.most_saved
    ):
        cause = (
            f"nearly all that autograd holds, {format_bytes(usage.most_saved)}, comes from one "
            "compiled graph, which can only be replayed as a whole. Compile each layer in place of "
            "the whole model."
        )
        warn_of_little_saving("rematerialize", cause)


def warn_if_little_is_saved(usage: Usage) -> None:
    kept = usage.most_kept.copy()
    del kept[reasons.ASKED]
    if saves_little(kept.total(), usage.most_saved):
        why, size = kept.most_common(1)[0]
        remedy = reasons.REMEDIES.get(why, reasons.USUAL_REMEDY)
        cause = f"It cannot replay what it keeps, of which {format_bytes(size)} are {why}. {remedy}"
        warn_of_little_saving(
            "rematerialize", cause, (min(kept.total(), usage.most_saved), usage.most_saved)
        )
