"""Whether a tensor subclass's `__torch_function__` is called."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch


def subclasses_as_now() -> Callable[[], contextlib.AbstractContextManager[Any]]:
    """Returns a context that turns it on again, if it is on now.

    The `backward` method of a subclass turns it off for the whole backward, and so for a replay.
    """
    is_on = torch._C._is_torch_function_enabled()
    return torch._C._EnableTorchFunction if is_on else contextlib.nullcontext
