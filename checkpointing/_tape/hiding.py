"""Hides the policy's own operators where the program, and not the recorder, has called it."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .._torch.modes import without_dispatch_modes, without_function_modes

if TYPE_CHECKING:
    from .._native.extension import Recorder


@contextlib.contextmanager
def unobserved_by(recorder: "Recorder") -> Iterator[None]:
    with recorder.unobserved(), without_function_modes(), without_dispatch_modes():
        yield
