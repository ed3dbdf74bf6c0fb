"""Time and peak memory of each method on each workload, with a check of the gradients."""

import argparse
import importlib.util
import sys
from collections.abc import Sequence

import torch

from .measure import build, interleaved, peak, print_table, ratio, seconds
from .methods import Job, job
from .workloads import WORKLOADS

METHODS = ["reentrant", "non-reentrant", "scan", "static", "compiled", "torch.compile", "equinox"]
_COMPILING = ("compiled", "torch.compile", "equinox")
_TOLERANCE = 1e-3  # float32, summed in another order over thousands of steps


def difference(gradients: Sequence[torch.Tensor], reference: Sequence[torch.Tensor]) -> float:
    return max(float((a.cpu() - b).norm() / b.norm()) for a, b in zip(gradients, reference))


def report(name: str, arguments: argparse.Namespace) -> bool:
    """Prints one workload's table. Returns whether all gradients agree with the plain loop's."""
    device = arguments.device
    workload = build(name, device, arguments.steps)
    jobs: dict[str, Job] = {"plain": job("plain", name, workload)}
    reference = [gradient.cpu().clone() for gradient in jobs["plain"]()]
    first_call, errors, failed = {}, {"plain": 0.0}, []
    for method in arguments.methods:
        run = job(method, name, workload)
        try:
            first_call[method] = seconds(run, device)
        except RuntimeError as error:
            if method != "torch.compile":  # which cannot differentiate twice
                raise
            failed.append([method, f"fails: {str(error).splitlines()[0][:70]}", "", "", "", "", ""])
            continue
        jobs[method], errors[method] = run, difference(run(), reference)
    times = interleaved(jobs, arguments.rounds, device)
    rows = [
        [
            method,
            f"{min(times[method]):.2f}",
            f"{ratio(times[method], times['plain']):.2f}",
            f"{ratio(times[method], times['reentrant']):.2f}" if "reentrant" in times else "",
            f"{peak(method, name, device, arguments.steps):.1f}" if arguments.memory else "",
            f"{errors[method]:.0e}" if method != "plain" else "",
            f"{first_call[method]:.0f}" if method in _COMPILING else "",
        ]
        for method in jobs
    ]
    title = f"`{name}`, {len(workload.xs):,} steps"
    columns = ["Time (s)", "/ plain", "/ reentrant", "Peak (MiB)", "Gradient error"]
    print_table([title, *columns, "First call (s)"], rows + failed)
    return all(error < _TOLERANCE for error in errors.values())


def main() -> None:
    installed = [m for m in METHODS if m != "equinox" or importlib.util.find_spec("equinox")]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=installed)
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each method")
    parser.add_argument("--steps", type=int, help="instead of each workload's own length")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="time only")
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {arguments.device}, {torch.get_num_threads()} threads\n")
    if wrong := [name for name in arguments.workloads if not report(name, arguments)]:
        sys.exit(f"gradients differ from the plain loop's on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
