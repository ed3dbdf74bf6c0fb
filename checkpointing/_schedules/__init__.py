"""Which step runs when. Pure and torch-free: a schedule yields actions for the engine to run."""

from checkpointing._schedules.actions import (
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
from checkpointing._schedules.offline import Binomial, Mixed
from checkpointing._schedules.online import Online, OnlineMixed
from checkpointing._schedules.simulator import Moment, ScheduleError, Trace, simulate, walk
from checkpointing._schedules.uniform import Doubling, Uniform

__all__ = [
    "Action",
    "Advance",
    "Binomial",
    "Doubling",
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
    "Trace",
    "Uniform",
    "simulate",
    "walk",
]
