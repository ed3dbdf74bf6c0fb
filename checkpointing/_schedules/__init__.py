"""Which step runs when. Pure and torch-free: a schedule yields actions for the engine to run."""

from .actions import (
    Action,
    Advance,
    Free,
    Load,
    Progress,
    Record,
    Reverse,
    Schedule,
    Store,
)
from .capacity import Capacity
from .offline import Binomial, Mixed
from .online import Online, OnlineMixed
from .simulator import Forecast, Moment, ScheduleError, simulate, walk
from .tree import Tree
from .uniform import Doubling, Uniform, default_block_size

__all__ = [
    "Action",
    "Advance",
    "Binomial",
    "Capacity",
    "Doubling",
    "Forecast",
    "Free",
    "Load",
    "Mixed",
    "Moment",
    "Online",
    "OnlineMixed",
    "Progress",
    "Record",
    "Reverse",
    "Schedule",
    "ScheduleError",
    "Store",
    "Tree",
    "Uniform",
    "default_block_size",
    "simulate",
    "walk",
]
