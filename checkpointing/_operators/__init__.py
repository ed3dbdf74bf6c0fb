"""What an operator reads, writes and draws. The observers and the compiler's tracer ask here."""

from .contents import Contents, Uninitialised
from .costs import Estimate, estimate
from .facts import (
    Operator,
    describe,
    describe_by_name,
    flat_results,
    has_statistics,
    tensors_among,
    written_by_function,
)
from .triton_writes import written_arguments

__all__ = [
    "Contents",
    "Estimate",
    "Operator",
    "Uninitialised",
    "describe",
    "describe_by_name",
    "estimate",
    "flat_results",
    "has_statistics",
    "tensors_among",
    "written_arguments",
    "written_by_function",
]
