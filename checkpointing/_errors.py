"""The package's one exception, and notes on other people's."""


class CheckpointError(RuntimeError):
    """The loop cannot give what the plain loop gives. The message names the cause and remedy."""


def add_note(error: BaseException, note: str) -> None:
    """Like `error.add_note`, which Python 3.10 lacks. Nested loops add the same note only once."""
    notes = vars(error).setdefault("__notes__", [])
    if note not in notes:
        notes.append(note)
