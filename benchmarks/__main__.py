"""Time and peak memory of each method on each workload, with a check of the gradients."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from .measure import build, interleaved, peak, print_table, ratio
from .methods import LABELS, Job, job
from .workloads import WORKLOADS

_TOLERANCE = 1e-3  # float32, summed in another order over thousands of steps
_SECONDS, _SPREAD = "Plain loop, seconds", "Largest gap between halves"
_FAILS = ("torch.compile", "meta")  # It cannot differentiate twice.

Column = dict[str, str]


def difference(gradients: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> float:
    return max(float((a.cpu() - b).norm() / b.norm()) for a, b in zip(gradients, reference))


def time_column(name: str, methods: list[str], arguments: argparse.Namespace) -> Column:
    workload = build(name, arguments.device, arguments.steps)
    jobs: dict[str, Job] = {method: job(method, name, workload) for method in methods}
    reference = [gradient.cpu().clone() for gradient in jobs["plain"]()]
    errors = {method: difference(run(), reference) for method, run in jobs.items()}
    if wrong := [method for method, error in errors.items() if not error < _TOLERANCE]:
        sys.exit(f"gradients differ from the plain loop's on {name}: {', '.join(wrong)}")
    times = interleaved(jobs, arguments.rounds, arguments.device)
    column = {LABELS[method]: f"{ratio(times[method], times['plain']):.2f}" for method in jobs}
    column[_SECONDS] = f"{min(times['plain']):.2f}"
    column["Largest gradient error"] = f"{max(errors.values()):.0e}"
    if arguments.rounds > 1:  # The even and the odd rounds are two measurements of each ratio.
        halves = [[ratio(times[m][i::2], times["plain"][i::2]) for i in (0, 1)] for m in jobs]
        column[_SPREAD] = f"{max(max(pair) / min(pair) for pair in halves) - 1:.0%}"
    return column


def peak_column(name: str, methods: list[str], arguments: argparse.Namespace) -> Column:
    peaks = {m: peak(m, name, arguments.device, arguments.steps) for m in methods}
    return {LABELS[method]: f"{max(0.1, mib):.1f}" for method, mib in peaks.items()}


def main() -> None:
    peers = [method for method in LABELS if method != "plain"]
    installed = [m for m in peers if m != "equinox" or importlib.util.find_spec("equinox")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--methods", nargs="+", choices=peers, default=installed)
    parser.add_argument("--rounds", type=int, default=16, help="timed runs of each method, or 0")
    parser.add_argument("--steps", type=int, help="instead of each workload's own length")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="time only")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads\n")
    for title, measure, is_wanted in (
        ("Time / plain loop", time_column, arguments.rounds),
        ("Peak MiB", peak_column, arguments.memory),
    ):
        if not is_wanted:
            continue
        columns = [
            measure(n, [m for m in ("plain", *arguments.methods) if (m, n) != _FAILS], arguments)
            for n in arguments.workloads
        ]
        labels = max(columns, key=len)
        rows = [[label, *(column.get(label, "fails") for column in columns)] for label in labels]
        print_table([title, *(f"`{name}`" for name in arguments.workloads)], rows)


if __name__ == "__main__":
    main()
