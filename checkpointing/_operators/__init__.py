"""What an operator reads, writes and draws. Both recorders and the compiler's tracer ask here."""

from .contents import Contents
from .costs import Estimate, estimate
from .facts import Operator, describe, describe_by_name, flat_results

__all__ = [
    "Contents",
    "Estimate",
    "Operator",
    "describe",
    "describe_by_name",
    "estimate",
    "flat_results",
]
