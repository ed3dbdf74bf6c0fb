"""The extension's work in plain Python, for a machine that cannot build it.

It is written to be read. Its files and names follow those of `csrc/`, and `extension.pyi` documents
what it provides. It observes through a dispatch mode, so it sees each operator below autograd, and
no call is ever open while autograd saves a tensor.
"""

from torch import Tensor, addmm, mm

from ..._torch.modes import dispatch_modes
from ..._verify.trace import StepWalker
from .accesses import AccessObserver
from .blanks import is_blank
from .hooks import Recorder
from .record import Counts
from .repeat import repeat

__all__ = [
    "NAME",
    "AccessObserver",
    "Counts",
    "Recorder",
    "StepWalker",
    "addmm",
    "has_callbacks",
    "is_blank",
    "is_pool_installed",
    "mm",
    "node_inside",
    "repeat",
    "sketch",
]

NAME = "python"


def sketch(tensor: Tensor) -> None:
    """The caller then makes its sketch with operators."""


def node_inside(node: object) -> None:
    """PyTorch does not show that node to Python."""


def has_callbacks() -> bool:
    return bool(dispatch_modes())


def is_pool_installed() -> bool:
    return False
