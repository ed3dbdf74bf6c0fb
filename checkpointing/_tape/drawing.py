"""The picture of a region's memory. It imports matplotlib, so it is imported only when needed."""

import math

from matplotlib import pyplot
from matplotlib.figure import Figure

from .usage import Sample, Usage

_MIB = 1 << 20


def draw(usage: Usage) -> Figure:
    counts, end = usage.counts, usage.counts.operators

    def progress(position: int) -> int:
        return position if position >= 0 else 2 * end - ~position

    samples = sorted(usage.samples, key=lambda sample: progress(sample.position))
    if samples and samples[-1].position < 0 and not counts.storages:  # Backward has freed it all.
        samples.append(Sample(~0, 0, 0))
    times = [0, *(progress(sample.position) for sample in samples)]
    figure, axes = pyplot.subplots(figsize=(8, 4), layout="constrained")
    plain = [0, *(sample.plain / _MIB for sample in samples)]
    axes.plot(times, plain, color="0.6", label="saved tensors, without rematerialize")
    axes.plot(
        times,
        [0, *(sample.nbytes / _MIB for sample in samples)],
        label="all tensors, with rematerialize",
    )
    axes.plot(
        progress(counts.near_peak.position), counts.peak / _MIB, "o", color="C3", label="peak"
    )
    if usage.limit is not None and usage.limit < math.inf:
        axes.axhline(usage.limit / _MIB, color="C3", linestyle="--", label="budget")
    axes.axvline(end, color="black", linewidth=0.5)
    axes.set_xticks([0, end / 2, end, 1.5 * end], ["", "forward", "", "backward"])
    axes.set(xlim=(0, max(1, 2 * end)), ylim=(0, None), ylabel="memory (MiB)")
    axes.legend()
    return figure
