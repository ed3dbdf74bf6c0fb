"""The package's one exception, notes on other people's, and its warnings."""

import sys
import traceback
import warnings

_PACKAGES = ("torch", "contextlib", __name__.partition(".")[0])


class CheckpointError(RuntimeError):
    """The loop cannot give what the plain loop gives. The message names the cause and remedy."""


def warn(message: str) -> None:
    """Attributes the warning to the user's line, so that Python shows it once for each loop."""
    level = 1
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PACKAGES:
            break
        level += 1
    warnings.warn(message, stacklevel=level)


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which Python 3.10 lacks. Nested loops add the same note only once."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
