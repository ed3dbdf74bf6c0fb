"""Dispatch modes, which see each operator below autograd."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

F = TypeVar("F", bound=Callable[..., Any])


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return _disable_current_modes()


def hidden_from_dynamo(function: F) -> F:
    """Keeps `torch.compile` from tracing `function`, or what it calls, at no cost for a call."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function
