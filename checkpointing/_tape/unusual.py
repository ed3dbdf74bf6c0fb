"""Saved tensors that are not plain. A wrapper is taken apart, and any other stays as it is."""

import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

from .._tensors import plain_parts
from .._torch.functorch import is_wrapped
from .._torch.modes import without_dispatch_modes, without_function_modes
from .._torch.objects import (
    is_under_torch_func,
    version,
    version_alias_of_a_wrapper,
    without_own_graph,
)
from .._torch.subclasses import Shell, inner_tensors
from . import errors, reasons
from .usage import Counted, Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder


class Whole(NamedTuple):
    tensor: Tensor
    version: int
    is_original: bool
    counted: Counted | None

    @classmethod
    def of(cls, tensor: Tensor, is_output: bool, usage: Usage) -> "Whole":
        held = without_own_graph(tensor) if is_output or is_wrapped(tensor) else tensor
        counted = None
        if tensor.grad_fn is not None:
            why = reasons.TORCH_FUNC if is_under_torch_func() else reasons.UNUSUAL
            counted = Counted(usage, tensor.numel() * tensor.element_size(), why)
            with without_function_modes(), without_dispatch_modes():
                for part in [] if is_wrapped(tensor) else plain_parts(tensor):
                    usage.counts.count(part)
        return cls(held, version(held), held is tensor, counted)

    @property
    def parts(self) -> dict[str, Any]:
        return {}

    def identity(self) -> Tensor | None:
        return self.tensor if self.is_original else None

    def get(self, checks_version: bool, parts: dict[str, Tensor]) -> Tensor:
        if checks_version and version(self.tensor) != self.version:
            raise errors.version(self.tensor.shape)
        return self.tensor


class InParts:
    """A wrapper such as a DTensor or a jagged tensor, whose inner tensors are packed."""

    def __init__(self, wrapper: Tensor, is_output: bool, parts: dict[str, Any]) -> None:
        self.parts, self._is_output = parts, is_output
        with without_function_modes():
            self._shell, self._wrapper = Shell(wrapper, parts), weakref.ref(wrapper)
            self._version_alias, self._version = (
                version_alias_of_a_wrapper(wrapper),
                version(wrapper),
            )

    def identity(self) -> Tensor | dict[str, Any]:
        """The wrapper, or its attributes if it has died."""
        return self._shell.attributes if (found := self._original()) is None else found

    def _original(self) -> Tensor | None:
        return None if self._is_output else self._wrapper()

    def get(self, checks_version: bool, parts: dict[str, Tensor]) -> Tensor:
        with without_function_modes():
            if checks_version and version(self._version_alias) != self._version:
                raise errors.version(self._shell.shape)
            return self._shell.around(parts) if (found := self._original()) is None else found


def parts_to_pack(tensor: Tensor, recorder: "Recorder") -> dict[str, Tensor]:
    """Indices stay in the wrapper, since a jagged tensor knows its offsets by their identity."""
    with without_function_modes():
        return {
            name: part
            for name, part in inner_tensors(tensor).items()
            if part.is_floating_point() or part.is_complex()
            if recorder.has_made(part) or parts_to_pack(part, recorder)
        }
