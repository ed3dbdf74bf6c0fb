"""Makes a call of code that the recorder cannot see into one operation of the record.

The call goes through an operator, `checkpointing::call`, so both recorders treat it as any other.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Callable, Container, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._operators import tensors_among
from .._tensors import covers_its_storage
from .._torch import modes
from .._torch.library import below_autograd, calling_operator
from .._torch.modes import without_dispatch_modes, without_function_modes

if TYPE_CHECKING:
    from .._native.extension import Recorder

Run = Callable[[list[Any]], Any]


class _Slot(NamedTuple):
    position: int
    is_updated: bool
    # The record may copy a tensor with other strides, so a strided one goes as its whole storage.
    window: tuple[Sequence[int], Sequence[int], int] | None


@dataclasses.dataclass(frozen=True, slots=True)
class _Again:
    """Makes the call with the tensors that a replay gives to the operator."""

    run: Run
    constants: list[Any]
    slots: list[_Slot]

    def __call__(self, given: list[Any], /) -> list[Tensor]:
        arguments, groups = list(self.constants), (iter(given[0]), iter(given[1]))
        for position, is_updated, window in self.slots:
            tensor = next(groups[is_updated])
            arguments[position] = tensor if window is None else tensor.as_strided(*window)
        return tensors_among(self.run(arguments))


class _Thread(threading.local):
    first: Callable[[], list[Tensor]]  # These two are set while the operator is being called.
    again: Run


_thread = _Thread()


def can_record(recorder: "Recorder") -> bool:
    """Another dispatch mode has to see the same operators as it would without the region."""
    return recorder.is_observing() and all(mode is recorder for mode in modes.dispatch_modes())


def record(
    first: Callable[[], Any],
    again: Run,
    arguments: Sequence[Any],
    updated: Container[int],
    kind: int,
) -> Any:
    """Returns `first()`, whose tensors a replay gets from `again(arguments)`.

    The call reads only the plain tensors among `arguments`, and writes only to those at the
    positions `updated`. Calls of one `kind` with equal shapes are taken to return as many bytes.
    """
    returned: list[Any] = []

    def run_first() -> list[Tensor]:
        returned.append(first())
        return tensors_among(returned[0])

    groups: tuple[list[Tensor], list[Tensor]] = [], []
    constants, slots = list(arguments), []
    with modes.without_function_modes(), below_autograd():
        for position, tensor in enumerate(arguments):
            if isinstance(tensor, Tensor):
                window = None
                if not tensor.is_contiguous() and not covers_its_storage(tensor):
                    window = tensor.shape, tensor.stride(), int(tensor.storage_offset())
                    length = tensor.untyped_storage().nbytes() // tensor.element_size()
                    tensor = tensor.as_strided((length,), (1,), 0)
                constants[position] = None
                groups[position in updated].append(tensor)
                slots.append(_Slot(position, position in updated, window))
        try:
            _thread.first, _thread.again = run_first, _Again(again, constants, slots)
            calling_operator(_kernel)[0](*groups, kind)
        finally:
            vars(_thread).clear()
    return returned[0]


def is_pending() -> bool:
    return "again" in vars(_thread)


def pending() -> Run:
    """What repeats the call that is being recorded."""
    return _thread.again


def _kernel(*_: Any) -> list[Tensor]:
    return _thread.first()


@contextlib.contextmanager
def unobserved_by(recorder: "Recorder") -> Iterator[None]:
    """Hides the policy's own operators where the program, and not the recorder, has called it."""
    with recorder.unobserved(), without_function_modes(), without_dispatch_modes():
        yield
