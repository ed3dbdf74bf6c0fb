"""Trains a recurrent network on long sequences, with each process taking its own batches.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py

A checkpointed loop is one autograd node that gives each weight one gradient, so
DistributedDataParallel needs no option for it, and the ranks' sequences may differ in length.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import checkpointing


class Smoother(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.cell, self.head = nn.GRUCell(1, width), nn.Linear(width, 1)

    def step(self, h: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        h = self.cell(x, h)
        return h, self.head(h)

    def forward(self, xs: Tensor) -> Tensor:
        init = xs.new_zeros(xs.shape[1], self.cell.hidden_size)
        return checkpointing.scan(self.step, init, xs)[1]


def batch(steps: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noisy waves, and the waves."""
    clean = torch.sin(0.1 * torch.arange(steps).view(-1, 1, 1) + 2 * torch.pi * torch.rand(16, 1))
    return (clean + 0.5 * torch.randn_like(clean)).to(device), clean.to(device)


def report(when: str, model: nn.Module, noisy: Tensor, clean: Tensor) -> None:
    with torch.no_grad():
        loss = F.mse_loss(model(noisy), clean) / dist.get_world_size()
    dist.all_reduce(loss)
    if dist.get_rank() == 0:
        print(f"loss {when}: {loss.item():.4f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", default="cpu", help="cpu, or cuda for one GPU a process")
    parser.add_argument("--quick", action="store_true", help="a small size, to see that it runs")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun --standalone --nproc-per-node 2")
    device = torch.device(args.device)
    if device.type != "cpu":
        device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
        torch.accelerator.set_device_index(device)
    dist.init_process_group(dist.get_default_backend_for_device(device))

    torch.manual_seed(dist.get_rank())
    steps, updates = (40, 10) if args.quick else (500, 60)
    steps += 10 * dist.get_rank()
    model = DistributedDataParallel(Smoother().to(device))
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    held_out = batch(steps, device)
    report("before", model, *held_out)
    for _ in range(updates):
        noisy, clean = batch(steps, device)
        optimiser.zero_grad()
        F.mse_loss(model(noisy), clean).backward()
        optimiser.step()
    report("after", model, *held_out)
    dist.barrier()  # No collective may still be finishing when the interpreter shuts down.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
