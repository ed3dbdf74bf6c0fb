"""Trains a spiking network on handwritten digits with snnTorch, whose neurons keep their own state.

The forward pass is ordinary snnTorch code. The only change is the `with rematerialize()` line. The
digits are scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak.
"""

import snntorch
import torch
import torch.nn.functional as F
from _common import compare, parser, save
from matplotlib.figure import Figure
from sklearn.datasets import load_digits
from snntorch import spikegen, utils
from torch import Tensor, nn

from checkpointing import rematerialize

HELD_OUT, BATCH = 300, 128


def spikes_of(net: nn.Module, images: Tensor, steps: int) -> Tensor:
    """The output neurons' spikes at each step. A pixel fires at a rate given by its brightness."""
    utils.reset(net)
    record = []
    for inputs in spikegen.rate(images, num_steps=steps):
        spikes, _ = net(inputs)
        record.append(spikes)
    return torch.stack(record)


def main() -> None:
    args = parser(__doc__).parse_args()
    steps, updates = (100, 15) if args.quick else (200, 60)
    torch.manual_seed(0)

    digits = load_digits()
    images = torch.tensor(digits.data / 16, dtype=torch.float32, device=args.device)
    labels = torch.tensor(digits.target, device=args.device)
    net = nn.Sequential(
        nn.Linear(64, 512),
        snntorch.Leaky(beta=0.9, init_hidden=True),
        nn.Linear(512, 10),
        snntorch.Leaky(beta=0.9, init_hidden=True, output=True),
    ).to(args.device)

    def plain_loss() -> Tensor:
        batch = torch.randint(HELD_OUT, len(images), (BATCH,), device=args.device)
        return F.cross_entropy(10 * spikes_of(net, images[batch], steps).mean(0), labels[batch])

    def loss() -> Tensor:
        with rematerialize():
            return plain_loss()

    @torch.no_grad()
    def accuracy() -> float:
        votes = spikes_of(net, images[:HELD_OUT], steps).sum(0)
        return 100 * float((votes.argmax(1) == labels[:HELD_OUT]).float().mean())

    compare(loss, plain_loss, net.parameters())
    before, optimizer = accuracy(), torch.optim.Adam(net.parameters(), 3e-3)
    for _ in range(updates):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    print(f"held-out accuracy: {before:.1f}% before, {accuracy():.1f}% after")

    with torch.no_grad():
        spikes = spikes_of(net, images[:4], steps).cpu()
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    for index, (above, below) in enumerate(figure.subplots(2, 4, height_ratios=[1, 2]).T):
        above.imshow(digits.images[index], cmap="gray_r")
        above.set_axis_off()
        below.scatter(*spikes[:, index].nonzero().T, marker="|", s=60)
        below.set(xlabel="step", ylabel="output neuron", yticks=range(10), ylim=(-0.5, 9.5))
    save(figure, args.out, "spiking_digits")


if __name__ == "__main__":
    main()
