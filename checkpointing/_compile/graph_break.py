"""The reason why a body cannot be compiled."""

import sys
import traceback

from .._objects import is_library
from .._torch.compiler import distribution_checks


class GraphBreak(Exception):
    """Its message completes the sentence "the body ...". It is never raised through the body."""

    def located(self) -> "GraphBreak":
        """The same reason, with the line of the user's code that is running now."""
        reason = str(self)
        for frame, line in traceback.walk_stack(sys._getframe()):
            if frame.f_code in distribution_checks():
                reason = "has a distribution that checks its input (give it validate_args=False)"
            elif not is_library(frame.f_globals.get("__name__")):
                return GraphBreak(f"{reason}, at {frame.f_code.co_filename}:{line}")
        return self


def describe(error: Exception) -> str:
    """The type of an error and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"
