"""Time and peak memory of per-sample gradients, `vmap(grad(...))`, through 1,000 steps of a GRU.

python -m benchmarks.transforms [--device cuda]
"""

import argparse
import functools
import json
from collections.abc import Callable

import torch
from torch import Tensor, func

from checkpointing import scan

from .measure import in_fresh_process, interleaved, peak_of, print_table, ratio

BLOCK_SIZES = {"Plain loop": 0, "`scan`": None}
SAMPLES, WIDTH = 64, 64


def per_sample_gradients(method: str, device: str, steps: int = 1000) -> Callable[[], Tensor]:
    torch.manual_seed(0)
    weights = torch.randn(3, WIDTH, WIDTH, device=device) / WIDTH**0.5
    sequences = torch.randn(SAMPLES, steps, WIDTH, device=device)

    def loss(weights: Tensor, xs: Tensor) -> Tensor:
        update, reset, mix = weights

        def step(h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
            z, r = torch.sigmoid(h @ update + x), torch.sigmoid(h @ reset - x)
            h = z * h + (1 - z) * torch.tanh((r * h) @ mix + x)
            return h, h.square().mean()

        return scan(step, xs[0], xs, block_size=BLOCK_SIZES[method])[1].mean()

    return functools.partial(func.vmap(func.grad(loss), (None, 0)), weights, sequences)


def peak(method: str, device: str) -> float:
    return in_fresh_process(__spec__.name, [method, device])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--rounds", type=int, default=5, help="timed runs of each method")
    parser.add_argument("--peak", help=argparse.SUPPRESS)  # The fresh process of one measurement.
    arguments = parser.parse_args()
    device = arguments.device
    if arguments.peak:
        method, device = json.loads(arguments.peak)
        per_sample_gradients(method, device, 3)()
        print(peak_of(per_sample_gradients(method, device), device))
        return
    jobs = {method: per_sample_gradients(method, device) for method in BLOCK_SIZES}
    torch.testing.assert_close(*(run() for run in jobs.values()))
    times = interleaved(jobs, arguments.rounds, device)
    rows = [
        [m, f"{min(t):.2f}", f"{ratio(t, times['Plain loop']):.2f}", f"{peak(m, device):.0f}"]
        for m, t in times.items()
    ]
    print_table(["`vmap(grad(...))`", "Time (s)", "/ plain", "Peak (MiB)"], rows)


if __name__ == "__main__":
    main()
