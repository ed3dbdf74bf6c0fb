"""The picture of a plan. The only module that imports matplotlib."""

from collections.abc import Sequence

from matplotlib import pyplot
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import LogFormatter

from .._schedules import Advance, Free, Mixed, Record, Reverse, Store, walk

Point = tuple[float, float]

_MIB = 1 << 20
_COLOURS = {"stored state": "0.75", "forward": "C0", "forward, recorded": "C1", "backward": "C3"}


def draw(schedule: Mixed, curve: Sequence[Point], chosen: Point, plain_bytes: int) -> Figure:
    """`curve` and `chosen` are pairs of peak bytes and slowdown."""
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(11, 4), layout="constrained")
    _draw_schedule(left, schedule)
    right.plot([peak / _MIB for peak, _ in curve], [time for _, time in curve], label="budgets")
    right.plot(chosen[0] / _MIB, chosen[1], "o", color="C3", label="this plan")
    right.plot(plain_bytes / _MIB, 1, "s", color="black", label="plain loop")
    right.set(title="Predicted cost", xlabel="peak memory (MiB)", ylabel="time / plain loop")
    # Towards the smallest budget the time grows without bound, and would flatten the rest.
    right.set(xscale="log", ylim=(0, min(right.get_ylim()[1], 2.5 * chosen[1])))
    right.xaxis.set_major_formatter(LogFormatter())
    right.legend()
    return figure


def _draw_schedule(axes: Axes, schedule: Mixed) -> None:
    lines: dict[str, list[tuple[Point, Point]]] = {label: [] for label in _COLOURS}
    stored_at, now = {0: 0}, 0
    for action, position, _, _ in walk(schedule, schedule.length):
        match action:
            case Advance(stop) | Record(stop):
                assert position is not None
                label = "forward" if isinstance(action, Advance) else "forward, recorded"
                lines[label].append(((now, position), (now := now + stop - position, stop)))
            case Reverse(start, stop):
                lines["backward"].append(((now, stop), (now := now + stop - start, start)))
            case Store(at):
                stored_at[at] = now
            case Free(at):
                lines["stored state"].append(((stored_at.pop(at), at), (now, at)))
    lines["stored state"].append(((0, 0), (now, 0)))
    for label, colour in _COLOURS.items():
        width = 0.6 if label == "stored state" else 1.5
        axes.add_collection(LineCollection(lines[label], color=colour, lw=width, label=label))
    axes.autoscale()
    axes.set(title="Schedule", xlabel="steps run, forward and backward", ylabel="position")
    axes.legend(loc="upper right")
