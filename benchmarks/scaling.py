"""How `rematerialize`'s time and host memory grow when a loop has ten times the steps.

python -m benchmarks.scaling
"""

import argparse
import contextlib
import functools
import json
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from checkpointing import rematerialize

from .measure import in_fresh_process, interleaved, peak_of, print_table, ratio

METHODS: dict[str, Callable[[], Any]] = {
    "plain": contextlib.nullcontext,
    "no budget": rematerialize,
    "50%": functools.partial(rematerialize, memory_budget="50%"),
    "4 MiB": functools.partial(rematerialize, memory_budget="4 MiB"),
}


def losses(steps: int, weight: Tensor) -> Tensor:
    """The tensors are small, so the record is most of the memory. Each step adds to a list."""
    h, found = torch.randn(32, 64), []
    for _ in range(steps):
        h = h + 0.1 * torch.sin(h @ weight)
        found.append(h.square().mean())
    return torch.stack(found).sum()


def trajectory(steps: int, weight: Tensor) -> Tensor:
    """Each step reads an earlier state from a buffer, and writes its own there."""
    h, path = torch.randn(64, 64), torch.zeros(steps + 1, 64, 64)
    for t in range(steps):
        h = h + 0.1 * torch.sin((h + path[t // 2]) @ weight)
        path[t + 1] = h.detach()
    return h.square().mean()


LOOPS = {"losses": (losses, 2000, list(METHODS)), "trajectory": (trajectory, 300, [*METHODS][:2])}


def run(name: str, method: str, steps: int) -> None:
    torch.manual_seed(0)
    weight = torch.linalg.qr(torch.randn(64, 64))[0].requires_grad_()
    with METHODS[method]():
        loss = LOOPS[name][0](steps, weight)
    loss.backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3, help="timed runs of each method")
    parser.add_argument("--peak", help=argparse.SUPPRESS)  # The fresh process of one measurement.
    arguments = parser.parse_args()
    if arguments.peak:
        name, method, steps = json.loads(arguments.peak)
        with warnings.catch_warnings(record=True):  # Half of three steps is too small a budget.
            run(name, method, 3)
        print(peak_of(functools.partial(run, name, method, steps), "cpu"))
        return
    rows = []
    for name, (_, steps, methods) in LOOPS.items():
        cases = [(name, method, n) for method in methods for n in (steps, 10 * steps)]
        jobs = {case: functools.partial(run, *case) for case in cases}
        times = interleaved(jobs, arguments.rounds, "cpu")
        for short, long in zip(cases[::2], cases[1::2]):
            less, more = (in_fresh_process(__spec__.name, case) for case in (short, long))
            seconds = f"{min(times[long]):.2f}", f"{ratio(times[long], times[short]):.1f}"
            rows.append([f"`{name}`", short[1], *seconds, f"{more:.0f}", f"{more / less:.1f}"])
    print_table(["Loop", "Budget", "Time (s)", "Growth", "Resident peak (MiB)", "Growth"], rows)


if __name__ == "__main__":
    main()
