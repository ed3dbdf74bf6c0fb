"""Whether `memory_budget` holds, what it costs in time, and how well `plan` foresees both.

python -m benchmarks.budgets [--device cuda] [--plot docs/memory-time.png]
"""

import argparse
import statistics

import checkpointing

from .measure import MIB, build, interleaved, peak, print_table, ratio
from .methods import job

BUDGETS = {"small_rnn": [4], "lstm": [24, 10], "wave": [8], "meta": [6]}  # MiB
CURVE_BUDGETS, CURVE_BLOCKS = [7, 10, 24, 100, 250], [8, 32, 125, 500]
LABELS = {
    "scan": "scan(memory_budget=...)",
    "reentrant": "torch.utils.checkpoint, reentrant",
    "non-reentrant": "torch.utils.checkpoint, non-reentrant",
    "plain": "plain loop",
}


def budgets(device: str, rounds: int) -> None:
    measured, predicted = [], []
    for name, limits in BUDGETS.items():
        workload = build(name, device)
        jobs = {limit: job("scan", name, workload, memory_budget=limit * MIB) for limit in limits}
        jobs[0] = job("plain", name, workload)
        interleaved(jobs, 1, device)  # warms up
        profile = checkpointing.profile(workload.step, workload.init, workload.xs)
        times, plain_peak = interleaved(jobs, rounds, device), peak("plain", name, device)
        for limit in limits:
            used = peak("scan", name, device, memory_budget=limit * MIB)
            seconds, slowdown = statistics.median(times[limit]), ratio(times[limit], times[0])
            plan = checkpointing.plan(profile, len(workload.xs), limit * MIB)
            case = [f"`{name}`", str(limit)]
            measured.append([*case, f"{used:.1f}", f"{plain_peak:.0f}", f"{slowdown:.2f}"])
            pairs = [
                (plan.peak_bytes / MIB, used),
                (plan.seconds, seconds),
                (plan.slowdown, slowdown),
            ]
            predicted.append(case + [f"{a:.2f} / {b:.2f} ({a / b - 1:+.0%})" for a, b in pairs])
    case = ["Workload", "Budget (MiB)"]
    print_table([*case, "Peak (MiB)", "Plain loop's peak (MiB)", "Time / plain"], measured)
    print("Predicted by `plan` / measured:\n")
    print_table([*case, "Peak (MiB)", "Time (s)", "Time / plain"], predicted)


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
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each case")
    parser.add_argument("--plot", metavar="PNG", help="draw memory against time, and no tables")
    arguments = parser.parse_args()
    if arguments.plot:
        plot(arguments.plot, arguments.device, arguments.rounds)
    else:
        budgets(arguments.device, arguments.rounds)
        lengths(arguments.device)
        second_order(arguments.device)


if __name__ == "__main__":
    main()
