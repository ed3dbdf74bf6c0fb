"""A loop as the engine is given it."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._options import Settings
from .._steps import Axis, Steps


@dataclass(frozen=True)
class Loop:
    body: Callable[..., Any]  # the user's function, to look for what it can reach
    steps: Steps
    xs: list[Tensor]
    axis: Axis  # with a condition, `axis.length` is the most steps
    settings: Settings
    condition: Callable[[Any], bool] | None = None

    def windows(self, xs: list[Tensor], start: int, stop: int) -> list[Tensor]:
        return [self.axis.window(x, start, stop) for x in xs]

    @contextlib.contextmanager
    def progress(self, name: str, total: int | None) -> Iterator[Callable[[int], object]]:
        """Yields a function that takes the number of steps just done."""
        if not self.settings.progress:
            yield lambda steps: None
            return
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=name, unit="step") as bar:
            yield bar.update
