"""What one `checkpoint` region costs, and whether a loop's time follows only what it touches.

python -m benchmarks.regions
"""

import argparse
import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint as torch_checkpoint

import checkpointing

from .measure import interleaved, print_table, ratio

_COLUMNS = ["Layers", "Non-reentrant (µs a region)", "`checkpoint` (µs)", "Ratio"]


class Stack(nn.Module):
    """Layers so small that the time is mostly overhead. Each region can reach the whole model."""

    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(32, 32), nn.Tanh()) for _ in range(depth)
        )

    def layer(self, index: int, h: Tensor) -> Tensor:
        return h + self.layers[index](h)

    def train_step(self, wrap: Callable[..., Callable[..., Tensor]]) -> None:
        h = torch.ones(8, 32, requires_grad=True)
        for index in range(len(self.layers)):
            h = wrap(self.layer)(index, h)
        h.sum().backward()


def _non_reentrant(fn: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return functools.partial(torch_checkpoint, fn, use_reentrant=False)


def regions(rounds: int) -> None:
    rows = []
    for depth in (10, 100):
        step = Stack(depth).train_step
        wraps = {"torch": _non_reentrant, "ours": checkpointing.checkpoint}
        jobs = {name: functools.partial(step, wrap) for name, wrap in wraps.items()}
        times = interleaved(jobs, rounds * 100 // depth, "cpu")
        each = [f"{min(times[name]) / depth * 1e6:.0f}" for name in wraps]
        rows.append([str(depth), *each, f"{ratio(times['ours'], times['torch']):.2f}"])
    print_table(_COLUMNS, rows)


def transformer_layers(rounds: int) -> None:
    """A tiny Llama, whose layers can reach much of Transformers' own code."""
    from transformers import LlamaConfig, LlamaModel

    depth, sizes = 8, {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = LlamaConfig(num_hidden_layers=depth, vocab_size=50, use_cache=False, **sizes)
    tokens, jobs = torch.randint(50, (2, 8)), {}
    for name, wrap in {"torch": _non_reentrant, "ours": checkpointing.checkpoint}.items():
        model = LlamaModel(config).train()
        for layer in model.layers:
            layer.forward = wrap(layer.forward)
        jobs[name] = lambda model=model: model(tokens).last_hidden_state.sum().backward()
    times = interleaved(jobs, 3 * rounds, "cpu")
    each = [f"{min(times[name]) / depth * 1e6:.0f}" for name in jobs]
    row = ["8 of a tiny Llama", *each, f"{ratio(times['ours'], times['torch']):.2f}"]
    print_table(_COLUMNS, [row])


def _module_for_each_step(steps: int) -> Callable[[], None]:
    layers = [nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8)) for _ in range(steps)]

    def body(state: tuple[int, Tensor]) -> tuple[int, Tensor]:
        return state[0] + 1, state[1] + layers[state[0]](state[1])

    start = (0, torch.randn(4, 8))
    loop = functools.partial(checkpointing.gradient_checkpointing, start, body, steps, 16)
    return lambda: loop()[1].sum().backward()


def _beside_a_list(items: int) -> Callable[[], None]:
    cell = nn.Linear(8, 8)
    cell.log, context = [[n] for n in range(items)], cell.bias.cos()  # type: ignore[assignment]
    loop = functools.partial(checkpointing.gradient_checkpointing, torch.ones(8))
    return lambda: loop(lambda h: cell(h).sin() + context.detach(), 300).sum().backward()


def scaling(rounds: int) -> None:
    jobs = {f"A module for each of {n:,} steps": _module_for_each_step(n) for n in (100, 300, 1000)}
    jobs |= {f"300 steps beside a list of {n:,}": _beside_a_list(n) for n in (0, 1_000_000)}
    times = interleaved(jobs, rounds, "cpu")
    print_table(["Loop", "Time (ms)"], [[name, f"{min(times[name]) * 1e3:.0f}"] for name in jobs])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=9, help="timed runs of each case")
    rounds = parser.parse_args().rounds
    regions(rounds)
    transformer_layers(rounds)
    scaling(max(1, rounds // 3))


if __name__ == "__main__":
    main()
