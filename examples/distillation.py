"""Dataset distillation: learn ten images that teach a new network to read digits.

The images and a learning rate for each step are trained by backpropagating through 300 steps of
SGD (Wang et al., 2018). Along the way, `surrogate_loss` scores the network on real batches.

The data is scikit-learn's copy of the test set of the UCI "Optical Recognition of Handwritten
Digits" data set, created by E. Alpaydin (1998):
https://archive.ics.uci.edu/ml/datasets/Optical+Recognition+of+Handwritten+Digits
"""

import torch
import torch.nn.functional as F
from _common import compare, parser, save
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from torch import Tensor

from checkpointing import gradient_checkpointing, surrogate_loss

Weights = list[Tensor]
Data = tuple[Tensor, Tensor]  # images and labels


def train(images: Tensor, log_rates: Tensor, real: Data, block_size: int = 16) -> Weights:
    """Trains a new network on one image of each digit, differentiably."""
    labels = torch.arange(10, device=images.device)

    def sgd_step(state: tuple[Weights, int]) -> tuple[Weights, int]:
        weights, step = state
        loss = F.cross_entropy(predict(weights, images), labels)
        grads = torch.autograd.grad(loss, weights, create_graph=True)
        rate = log_rates[step].exp()
        weights = [weight - rate * grad for weight, grad in zip(weights, grads)]
        if step % 20 == 19:  # also reward a network that is good early
            weights = surrogate_loss(lambda w: batch_loss(w, real), weights, weight=0.1)
        return weights, step + 1

    start = new_network(images.device)
    weights, _ = gradient_checkpointing((start, 0), sgd_step, len(log_rates), block_size)
    return weights


def new_network(device: torch.device) -> Weights:
    shapes = [(64, 128), (128, 10)]
    return [(torch.randn(a, b, device=device) * 0.5 / a**0.5).requires_grad_() for a, b in shapes]


def predict(weights: Weights, images: Tensor) -> Tensor:
    return torch.relu(images @ weights[0]) @ weights[1]


def batch_loss(weights: Weights, data: Data) -> Tensor:
    rows = torch.randint(len(data[0]), (256,))  # the replay draws the same rows
    return F.cross_entropy(predict(weights, data[0][rows]), data[1][rows])


def main() -> None:
    args = parser(__doc__).parse_args()
    steps, updates = (64, 8) if args.quick else (300, 45)
    torch.manual_seed(0)

    pixels, labels = (torch.tensor(a).long().to(args.device) for a in load_digits(return_X_y=True))
    splits = torch.randperm(len(labels)).split([len(labels) - 500, 500])
    mean = (pixels[splits[0]] / 16).mean(0)
    real, held_out = ((pixels[rows] / 16 - mean, labels[rows]) for rows in splits)
    images = (0.1 * torch.randn(10, 64, device=args.device)).requires_grad_()
    log_rates = torch.full((steps,), 0.1, device=args.device).log().requires_grad_()
    start = images.detach().clone()

    def loss(block_size: int = 16) -> Tensor:
        return batch_loss(train(images, log_rates, real, block_size), real)

    def accuracy(weights: Weights) -> float:
        return 100 * (predict(weights, held_out[0]).argmax(1) == held_out[1]).float().mean().item()

    def accuracy_from(images: Tensor) -> float:
        return sum(accuracy(train(images, log_rates, real)) for _ in range(3)) / 3

    samples = torch.stack([real[0][real[1] == digit][0] for digit in range(10)])
    before, baseline = accuracy_from(images), accuracy_from(samples)
    print(f"learning 10 images and {steps} learning rates, through {steps} steps of SGD")
    optimizer = torch.optim.Adam([images, log_rates], lr=0.05)
    history = []
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        weights = train(images, log_rates, real)
        batch_loss(weights, real).backward(inputs=[images, log_rates])
        optimizer.step()
        with torch.no_grad():
            images.clamp_(-mean, 1 - mean)  # between white and black
        history.append(accuracy(weights))
        if update % 5 == 0:
            print(f"  update {update}/{updates}: {history[-1]:.1f}%", flush=True)

    print(f"held-out accuracy: {before:.1f}% before, {accuracy_from(images):.1f}% after")
    print(f"with ten real images instead: {baseline:.1f}%")
    compare(loss, lambda: loss(block_size=0), [images, log_rates])
    save(draw(start + mean, images + mean, log_rates, history, baseline), args.out, "distillation")


def draw(
    start: Tensor, images: Tensor, log_rates: Tensor, history: list[float], baseline: float
) -> Figure:
    figure = Figure(figsize=(9, 5.8), layout="constrained")
    rows = figure.subfigures(3, height_ratios=[1, 1, 2])
    for row, batch, title in zip(rows, (start, images), ("Images at the start", "Learned images")):
        row.suptitle(title)
        for digit, axes in enumerate(row.subplots(1, 10)):
            axes.imshow(batch[digit].view(8, 8).tolist(), cmap="gray_r", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[], xlabel=digit)
    left, right = rows[2].subplots(1, 2)
    left.plot(history, label="learned images")
    left.axhline(baseline, color="gray", linestyle="--", label="ten real images")
    left.set(title="Held-out accuracy (%)", xlabel="update", ylim=(0, 100))
    left.legend(loc="lower right")
    right.plot(log_rates.exp().tolist())
    right.set(title="Learned learning rates", xlabel="step of SGD", ylim=(0, None))
    return figure


if __name__ == "__main__":
    main()
