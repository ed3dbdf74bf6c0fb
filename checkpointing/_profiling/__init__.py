"""What one step costs, and what a budget would make of a loop of such steps."""

from .planner import Plan, plan
from .profiler import profile
from .report import Profile

__all__ = ["Plan", "Profile", "plan", "profile"]
