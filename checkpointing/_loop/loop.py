"""The description of a loop that the engine is given."""

import contextlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .axis import Axis
from .block import Block

_WINDOW_BYTES = 8 << 20


@dataclass(frozen=True)
class Settings:
    """The user's options, after they have been checked. `scan` documents each of them."""

    block_size: int | None = None
    checkpoints: int | None = None
    memory_budget: int | None = None
    offload: str | os.PathLike[str] | None = "cpu"
    preserve: tuple[Any, ...] = ()
    verify: bool = True
    static: bool = False
    compile: bool | str = False
    progress: bool = False

    @property
    def window_bytes(self) -> int:
        """The most that a compiled backward keeps for the steps that it sets up together."""
        if self.memory_budget is not None:
            return min(_WINDOW_BYTES, self.memory_budget // 16)
        # The option `checkpoints` promises about one step's activations.
        return _WINDOW_BYTES if self.checkpoints is None else _WINDOW_BYTES // 32


@dataclass(frozen=True)
class Loop:
    """Everything about a loop except its initial state and its schedule."""

    body: Callable[..., Any]  # The user's function. It is searched for what it can reach.
    block: Block
    xs: list[Tensor]
    settings: Settings
    condition: Callable[[Any], bool] | None = None
    is_trial: bool = False  # Whether all that it changes will be rolled back, as by `profile`.

    @property
    def axis(self) -> Axis:
        return self.block.axis

    @property
    def known_length(self) -> int | None:
        """The number of steps, or None if a condition decides it."""
        return None if self.condition else self.axis.length

    def x_windows(self, start: int, stop: int) -> list[Tensor]:
        return [self.axis.window(x, start, stop) for x in self.xs]

    @contextlib.contextmanager
    def progress_bar(self, name: str, total: int | None) -> Iterator[Callable[[int], object]]:
        """Shows a progress bar, if asked to. Yields a function to call with the steps just done."""
        if not self.settings.progress:
            yield lambda steps: None
            return
        from tqdm.auto import tqdm

        with tqdm(total=total, desc=name, unit="step") as bar:
            yield bar.update
