"""The extension's work in plain Python, for a machine that cannot build it.

It is written to be read. Its files and names follow those of `csrc/`, and `extension.pyi` documents
what it provides. It observes through a dispatch mode, so it sees each operator below autograd, and
no call is ever open while autograd saves a tensor.
"""

from typing import Any

from ..._torch.modes import dispatch_modes
from .accesses import AccessObserver
from .hooks import Recorder
from .record import Counts

__all__ = [
    "NAME",
    "AccessObserver",
    "Counts",
    "Recorder",
    "RepeatFinder",
    "has_callbacks",
    "is_pool_installed",
]

NAME = "python"


class RepeatFinder:
    """In Python it would be no quicker than the walk that it spares, so it finds no repeat."""

    def __init__(self, opened_at: int, cast: str) -> None:
        pass

    def repeats(self, results: list[Any], first: int) -> bool:
        return False


def has_callbacks() -> bool:
    return bool(dispatch_modes())


def is_pool_installed() -> bool:
    return False
