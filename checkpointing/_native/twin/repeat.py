"""Runs the steps of a compiled loop."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def repeat(
    launches: Sequence[tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]],
    moves: Sequence[tuple[Tensor, int, int, int]],
    count: int,
) -> None:
    for step in range(count):
        # These are new views, since moving one in place would raise the version of its base.
        moved = {
            id(view): view.as_strided(view.shape, view.stride(), first + step % period * distance)
            for view, first, distance, period in moves
        }
        for function, args, kwargs in launches:
            named = {name: moved.get(id(value), value) for name, value in kwargs.items()}
            function(*[moved.get(id(value), value) for value in args], **named)
