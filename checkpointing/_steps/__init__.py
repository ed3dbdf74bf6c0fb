"""How a step runs: eagerly, or compiled."""

from .eager import EagerSteps
from .interface import Axis, Steps

__all__ = ["Axis", "EagerSteps", "Steps"]
