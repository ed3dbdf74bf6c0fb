"""What the examples share: arguments, the comparison with the plain loop, and the picture."""

import argparse
import gc
import itertools
import os
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import Tensor

MIB = 1 << 20


def parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default="cpu", help="such as cpu or cuda")
    parser.add_argument("--quick", action="store_true", help="a small size, to see that it runs")
    parser.add_argument("--out", type=Path, default="out", help="the folder for the picture")
    return parser


def compare(
    loss: Callable[[], Tensor], plain_loss: Callable[[], Tensor], parameters: Iterable[Tensor]
) -> None:
    """Prints the peak memory of forward and backward for both, and how their gradients differ."""
    tensors = list(parameters)
    gradients = []

    def measure(loss: Callable[[], Tensor]) -> float:
        torch.manual_seed(0)  # both draw the same noise and batches
        return peak_mib(lambda: gradients.append(gradient(loss(), tensors)), tensors[0].device)

    ours, plain = measure(loss), measure(plain_loss)
    print(f"peak memory: {ours:.1f} MiB, plain loop {plain:.1f} MiB ({plain / ours:.1f} times)")
    print(f"gradient difference from the plain loop: {difference(*gradients):.1e}")


def gradient(loss: Tensor, parameters: Iterable[Tensor]) -> Tensor:
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(parameters))])


def difference(value: Tensor, reference: Tensor) -> float:
    return float((value - reference).norm() / reference.norm())


def peak_mib(run: Callable[[], object], device: torch.device) -> float:
    """The most tensor memory that `run` adds on the device at any moment."""
    gc.collect()
    if device.type != "cpu":
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        run()
        return (torch.accelerator.max_memory_allocated(device) - before) / MIB
    # Resident size would mislead, since freed heap is reused. So add up the allocator's events.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or it announces each start and stop
    with torch.autograd.profiler.profile(profile_memory=True) as profiler:
        # Recording each operator too would take several times as long as the loop itself.
        torch.autograd._enable_record_function(False)
        try:
            run()
        finally:
            torch.autograd._enable_record_function(True)
    events = [event for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events)) / MIB


def save(figure: Figure, folder: Path, name: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.png"
    figure.savefig(path, dpi=130)
    print(f"picture: {path}")
