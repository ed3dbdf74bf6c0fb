"""Whether `memory_budget` holds, what it costs in time, and how well `plan` foresees both.

python -m benchmarks.budgets [--device cuda] [--plot docs/memory-time.png]
"""

import argparse
import functools
from collections.abc import Callable
from typing import Any

from checkpointing import plan, profile

from .measure import MIB, build, interleaved, peak, print_table, ratio
from .methods import job
from .workloads import Workload

BUDGETS = {"small_rnn": [8], "lstm": [24, 10], "wave": [8], "meta": [6]}  # MiB
CURVE_BUDGETS, CURVE_BLOCKS = [7, 10, 24, 100, 250], [8, 32, 125, 500]
LABELS = {
    "scan": "scan(memory_budget=...)",
    "reentrant": "torch.utils.checkpoint, reentrant",
    "non-reentrant": "torch.utils.checkpoint, non-reentrant",
    "plain": "plain loop",
}


def budgets(device: str, rounds: int, names: list[str]) -> None:
    measured, predicted = [], []
    for name in names:
        workload, limits = build(name, device), BUDGETS[name]
        # Profiled in each round, so that a prediction meets the machine as its measurement does.
        jobs: dict[Any, Callable[[], object]] = {"plain": job("plain", name, workload)}
        profiles: dict[int, list[Any]] = {limit: [] for limit in limits}
        for limit in limits:
            jobs[limit] = job("scan", name, workload, memory_budget=limit * MIB)
            jobs["profile", limit] = functools.partial(_profile, workload, profiles[limit])
        interleaved(jobs, 1, device)  # warms up
        times, plain_peak = interleaved(jobs, rounds, device), peak("plain", name, device)
        for limit in limits:
            used = peak("scan", name, device, memory_budget=limit * MIB)
            plans = [plan(found, len(workload.xs), limit * MIB) for found in profiles[limit][1:]]
            case, slowdown = [f"`{name}`", str(limit)], ratio(times[limit], times["plain"])
            measured.append([*case, f"{used:.1f}", f"{plain_peak:.0f}", f"{slowdown:.2f}"])
            foreseen = plans[0].peak_bytes / MIB
            seconds = [planned.seconds for planned in plans]
            cells = [f"{foreseen:.1f}", f"{foreseen / used - 1:+.0%}"]
            cells += [
                f"{min(seconds):.2f}",
                f"{ratio(seconds, times[limit]) - 1:+.0%}",
            ]
            predicted.append(case + cells)
    case = ["Workload", "Budget (MiB)"]
    print_table([*case, "Peak (MiB)", "Plain loop's peak (MiB)", "Time / plain"], measured)
    print_table([*case, "Planned peak (MiB)", "Error", "Planned time (s)", "Error"], predicted)


def _profile(workload: Workload, profiles: list[Any]) -> None:
    profiles.append(profile(workload.step, workload.init, workload.xs))


def lengths(device: str) -> None:
    peaks = {steps: peak("scan", "wave", device, steps, checkpoints=20) for steps in (1000, 10_000)}
    print_table(
        ["Steps of `wave`, `checkpoints=20`", "Peak (MiB)", "Against 1,000 steps"],
        [[f"{n:,}", f"{used:.1f}", f"{used / peaks[1000]:.2f}"] for n, used in peaks.items()],
    )


def second_order(device: str) -> None:
    plain, ours = (peak(method, "wave", device, order=2) for method in ("plain", "scan"))
    print_table(
        ["Hessian-vector product of `wave`", "Peak (MiB)", "Against plain"],
        [["plain", f"{plain:.0f}", "1.00"], ["scan", f"{ours:.0f}", f"{ours / plain:.2f}"]],
    )


def plot(path: str, device: str, rounds: int) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    cases = [("plain", {})]
    cases += [("scan", {"memory_budget": limit * MIB}) for limit in CURVE_BUDGETS]
    cases += [
        (method, {"block_size": size})
        for method in ("reentrant", "non-reentrant")
        for size in CURVE_BLOCKS
    ]
    workload = build("lstm", device)
    jobs = dict(enumerate(job(method, "lstm", workload, **options) for method, options in cases))
    jobs[0]()  # warms up
    times = interleaved(jobs, rounds, device)
    curves: dict[str, list[tuple[float, float]]] = {method: [] for method in LABELS}
    for index, (method, options) in enumerate(cases):
        point = peak(method, "lstm", device, **options), ratio(times[index], times[0])
        curves[method].append(point)

    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for (method, points), style in zip(curves.items(), ("o-", "^:", "v:", "ks")):
        axes.plot(*zip(*points), style, label=LABELS[method])
        if "reentrant" in method:
            for size, point in zip(CURVE_BLOCKS, points):
                axes.annotate(size, point, (4, 4), textcoords="offset points", size=7, color="0.4")
    axes.set(xscale="log", xlabel="peak memory (MiB)", ylabel="time / plain loop", ylim=(0, None))
    axes.set_title(f"lstm, {len(workload.xs):,} steps, {device}; grey numbers are block sizes")
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    axes.grid(alpha=0.3)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=120)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each case")
    parser.add_argument("--workloads", nargs="*", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--no-long", dest="long", action="store_false", help="budgets only")
    parser.add_argument("--plot", metavar="PNG", help="draw memory against time, and no tables")
    arguments = parser.parse_args()
    if arguments.plot:
        plot(arguments.plot, arguments.device, arguments.rounds)
    else:
        budgets(arguments.device, arguments.rounds, arguments.workloads)
        if arguments.long:
            lengths(arguments.device)
            second_order(arguments.device)


if __name__ == "__main__":
    main()
