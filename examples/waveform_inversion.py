"""Waveform inversion: recovers the speed of sound in a medium from what receivers around it hear.

Each gradient goes through a whole simulation of the 2-D wave equation. `memory_budget` says what
the loop may use, and `compile=True` fuses its stencil. On a CPU that needs a C++ compiler.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from _common import MIB, compare, parser, save
from matplotlib.figure import Figure
from torch import Tensor

from checkpointing import scan

BACKGROUND = 0.5  # speed, in cells per step; the scheme is stable up to 0.707
PERIOD = 24  # of the source, in steps

Fields = tuple[Tensor, Tensor]  # the pressure now and a step ago, each (shot, row, column)


class Survey:
    """A square medium, with sources and receivers on a ring and an absorbing border."""

    def __init__(self, size: int, shots: int, steps: int, device: torch.device) -> None:
        self.size = size
        axis = torch.linspace(-1, 1, size, device=device)
        self.y, self.x = torch.meshgrid(axis, axis, indexing="ij")
        self.decay = 1 - 2 * (torch.maximum(self.x.abs(), self.y.abs()) - 0.75).relu() ** 2
        self.shots, self.receivers = self.ring(shots), self.ring(48)
        self.sources = F.one_hot(self.shots, size * size).view(shots, size, size).float()
        phase = (math.pi * (torch.arange(steps, device=device) / PERIOD - 1)) ** 2
        self.wavelet = (1 - 2 * phase) * torch.exp(-phase)  # Ricker's

    def simulate(self, speed: Tensor, **options: Any) -> Tensor:
        """The traces, as (step, shot, receiver)."""
        speed_squared = speed**2

        def step(fields: Fields, amplitude: Tensor) -> tuple[Fields, Tensor]:
            now, before = fields
            after = 2 * now - self.decay * before + speed_squared * laplacian(now)
            after = self.decay * after + amplitude * self.sources
            return (after, now), after.flatten(1)[:, self.receivers]

        silence = (torch.zeros_like(self.sources), torch.zeros_like(self.sources))
        _, traces = scan(step, silence, self.wavelet, **options)
        return traces

    def ring(self, count: int) -> Tensor:
        """The flat indices of so many cells, evenly spaced around the middle."""
        angles = torch.arange(count, device=self.x.device) * 2 * math.pi / count
        points = (1 + 0.72 * torch.stack([angles.sin(), angles.cos()])) / 2
        rows, columns = (points * (self.size - 1)).round().long()
        return rows * self.size + columns

    def disc(self, x: float, y: float, radius: float) -> Tensor:
        return torch.sigmoid(60 * (radius - torch.hypot(self.x - x, self.y - y)))


def laplacian(u: Tensor) -> Tensor:
    p = F.pad(u, (1, 1, 1, 1))
    return p[:, :-2, 1:-1] + p[:, 2:, 1:-1] + p[:, 1:-1, :-2] + p[:, 1:-1, 2:] - 4 * u


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--budget", default="5 MiB", help="the loop's memory_budget")
    arguments.add_argument("--no-compile", action="store_true", help="run the steps eagerly")
    args = arguments.parse_args()
    size, steps, updates = (48, 150, 6) if args.quick else (80, 240, 25)
    options = {"memory_budget": args.budget, "compile": not args.no_compile}

    survey = Survey(size, 6, steps, args.device)
    truth = BACKGROUND + 0.05 * survey.disc(-0.22, -0.18, 0.22)
    truth += 0.05 * survey.disc(-0.08, 0.36, 0.1) - 0.05 * survey.disc(0.28, 0.05, 0.16)
    observed = survey.simulate(truth)
    speed = torch.full_like(truth, BACKGROUND, requires_grad=True)
    inside = survey.disc(0, 0, 0.62) > 0.5  # next to a source, the gradient is singular

    def loss(**options: Any) -> Tensor:
        traces = survey.simulate(torch.where(inside, speed, BACKGROUND), **options)
        return (traces - observed).square().sum()

    def error() -> float:
        return 100 * ((speed - truth).norm() / (BACKGROUND - truth).norm()).item()

    before, misfits = error(), []
    optimizer = torch.optim.Adam([speed], lr=0.005, betas=(0.7, 0.99))
    print(f"inverting {len(survey.shots)} shots of {steps} steps, in a budget of {args.budget}")
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        (misfit := loss(**options)).backward()
        optimizer.step()
        misfits.append(misfit.item())
        if update % 5 == 0:
            print(f"  update {update}/{updates}: misfit {misfits[-1]:.4f}", flush=True)

    print(f"misfit of the traces: {misfits[0]:.4f} before, {misfits[-1]:.4f} after")
    print(f"error in the anomalies' speed: {before:.0f}% before, {error():.0f}% after")
    traces_mib = observed.nbytes / MIB
    compare(lambda: loss(**options), lambda: loss(block_size=0), [speed])
    print(f"the budget leaves out the traces and their gradient, {traces_mib:.1f} MiB each")
    save(draw(survey, truth, speed, misfits), args.out, "waveform_inversion")


def draw(survey: Survey, truth: Tensor, speed: Tensor, misfits: list[float]) -> Figure:
    figure = Figure(figsize=(11.5, 3.9), layout="constrained")
    *maps, curve = figure.subplots(1, 3)
    for axes, field, title in zip(maps, (truth, speed), ("True speed", "Recovered speed")):
        image = axes.imshow(field.tolist(), cmap="RdBu_r", vmin=0.44, vmax=0.56)
        axes.set(title=title, xticks=[], yticks=[])
    receivers, shots = survey.receivers.cpu(), survey.shots.cpu()
    maps[0].plot(receivers % survey.size, receivers // survey.size, "k.", ms=4, label="receivers")
    maps[0].plot(shots % survey.size, shots // survey.size, "C1*", ms=12, label="sources")
    maps[0].legend(loc="lower center", ncols=2, frameon=False)
    figure.colorbar(image, ax=maps, label="cells per step", shrink=0.8)
    curve.semilogy(misfits)
    curve.set(title="Misfit of the traces", xlabel="update")
    return figure


if __name__ == "__main__":
    main()
