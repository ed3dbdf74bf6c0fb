"""The time of each recipe in docs/recipes.md under `rematerialize`, from its region to backward.

python -m benchmarks.libraries    # Needs the `examples` and `ecosystem` extras.
"""

import contextlib
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import checkpointing

from .measure import print_table, ratio

RECIPES = Path(__file__).parents[1] / "docs" / "recipes.md"
LIBRARIES = ("snntorch", "diffusers", "higher", "torchopt", "torchdiffeq", "transformers")
ROUNDS = 15


def seconds(recipe: str, within: Callable[[], Any]) -> float:
    """Building the model is left out, and so is all that follows the first backward."""
    code = recipe[: recipe.index("\n", recipe.index(".backward()"))]
    started = []

    def start() -> Any:
        started.append(time.perf_counter())
        return within()

    torch.manual_seed(0)
    with mock.patch.object(checkpointing, "rematerialize", start):
        exec(code, {})
    return time.perf_counter() - started[0]


def main() -> None:
    rows, ways = [], (contextlib.nullcontext, checkpointing.rematerialize)
    for recipe in re.findall(r"```python\n(.*?)```", RECIPES.read_text("utf-8"), re.DOTALL):
        if (library := recipe.split()[1]) not in LIBRARIES:
            continue
        plain, ours = zip(*([seconds(recipe, way) for way in ways] for _ in range(ROUNDS)))
        rows.append([library, f"{min(plain):.3f}", f"{ratio([*ours], [*plain]):.2f}"])
    print_table(["Recipe", "Plain (s)", "`rematerialize()` / plain"], rows)


if __name__ == "__main__":
    main()
