"""Compiled against eager loops, on kinds of step that the main workloads do not have.

python -m benchmarks.kinds
"""

import argparse
import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from checkpointing import gradient_checkpointing

from .measure import interleaved, print_table, ratio

Loop = tuple[Tensor, Callable[[Tensor], Tensor], int]  # A state, a body and a number of steps.


def automaton(*, is_linear: bool = False) -> Loop:
    """Growing neural cellular automata (Mordvintsev et al., 2020)."""
    perceive = nn.Conv2d(16, 48, 3, padding=1, groups=16, bias=False).requires_grad_(False)
    layer = nn.Linear if is_linear else functools.partial(nn.Conv2d, kernel_size=1)
    update = nn.Sequential(layer(48, 128), nn.ReLU(), layer(128, 16))

    def alive(cells: Tensor) -> Tensor:
        return F.max_pool2d(cells[:, 3:4], 3, 1, 1) > 0.1

    def body(cells: Tensor) -> Tensor:
        seen = perceive(cells)
        change = update(seen.movedim(1, 3)).movedim(3, 1) if is_linear else update(seen)
        grown = cells + 0.1 * change * (torch.rand(4, 1, 48, 48) < 0.5)
        return grown * (alive(cells) & alive(grown))

    return torch.rand(4, 16, 48, 48), body, 64


def convolutional_gru() -> Loop:
    gates, candidate = nn.Conv2d(16, 32, 3, padding=1), nn.Conv2d(16, 16, 3, padding=1)

    def body(h: Tensor) -> Tensor:
        keep, reset = gates(h).sigmoid().chunk(2, 1)
        return keep * h + (1 - keep) * candidate(reset * h).tanh()

    return torch.randn(4, 16, 32, 32), body, 100


def transformer() -> Loop:
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, batch_first=True)
    return torch.randn(8, 64, 64), layer, 100


def message_passing() -> Loop:
    (sources, targets), layer = torch.randint(1000, (2, 8000)), nn.Linear(32, 32)

    def body(h: Tensor) -> Tensor:
        return h + 0.01 * layer(torch.zeros_like(h).index_add(0, targets, h[sources])).tanh()

    return torch.randn(1000, 32), body, 300


def spectral() -> Loop:
    damping = nn.Parameter(0.01 * torch.rand(128, 65))

    def body(u: Tensor) -> Tensor:
        return torch.fft.irfft2(torch.fft.rfft2(u - 0.01 * u**3) * torch.exp(-damping))

    return torch.randn(128, 128), body, 600


def advection() -> Loop:
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, 64, 64], align_corners=True)

    def body(flow: Tensor) -> Tensor:
        return F.grid_sample(flow, grid - 0.01 * flow.movedim(1, 3), align_corners=True)

    return torch.randn(1, 2, 64, 64), body, 1000


def gravity() -> Loop:
    masses = nn.Parameter(torch.rand(128, 1))

    def body(state: Tensor) -> Tensor:
        positions, velocities = state
        gaps = positions - positions[:, None]
        pulls = masses * gaps * (gaps.square().sum(2, keepdim=True) + 0.1) ** -1.5
        return state + 0.001 * torch.stack([velocities, pulls.sum(1)])

    return torch.randn(2, 128, 3), body, 300


KINDS = {
    "A neural cellular automaton": automaton,
    "The same with `nn.Linear`": functools.partial(automaton, is_linear=True),
    "A convolutional GRU": convolutional_gru,
    "A transformer layer, repeated": transformer,
    "Message passing on a graph": message_passing,
    "A spectral solver": spectral,
    "Advection by `grid_sample`": advection,
    "Gravity between 128 bodies": gravity,
}


def _differentiate(loop: Loop, **options: int) -> None:
    state, body, steps = loop
    gradient_checkpointing(state.requires_grad_(), body, steps, **options).square().sum().backward()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", default="", help="a part of the name of the loops to run")
    only, rows = parser.parse_args().only, []
    ways = {"plain": {"block_size": 0}, "eager": {}, "compiled": {"compile": True}}
    for name in (name for name in KINDS if only in name):
        torch.manual_seed(0)
        loop = KINDS[name]()
        jobs = {way: functools.partial(_differentiate, loop, **ways[way]) for way in ways}
        for job in jobs.values():
            job()
        times = interleaved(jobs, 6, "cpu")
        rows.append([name, *(f"{ratio(times[way], times['plain']):.2f}" for way in list(ways)[1:])])
    print_table(["Time / plain loop, other kinds", "Eager", "`compile=True`"], rows)


if __name__ == "__main__":
    main()
