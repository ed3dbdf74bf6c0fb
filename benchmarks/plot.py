"""Draws docs/memory-time.png from the tables in docs/benchmarks.md, so the two cannot disagree."""

import itertools
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from .methods import LABELS

DOCS = Path(__file__).parents[1] / "docs"
TITLES = {
    "small_rnn": "A tiny recurrent net",
    "lstm": "An LSTM",
    "wave": "A 2-D wave equation",
    "meta": "Unrolled SGD",
    "forced": "A rainfall and runoff model",
}
OURS = {
    "rematerialize": ("D", "tab:green"),
    "scan": ("o", "tab:blue"),
    "compiled": ("*", "tab:red"),
}
PEERS = {"plain": "s", "reentrant": "^", "non-reentrant": "v", "torch.compile": "P", "equinox": "X"}


def table(title: str) -> dict[str, dict[str, str]]:
    """The cells of the table with that title, by column and by row."""
    lines = (DOCS / "benchmarks.md").read_text(encoding="utf-8").splitlines()
    rest = itertools.dropwhile(lambda line: not line.startswith(f"| {title} |"), lines)
    heading, _, *rows = (line[2:-2].split(" | ") for line in itertools.takewhile(bool, rest))
    return {name: {row[0]: row[i] for row in rows} for i, name in enumerate(heading) if i}


def main() -> None:
    times, peaks = table("Time / plain loop"), table("Peak MiB")
    figure = Figure(figsize=(10, 6), layout="constrained")
    *panels, key = figure.subplots(2, 3).flat
    styles = {
        m: {"marker": s, "color": c, "ms": 15 if s == "*" else 8} for m, (s, c) in OURS.items()
    }
    styles |= {m: {"marker": s, "color": "0.25", "mfc": "none", "ms": 10} for m, s in PEERS.items()}
    plain_number = FuncFormatter(lambda value, _: f"{value:g}")
    for axes, name in zip(panels, times):
        axes.axhline(1, color="0.6", linewidth=0.8)
        for method, style in styles.items():
            if (time := times[name][LABELS[method]]) != "fails":
                point = float(peaks[name][LABELS[method]]), float(time)
                axes.plot(*point, linestyle="", label=LABELS[method].replace("`", ""), **style)
        axes.set_title(TITLES[name.strip("`")])
        axes.set(xscale="log", yscale="log", xlim=(0.05, 8000), ylim=(0.02, 20))
        axes.set_yticks([0.1, 0.3, 1, 3, 10])
        for axis in (axes.xaxis, axes.yaxis):
            axis.set(major_formatter=plain_number, minor_formatter=NullFormatter())
        axes.grid(alpha=0.25)
    key.set_axis_off()
    key.legend(*panels[0].get_legend_handles_labels(), loc="center", frameon=False, labelspacing=1)
    figure.supxlabel("Peak memory (MiB). Down and to the left is better.")
    figure.supylabel("Time / plain loop")
    figure.savefig(DOCS / "memory-time.png", dpi=110)


if __name__ == "__main__":
    main()
