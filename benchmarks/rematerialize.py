"""Time and peak memory of `rematerialize` on unchanged scripts, and its cost for each operator.

python -m benchmarks.rematerialize [--device cuda]
"""

import argparse
import contextlib
import functools
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from checkpointing import rematerialize

from .curves import LAYERS, by_hand
from .measure import in_fresh_process, interleaved, peak_of, print_table, ratio
from .scripts import SCRIPTS, Script


def methods_of(name: str) -> dict[str, Callable[[], Any]]:
    methods: dict[str, Callable[[], Any]] = {
        "plain": contextlib.nullcontext,
        "`rematerialize()`": rematerialize,
    }
    if name in LAYERS:
        methods["`torch.utils.checkpoint`"] = by_hand(LAYERS[name])
    return methods


def gradients(script: Script, within: Callable[[], Any]) -> Sequence[Tensor]:
    torch.manual_seed(0)
    with within():
        loss = script[0]()
    return torch.autograd.grad(loss, script[1])


def build(name: str, device: str, *steps: int) -> Script:
    torch.set_default_device(None if device == "cpu" else device)
    return SCRIPTS[name](*steps)


def peak(name: str, method: str, device: str) -> float:
    return in_fresh_process(__spec__.name, [name, method, device])


def report(name: str, device: str, rounds: int, *, memory: bool) -> bool:
    script = build(name, device)
    jobs = {
        key: functools.partial(gradients, script, within)
        for key, within in methods_of(name).items()
    }
    found = {key: torch.cat([grad.flatten() for grad in job()]) for key, job in jobs.items()}
    errors = {
        key: float((found[key] - found["plain"]).norm() / found["plain"].norm()) for key in jobs
    }
    times = interleaved(jobs, rounds, device)
    rows = [
        [
            key,
            f"{min(times[key]):.2f}",
            f"{ratio(times[key], times['plain']):.2f}",
            f"{peak(name, key, device):.0f}" if memory else "",
            f"{errors[key]:.0e}",
        ]
        for key in jobs
    ]
    print_table([f"`{name}`", "Time (s)", "/ plain", "Peak (MiB)", "Gradient error"], rows)
    return max(errors.values()) < 1e-3


def cost_of_an_operator(device: str, rounds: int) -> None:
    """Tiny tensors, so that nearly all of the added time is the recorder's own."""
    weight, steps = torch.eye(8, device=device, requires_grad=True), 1000

    def run(within: Callable[[], Any], backward: bool) -> None:
        h = weight
        with within():
            for _ in range(steps):
                h = torch.tanh(h @ weight + 1) * 0.5
        if backward:
            h.sum().backward()

    ways = {
        "plain": contextlib.nullcontext,
        "`verify=False`": functools.partial(rematerialize, block_size=200, verify=False),
        "verified": functools.partial(rematerialize, block_size=200),
    }
    jobs = {
        (key, both): functools.partial(run, within, both)
        for key, within in ways.items()
        for both in (False, True)
    }
    times = interleaved(jobs, 3 * rounds, device)
    rows = [
        [key, *(f"{min(times[key, both]) / steps / 4 * 1e6:.1f}" for both in (False, True))]
        for key in ways
    ]
    print_table(["µs an operator", "Forward", "Forward and backward"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--scripts", nargs="*", choices=SCRIPTS, default=list(SCRIPTS))
    parser.add_argument("--rounds", type=int, default=6, help="timed runs of each method")
    parser.add_argument("--no-memory", dest="memory", action="store_false", help="time only")
    parser.add_argument("--peak", help=argparse.SUPPRESS)  # The fresh process of one measurement.
    arguments = parser.parse_args()
    if arguments.peak:
        name, method, device = json.loads(arguments.peak)
        within = methods_of(name)[method]
        gradients(build(name, device, 3), within)
        print(peak_of(functools.partial(gradients, build(name, device), within), device))
        return
    wrong = [
        n
        for n in arguments.scripts
        if not report(n, arguments.device, arguments.rounds, memory=arguments.memory)
    ]
    cost_of_an_operator(arguments.device, arguments.rounds)
    if wrong:
        sys.exit(f"gradients differ from the plain run's on {', '.join(wrong)}")


if __name__ == "__main__":
    main()
