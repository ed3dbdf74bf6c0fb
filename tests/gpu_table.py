"""Measures memory on this machine's accelerator by its allocator's own peak, as a Markdown table.

    python -m tests.gpu_table [--simulator]

Each row must also give the plain loop's gradients. Exits with status 1 if a row fails.
"""

import argparse
import functools
import gc
import sys
import time
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

import checkpointing
from benchmarks.measure import MIB, print_table
from checkpointing._native import implementation, twin
from tests import simulator
from tests.oracle import plain_loop

HEADING = [
    "Way",
    "Offload",
    "Budget (MiB)",
    "Peak (MiB)",
    "Sent (MiB)",
    "Time / plain",
    "Gradient error",
    "Result",
]
STEPS = 48
SHARES = (0.5, 0.25)  # The budgets are these parts of the plain loop's peak.
TOLERANCE = 1e-4  # The weight's gradient is summed over the steps in another order.


class Problem:
    """A residual layer with noise. Its product is dear enough to be worth sending to the host."""

    def __init__(self, device, batch, width):
        torch.manual_seed(0)
        self.device = device
        self.start = torch.randn(batch, width, device=device, requires_grad=True)
        self.weight = (torch.randn(width, width, device=device) / width**0.5).requires_grad_()

    def body(self, h):
        return h + (F.gelu(h @ self.weight) + torch.rand_like(h)).sin() / 4

    def gradients(self, loop):
        """Also returns how many bytes of saved tensors the loop has sent to the host, if it may."""
        torch.manual_seed(1)
        loss, sent = loop(self.start, self.body)
        return torch.autograd.grad(loss, (self.start, self.weight)), sent


class Measurement(NamedTuple):
    peak: int  # The allocator's peak, above what it held before.
    sent: int | None
    seconds: float
    gradients: list[torch.Tensor]
    warnings: list[str]


def measure(problem, loop):
    """The first run is left out, as it allocates the workspaces of libraries and pins buffers."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        problem.gradients(loop)
        gc.collect()  # Earlier garbage would lower the peak if it were freed meanwhile.
        torch.accelerator.synchronize()
        torch.accelerator.reset_peak_memory_stats()
        before, began = torch.accelerator.memory_allocated(), time.perf_counter()
        gradients, sent = problem.gradients(loop)
        torch.accelerator.synchronize()
        seconds = time.perf_counter() - began
        peak = torch.accelerator.max_memory_allocated() - before
    messages = [str(warning.message) for warning in caught if warning.category is UserWarning]
    return Measurement(peak, sent, seconds, [gradient.cpu() for gradient in gradients], messages)


def plainly(state, body):
    return plain_loop(state, body, STEPS).sum(), None


def rematerialized(state, body, **options):
    with checkpointing.rematerialize(**options) as report:
        loss, _ = plainly(state, body)
    return loss, report.offloaded_bytes if all(options.values()) else None


def scanned(state, body, **options):
    end, _ = checkpointing.scan(lambda h, _: (body(h), None), state, length=STEPS, **options)
    return end.sum(), None


WAYS = {"`rematerialize`": rematerialized, "`scan`": scanned}


def error_of(run, plain):
    pairs = zip(run.gradients, plain.gradients, strict=True)
    return float(torch.stack([(ours - exact).norm() / exact.norm() for ours, exact in pairs]).max())


def faults_of(run, plain, budget, on_device):
    """`on_device` is the same run without offloading, or None if this is that run."""
    if not error_of(run, plain) <= TOLERANCE:
        yield "wrong gradient"
    if budget is not None and run.peak > budget:
        yield "over the budget"
    if budget is None and run.peak >= (on_device or plain).peak:
        yield "saves no memory"
    if run.sent == 0:
        yield "sends no saved tensor to the host"
    if run.warnings:
        yield f"warns: {run.warnings[0].splitlines()[0]}"


def rows_of(problem):
    """The last cell of a row is "ok", or says what is wrong."""

    def cells(run, budget):
        sizes = ["" if n is None else f"{n / MIB:,.1f}" for n in (budget, run.peak, run.sent)]
        # The simulator's times mean nothing.
        ratio = "" if problem.device == "sim" else f"{run.seconds / plain.seconds:.2f}"
        return [*sizes, ratio, f"{error_of(run, plain):.0e}"]

    plain = measure(problem, plainly)
    yield ["Plain loop", "", *cells(plain, None), "ok"]
    for way, loop in WAYS.items():
        for budget in (None, *(int(share * plain.peak) for share in SHARES)):
            on_device = None
            for offload in (None, "cpu", "disk") if budget is None else (None, "cpu"):
                case = [way, f"`{offload!r}`"]
                options = {"memory_budget": budget, "offload": offload}
                try:
                    run = measure(problem, functools.partial(loop, **options))
                except Exception as error:  # The other rows are still worth having.
                    yield [*case, *[""] * 5, f"raises {error!r}"[:200]]
                    continue
                faults = "; ".join(faults_of(run, plain, budget, on_device))
                yield [*case, *cells(run, budget), faults or "ok"]
                on_device = run if offload is None else on_device


def chosen_accelerator(description):
    """The type and the name of the accelerator that the command line asks for."""
    parser = argparse.ArgumentParser(description=description.splitlines()[0])
    parser.add_argument("--simulator", action="store_true", help="try it without a card")
    if parser.parse_args().simulator:
        simulator.install()
    if (accelerator := torch.accelerator.current_accelerator(check_available=True)) is None:
        sys.exit("This report needs an accelerator, and found none.")
    backend = torch.get_device_module(accelerator)
    return accelerator.type, getattr(backend, "get_device_name", lambda: accelerator.type)()


def main():
    device, name = chosen_accelerator(__doc__)
    # A card's allocator may give a tensor of over 1 MiB up to 1 MiB more, so these are far larger.
    batch, width = (256, 1024) if device == "sim" else (2048, 2048)
    is_native = implementation() is not twin
    rows = list(rows_of(Problem(device, batch, width)))
    print(
        f"Measured on {name} with torch {torch.__version__} and the "
        f"{'native' if is_native else 'Python'} recorder: {STEPS} steps of a residual layer with "
        f"noise, on a state of {batch:,} by {width:,} in float32.\n"
    )
    print_table(HEADING, rows)
    if not is_native:
        sys.exit("The native recorder was not used. `python -m checkpointing build` says why.")
    sys.exit(0 if all(row[-1] == "ok" for row in rows) else 1)


if __name__ == "__main__":
    main()
