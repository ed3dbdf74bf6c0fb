"""Backpropagate through long loops in little memory, with the plain loop's gradients."""

from ._errors import CheckpointError
from ._functions import GradientCheckpointBlock, GradientCheckpointWrapper
from ._loops import checkpoint, gradient_checkpointing, scan, while_loop
from ._profiling import plan, profile
from ._replay.scope import is_recomputing
from ._surrogate import SurrogateLoss, surrogate_loss

__all__ = [
    "CheckpointError",
    "GradientCheckpointBlock",
    "GradientCheckpointWrapper",
    "SurrogateLoss",
    "checkpoint",
    "gradient_checkpointing",
    "is_recomputing",
    "plan",
    "profile",
    "scan",
    "surrogate_loss",
    "while_loop",
]
