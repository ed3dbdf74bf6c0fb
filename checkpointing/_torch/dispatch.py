"""Dispatch modes, which see each operator below autograd."""

import contextlib
import functools
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import Dynamo, which takes seconds."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def paused(self) -> contextlib.AbstractContextManager[Any]:
        return _disable_current_modes()


def operator_arguments(op: Any, args: Any, kwargs: Any) -> dict[str, tuple[Any, bool]]:
    """Each argument that `op` is given, by name, and whether `op` declares that it writes to it."""
    declared = _declared(op)
    return {
        name: (value, declared[name]) for name, value in (*zip(declared, args), *kwargs.items())
    }


@functools.cache
def _declared(op: Any) -> dict[str, bool]:
    return {argument.name: argument.is_write for argument in op._schema.arguments}
