"""Whether `memory_budget` holds, what it costs in time, and how well `plan` foresees both.

python -m benchmarks.budgets [--device cuda]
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
        times, plain_peak = (
            interleaved(jobs, rounds, device),
            peak("plain", name, device, in_use=True),
        )
        for limit in limits:
            used = peak("scan", name, device, in_use=True, memory_budget=limit * MIB)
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
    peaks = {
        steps: peak("scan", "wave", device, steps, in_use=True, checkpoints=20)
        for steps in (1000, 10_000)
    }
    print_table(
        ["Steps of `wave`, `checkpoints=20`", "Peak (MiB)", "Against 1,000 steps"],
        [[f"{n:,}", f"{used:.1f}", f"{used / peaks[1000]:.2f}"] for n, used in peaks.items()],
    )


def second_order(device: str) -> None:
    plain, ours = (
        peak(method, "wave", device, in_use=True, order=2) for method in ("plain", "scan")
    )
    print_table(
        ["Hessian-vector product of `wave`", "Peak (MiB)", "Against plain"],
        [["plain", f"{plain:.0f}", "1.00"], ["scan", f"{ours:.0f}", f"{ours / plain:.2f}"]],
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each case")
    parser.add_argument("--workloads", nargs="*", choices=BUDGETS, default=list(BUDGETS))
    parser.add_argument("--no-long", dest="long", action="store_false", help="budgets only")
    arguments = parser.parse_args()
    budgets(arguments.device, arguments.rounds, arguments.workloads)
    if arguments.long:
        lengths(arguments.device)
        second_order(arguments.device)


if __name__ == "__main__":
    main()
