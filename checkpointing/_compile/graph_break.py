"""The reasons why a body cannot be compiled, and what to do about each."""

import enum
import inspect
import sys
import traceback
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from .._tree.objects import is_library


class Remedy(enum.Enum):
    """A test mends a body by each of these, and checks that it then compiles."""

    WHERE = "Keep the value a tensor, and choose with torch.where."
    MASK = "Multiply by the mask, which keeps the shape."
    STACK = "Join the tensors with torch.stack."
    TABLE = "Compute what depends on the counter before the loop, as a tensor, and index that."
    NUMBER = "Leave out float(), and call the functions of math as math.sqrt(t)."
    DRAW = "Draw with torch's default generator, and do not seed it in the body."
    CARRY = "Carry what changes in the state, or return it as a y of scan."
    OUTSIDE = "Move that out of the body."
    PREALLOCATE = "Give the state its final form before the loop, and write into it."
    DETACH = "Do not return that leaf, and leave no tensor in an attribute."
    CLONE = "Use a clone of the tensor."
    OUT_OF_PLACE = "Compute a new tensor, and carry it in the state if a later step needs it."
    TENSOR = "Make that number a tensor."
    INLINE = "Call the plain function, which is compiled with the step."
    TENSOR_XS = "Stack the items into a tensor, or go over a range."
    STACK_YS = "Leave out stack=False."
    WARM_UP = "Run the loop once before the profiler starts."
    NONE = "Pass compile=False to accept that."


class GraphBreak(Exception):
    """Its reason completes the sentence "the body ...". It is never raised through the body."""

    def __init__(self, reason: str, remedy: Remedy = Remedy.NONE, place: str | None = None) -> None:
        super().__init__(reason)
        self.reason, self.remedy, self.place = reason, remedy, place

    def located(self) -> "GraphBreak":
        """The same reason, with the line of the user's code that is running now."""
        frame = next(users_frames(), None)
        place = frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"
        return GraphBreak(self.reason, self.remedy, place or self.place)


def users_frames() -> Iterator[types.FrameType]:
    """The running frames of the user's code, innermost first."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if not is_library(frame.f_globals.get("__name__")):
            yield frame


def summary(breaks: Iterable[GraphBreak], body: Any) -> str:
    """The warning for a loop that runs eagerly. A reason without a line gets that of `body`."""
    lines: dict[object, str] = {}
    for one in breaks:
        place = one.place or _definition(body)
        # One call is often seen twice, as a function and as an operator.
        key = one.reason if one.place is None else (place, one.remedy)
        lines.setdefault(key, f"\n- {one.reason}, at {place}. {one.remedy.value}")
    return f"compile=True: this loop runs eagerly, because the body{''.join(lines.values())}"


def _definition(body: Any) -> str:
    function = getattr(body, "func", body)
    function = function.forward if isinstance(function, nn.Module) else function
    code = getattr(inspect.unwrap(function), "__code__", None)
    return type(body).__name__ if code is None else f"{code.co_filename}:{code.co_firstlineno}"


def describe(error: Exception) -> str:
    """The type of an error and the first line of its message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0] if lines else ''}"
