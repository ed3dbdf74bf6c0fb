"""How a step runs: eagerly, or compiled."""

from .compiled import Compiled
from .eager import EagerSteps
from .gradless import Gradless
from .interface import Axis, Steps
from .steady import SteadySteps

__all__ = ["Axis", "Compiled", "EagerSteps", "Gradless", "SteadySteps", "Steps"]
