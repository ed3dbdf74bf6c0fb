"""Whether offloading hides behind compute, and keeps device memory flat. Needs an accelerator.

    python -m benchmarks.offload

Exits with status 1 if a mark is missed.
"""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

import checkpointing
from checkpointing._storage import streams

from .measure import MIB, interleaved, peak_of, ratio, seconds
from .methods import Job

TIME_MARK = 1.05
BLOCKS, MORE_BLOCKS = 8, 32

_LEAD = 2  # a block's forward is made to take this many times as long as its copy
_LONGEST_BLOCK = 256
_GROWTH_ALLOWED = 0.1  # of one state: the allocator rounds, but cannot hide a state


class Problem:
    """A square state, and one matrix product a step."""

    def __init__(self, side: int, device: str) -> None:
        torch.manual_seed(0)
        self.state = torch.randn(side, side, device=device)
        self.weight = (torch.randn(side, side, device=device) / side**0.5).requires_grad_()

    def body(self, h: Tensor) -> Tensor:
        return h + 0.01 * torch.tanh(h @ self.weight)

    def plain(self, steps: int) -> Tensor:
        return checkpointing.gradient_checkpointing(self.state, self.body, steps, block_size=0)

    def job(self, blocks: int, block_size: int, offload: Literal["cpu"] | None) -> Job:
        def gradient() -> tuple[Tensor, ...]:
            end = checkpointing.gradient_checkpointing(
                self.state, self.body, blocks * block_size, block_size, offload=offload
            )
            return torch.autograd.grad(end.square().mean(), self.weight)

        return gradient


def typical_seconds(run: Callable[[], object], device: str) -> float:
    return statistics.median(seconds(run, device) for _ in range(5))


def outlasting_block(problem: Problem, device: str) -> int:
    """The block size at which compute outlasts the copy of a state, on this machine."""
    flat = problem.state.view(-1).view(torch.uint8)
    host = streams.pinned(len(flat))
    copy = typical_seconds(lambda: host.copy_(flat, non_blocking=True), device)
    size = 4
    while True:
        block = typical_seconds(functools.partial(problem.plain, size), device)
        if block >= _LEAD * copy:
            print(f"{size} steps take {block * 1e3:.2f} ms; a state's copy, {copy * 1e3:.2f} ms")
            return size
        if (size := 2 * size) > _LONGEST_BLOCK:
            sys.exit("No block outlasts its copy here. Give a larger --side.")


def time_is_hidden(problem: Problem, block_size: int, rounds: int, device: str) -> bool:
    jobs = {where: problem.job(BLOCKS, block_size, where) for where in ("cpu", None)}
    # This is also the warm-up, in which the host buffers are pinned.
    torch.testing.assert_close(jobs["cpu"](), jobs[None](), rtol=1e-4, atol=1e-9)
    times = interleaved(jobs, rounds, device)
    for where, taken in times.items():
        print(f"offload={where!r}: {statistics.median(taken) * 1e3:.1f} ms")
    slowdown = ratio(times["cpu"], times[None])
    return verdict(f"time: {slowdown:.3f} times, mark {TIME_MARK}", slowdown <= TIME_MARK)


def memory_is_flat(problem: Problem, block_size: int, device: str) -> bool:
    growth = {}
    for where in ("cpu", None):
        short, long = (
            peak_of(problem.job(blocks, block_size, where), device)
            for blocks in (BLOCKS, MORE_BLOCKS)
        )
        growth[where] = long - short
        print(
            f"offload={where!r}: {short:.1f} MiB at {BLOCKS * block_size} steps, "
            f"{long:.1f} MiB at {MORE_BLOCKS * block_size}"
        )
    flat = growth["cpu"] <= _GROWTH_ALLOWED * problem.state.nbytes / MIB
    return verdict(f"device memory: grows by {growth['cpu']:.1f} MiB, mark no growth", flat)


def verdict(line: str, met: bool) -> bool:
    print(f"{line}: {'met' if met else 'MISSED'}")
    return met


def run(device: str, side: int, rounds: int) -> bool:
    """Returns whether both marks are met."""
    problem = Problem(side, device)
    print(f"{device}, torch {torch.__version__}, states of {problem.state.nbytes / MIB:.1f} MiB")
    block_size = outlasting_block(problem, device)
    hidden = time_is_hidden(problem, block_size, rounds, device)
    return memory_is_flat(problem, block_size, device) and hidden


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--side", type=int, default=4096, help="the state is side x side, float32")
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or not streams.serves(accelerator):
        sys.exit("This benchmark needs an accelerator with memory of its own, and found none.")
    sys.exit(0 if run(accelerator.type, args.side, args.rounds) else 1)


if __name__ == "__main__":
    main()
