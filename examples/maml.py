"""MAML (Finn et al., 2017) on sine waves, with a six-layer transformer and a batch of tasks.

`vmap` adapts to all the tasks at once. `gradient_checkpointing` keeps one inner step's graph at a
time, and `checkpoint` on each layer cuts that down to one layer's.
"""

import functools
import math

import torch
import torch.nn.functional as F
from _common import compare, parser, save
from matplotlib.figure import Figure
from torch import Tensor, func, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from checkpointing import checkpoint, gradient_checkpointing

WIDTH, POINTS, TASKS, INNER_RATE = 16, 64, 8, 0.01
Weights = list[dict[str, Tensor]]  # One dict for each layer.


def sample_tasks(count: int, device: torch.device) -> list[Tensor]:
    """For each task, points to adapt on and points to be judged on: x, y, x and y."""
    height, phase = 0.5 + torch.rand(count, 1, 1), math.pi * torch.rand(count, 1, 1)
    xs = [8 * torch.rand(count, POINTS, 1) - 4 for _ in range(2)]
    return [t.to(device) for x in xs for t in (x, height * torch.sin(x + phase))]


def main() -> None:
    args = parser(__doc__).parse_args()
    inner_steps, updates = (2, 3) if args.quick else (3, 40)
    torch.manual_seed(0)

    block = functools.partial(
        nn.TransformerEncoderLayer, WIDTH, 2, 64, 0.0, "gelu", norm_first=True
    )
    layers = nn.Sequential(nn.Linear(1, WIDTH), *(block() for _ in range(6)), nn.Linear(WIDTH, 1))
    layers.to(args.device)

    def predict(weights: Weights, h: Tensor, block_size: int) -> Tensor:
        first, *middle, last = (functools.partial(func.functional_call, one) for one in layers)
        h = first(weights[0], h)
        for layer, own in zip(middle, weights[1:]):
            h = checkpoint(layer, block_size=block_size)(own, h)
        return last(weights[-1], h)

    def adapt(x: Tensor, y: Tensor, block_size: int) -> Weights:
        def descend(weights: Weights) -> Weights:
            grads = func.grad(lambda w: F.mse_loss(predict(w, x, block_size), y))(weights)
            return [{n: w[n] - INNER_RATE * g[n] for n in w} for w, g in zip(weights, grads)]

        start = [dict(layer.named_parameters()) for layer in layers]
        return gradient_checkpointing(start, descend, inner_steps, block_size)

    def after_adapting(x: Tensor, y: Tensor, new_x: Tensor, block_size: int) -> Tensor:
        return predict(adapt(x, y, block_size), new_x, block_size)

    def predictions(tasks: list[Tensor], block_size: int) -> Tensor:
        with sdpa_kernel(SDPBackend.MATH):  # The fused kernels have no second derivative.
            return func.vmap(after_adapting)(*tasks[:3], block_size=block_size)

    def loss(block_size: int = 1) -> Tensor:
        """A block size of 0 turns all checkpointing off."""
        tasks = sample_tasks(TASKS, args.device)
        return F.mse_loss(predictions(tasks, block_size), tasks[3])

    held_out = sample_tasks(16, args.device)
    compare(loss, lambda: loss(0), layers.parameters())
    with torch.no_grad():
        before = predictions(held_out, 0)
    optimizer = torch.optim.Adam(layers.parameters(), 5e-3)
    for _ in range(updates):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    with torch.no_grad():
        after = predictions(held_out, 0)
    errors = [F.mse_loss(guess, held_out[3]) for guess in (before, after)]
    print(f"error on new tasks after adapting: {errors[0]:.3f} before, {errors[1]:.3f} after")

    figure = Figure(figsize=(10, 3.6), layout="constrained")
    curves = {"the task": held_out[3], "adapted from scratch": before, "adapted after MAML": after}
    for task, axes in enumerate(figure.subplots(1, 3, sharey=True)):
        x, order = held_out[2][task, :, 0].cpu().sort()
        for label, ys in curves.items():
            axes.plot(x, ys[task, :, 0].cpu()[order], label=label, linewidth=2)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    save(figure, args.out, "maml")


if __name__ == "__main__":
    main()
