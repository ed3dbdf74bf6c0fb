"""A character-level LSTM, with full backpropagation through 10,000 characters: no truncation.

Each step of `scan` reads a chunk of characters, so the LSTM keeps its fused kernel. An auxiliary
head, which predicts the character after the next, is trained by `surrogate_loss` alone.

Give any text file, or it reads the help topics that ship with Python.
"""

import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.nn.functional as F
from _common import compare, parser, save
from matplotlib.figure import Figure
from torch import Tensor, nn

from checkpointing import scan, surrogate_loss

CHUNK = 100  # characters in one step of the scan
BATCH = 2

State = tuple[Tensor, Tensor]


class Model(nn.Module):
    def __init__(self, symbols: int, width: int = 96) -> None:
        super().__init__()
        self.embed, self.lstm = nn.Embedding(symbols, 32), nn.LSTM(32, width)
        self.head, self.auxiliary = nn.Linear(width, symbols), nn.Linear(width, symbols)

    def forward(self, text: Tensor, **options: Any) -> Tensor:
        """Bits for each next character. `text` is (length + 2, batch)."""

        def step(state: State | None, chunk: list[Tensor]) -> tuple[State, Tensor]:
            current, following, after_that = chunk
            hidden, state = self.lstm(self.embed(current), state)
            hidden = surrogate_loss(
                lambda hidden: bits(self.auxiliary(hidden), after_that), hidden, weight=weight
            )
            return state, bits(self.head(hidden), following)

        chunks = [t.unflatten(0, (-1, CHUNK)) for t in (text[:-2], text[1:-1], text[2:])]
        weight = 0.3 / len(chunks[0])  # surrogate losses add up, while the main loss is a mean
        _, losses = scan(step, None, chunks, **options)
        return losses.mean()


def bits(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten()) / math.log(2)


@torch.no_grad()
def evaluate(model: Model, text: Tensor) -> tuple[float, float]:
    hidden, _ = model.lstm(model.embed(text[:-2, None]))
    return float(bits(model.head(hidden), text[1:-1])), float(
        bits(model.auxiliary(hidden), text[2:])
    )


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("file", nargs="?", type=Path, help="the text to learn")
    args = arguments.parse_args()
    length, updates = (2_000, 10) if args.quick else (10_000, 50)
    torch.manual_seed(0)

    try:
        data = args.file.read_bytes() if args.file else "".join(topics.values()).encode()
    except OSError as error:
        arguments.error(str(error))
    if len(data) < 2 * length:
        arguments.error(f"{args.file} has {len(data):,} bytes; it needs at least {2 * length:,}")
    symbols, codes = torch.tensor(list(data)).unique(return_inverse=True)
    codes = codes.to(args.device)
    held_out, text = codes[: length // 2], codes[length // 2 :]

    def batch() -> Tensor:
        starts = torch.randint(len(text) - length - 1, (BATCH,))
        return text[starts + torch.arange(length + 2)[:, None]]

    model = Model(len(symbols)).to(args.device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    history = [evaluate(model, held_out)]
    print(f"backpropagating through {length:,} characters, {BATCH} passages at a time")
    for update in range(1, updates + 1):
        optimizer.zero_grad()
        model(batch()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        history.append(evaluate(model, held_out))
        if update % 10 == 0:
            print(f"  update {update}/{updates}: {history[-1][0]:.2f} bits", flush=True)

    main_head, auxiliary = zip(*history)
    print(f"held-out bits per character: {main_head[0]:.2f} before, {main_head[-1]:.2f} after")
    print(f"auxiliary head: {auxiliary[0]:.2f} before, {auxiliary[-1]:.2f} after")
    frequencies = text.bincount(minlength=len(symbols)) + 1
    baseline = -(frequencies / frequencies.sum()).log2()[held_out].mean().item()
    print(f"from character frequencies alone: {baseline:.2f}")
    sample = batch()
    compare(lambda: model(sample), lambda: model(sample, block_size=0), model.parameters())
    save(draw(main_head, auxiliary, baseline, length), args.out, "char_rnn")


def draw(
    main_head: tuple[float, ...], auxiliary: tuple[float, ...], baseline: float, length: int
) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(main_head, label="next character")
    axes.plot(auxiliary, label="the one after (auxiliary head, trained by surrogate_loss)")
    axes.axhline(baseline, color="gray", linestyle="--", label="character frequencies alone")
    axes.set(xlabel="update", ylabel="held-out bits per character")
    axes.set_title(f"An LSTM trained through {length:,} characters at a time")
    axes.legend()
    return figure


if __name__ == "__main__":
    main()
