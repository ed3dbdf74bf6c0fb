"""The package's one exception, notes on other people's, and its warnings."""

import sys
import traceback
import types
import warnings

_PACKAGES = ("torch", "contextlib", __name__.partition(".")[0])


class CheckpointError(RuntimeError):
    """The loop cannot give what the plain loop gives. The message names the cause and remedy."""


def warn(message: str) -> None:
    """Attributes the warning to the user's line, so that Python shows it once for each loop."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if _package_of(frame) not in _PACKAGES:
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def is_refusal(error: BaseException) -> bool:
    """Whether this package has raised `error` to reject a loop, and not the user's code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_ours = bool(frames) and _package_of(frames[-1]) == _PACKAGES[-1]
    return isinstance(error, CheckpointError) or (is_ours and isinstance(error, Exception))


def _package_of(frame: types.FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def add_remedy(error: BaseException, remedy: str) -> None:
    """Adds to the message of someone else's error, which a common mistake is likely to cause."""
    if len(error.args) == 1 and isinstance(error.args[0], str) and not isinstance(error, KeyError):
        error.args = (f"{error.args[0]}\n{remedy}",)
    else:
        add_note(error, remedy)


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which Python 3.10 lacks. Nested loops add the same note only once."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
