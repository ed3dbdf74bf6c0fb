"""Tunes a diffusion model on a reward, by backpropagating through every step of its sampler.

A small model first learns two half moons. Tuning then moves its samples towards a target, and a
penalty on straying from the original model keeps them on the moons. The sampler draws noise at
each step; the replay draws the same noise, with no seeds to pass around.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from _common import compare, parser, save
from matplotlib.figure import Figure
from sklearn.datasets import make_moons
from torch import Tensor, nn

from checkpointing import scan

TARGET = (0.0, 0.0)
PENALTY = 0.2


class Denoiser(nn.Module):
    """Predicts the noise in `x`, given the share of its variance that is signal."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Linear(3, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            *(nn.Linear(width, width), nn.SiLU()),
            nn.Linear(width, 2),
        )

    def forward(self, x: Tensor, signal: Tensor) -> Tensor:
        level = 0.5 * (1 - signal).log().expand(len(x), 1)
        return self.layers(torch.cat([2 * x, level], 1))


def sample(
    model: Denoiser, original: Denoiser, betas: Tensor, count: int, **options: Any
) -> tuple[Tensor, Tensor]:
    """Samples as in Ho et al. (2020), and the KL divergence of their paths from the original's."""

    def denoise(x: Tensor, level: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        beta, signal = level
        noise, scale = model(x, signal), beta / ((1 - signal) * (1 - beta)).sqrt()
        divergence = (noise - original(x, signal)).square().sum() * scale**2 / (2 * beta)
        return x / (1 - beta).sqrt() - scale * noise + beta.sqrt() * torch.randn_like(x), divergence

    start = torch.randn(count, 2, device=betas.device)
    levels = (betas, (1 - betas).cumprod(0))
    x, divergences = scan(denoise, start, levels, reverse=True, **options)
    return x, divergences.sum() / count


def reward(x: Tensor) -> Tensor:
    return -(x - x.new_tensor(TARGET)).square().sum(-1)


def pretrain(data: Tensor, betas: Tensor, updates: int) -> Denoiser:
    model, signals = Denoiser().to(data.device), (1 - betas).cumprod(0)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, updates)
    for _ in range(updates):
        x = data[torch.randint(len(data), (256,))]
        signal, noise = signals[torch.randint(len(signals), (256, 1))], torch.randn_like(x)
        optimizer.zero_grad()
        F.mse_loss(model(signal.sqrt() * x + (1 - signal).sqrt() * noise, signal), noise).backward()
        optimizer.step()
        scheduler.step()
    return model


def main() -> None:
    args = parser(__doc__).parse_args()
    steps, pretraining, updates = (50, 300, 8) if args.quick else (200, 3000, 60)
    torch.manual_seed(0)

    data = torch.tensor(make_moons(4000, noise=0.04, random_state=0)[0]).float().to(args.device)
    data = (data - data.mean(0)) / data.std(0)
    betas = torch.linspace(0.02, 1, steps, device=args.device) ** 2 * 20 / steps
    print("training the diffusion model on the data", flush=True)
    model = pretrain(data, betas, pretraining)
    original = copy.deepcopy(model).requires_grad_(False)

    def loss(**options: Any) -> Tensor:
        x, divergence = sample(model, original, betas, 256, **options)
        return PENALTY * divergence - reward(x).mean()

    @torch.no_grad()
    def fresh_samples() -> Tensor:
        return sample(model, original, betas, 1000)[0]

    def distance(x: Tensor) -> Tensor:
        return torch.cdist(x, data).amin(1).mean()

    before = fresh_samples()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    print(f"tuning it on the reward, through {steps} stochastic steps")
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        (value := loss()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if update % 10 == 0:
            print(f"  update {update}/{updates}: loss {value.item():.3f}", flush=True)

    after = fresh_samples()
    print(f"mean reward: {reward(before).mean():.2f} before, {reward(after).mean():.2f} after")
    print(f"distance from the data: {distance(before):.3f} before, {distance(after):.3f} after")
    compare(loss, lambda: loss(block_size=0), model.parameters())
    save(draw(data.cpu(), before.cpu(), after.cpu()), args.out, "diffusion_reward")


def draw(data: Tensor, before: Tensor, after: Tensor) -> Figure:
    figure = Figure(figsize=(8.4, 4.6), layout="constrained")
    panels = figure.subplots(1, 2)
    for axes, x, title in zip(panels, (before, after), ("Before", "After")):
        axes.scatter(*data.T, s=14, color="lightgray", label="data")
        axes.scatter(*x.T, s=3, color="C0", label="samples")
        axes.scatter(*TARGET, s=180, color="C3", marker="*", label="highest reward")
        axes.set_title(f"{title} tuning: mean reward {reward(x).mean():.2f}")
        axes.set(xlim=(-2.2, 2.2), ylim=(-2.2, 2.2), xticks=[], yticks=[], aspect="equal")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    return figure


if __name__ == "__main__":
    main()
