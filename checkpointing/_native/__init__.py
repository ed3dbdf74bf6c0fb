"""The work that is done for each operator.

For `rematerialize` that is observing, pack, unpack and replay. For the loops it is to observe which
storages the steps read and write, to walk each step's graph, to sketch CPU tensors, and to launch
the kernels and the matrix products of compiled steps.

`csrc/` does it in C++, and `twin/` does the same in Python, for a machine that cannot build that.
`extension.pyi` declares what both provide. Neither decides anything: they call the `Policy` of
`protocol.py`, which `_tape/` implements.
"""

import functools
import os
import threading
from typing import Any

from .._errors import warn

_lock = threading.Lock()


def implementation() -> Any:
    """The extension if it can be had, and otherwise its twin."""
    with _lock:  # Importing the extension on two threads at once would give one of them half of it.
        return _load()


@functools.cache
def _load() -> Any:
    from . import build

    choice = os.environ.get("CHECKPOINTING_RECORDER") or None
    if choice not in (None, "python"):
        raise ValueError(f"CHECKPOINTING_RECORDER must be 'python' or unset, not {choice!r}")
    if choice is None:
        try:
            return build.load()
        except build.BuildError as error:
            warn(
                f"checkpointing could not build its native recorder: {error}. It works in Python "
                "instead, with the same results but more slowly. Install a C++20 compiler and "
                "Python's headers, and check with `python -m checkpointing build`. Or set "
                "CHECKPOINTING_RECORDER=python to choose the Python recorder without this warning."
            )
    from . import twin

    return twin
