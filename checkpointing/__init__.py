"""Backpropagate through long loops in little memory, with the plain loop's gradients."""

from ._api.functions import GradientCheckpointBlock, GradientCheckpointWrapper
from ._api.loops import checkpoint, gradient_checkpointing, scan, while_loop
from ._api.profiling import plan, profile
from ._api.rematerialize import rematerialize
from ._api.surrogate import SurrogateLoss, surrogate_loss
from ._errors import CheckpointError
from ._loop.scope import is_recomputing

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
    "rematerialize",
    "scan",
    "surrogate_loss",
    "while_loop",
]
