"""`keep=`: the operators and the modules whose results are never recomputed."""

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn
from torch.nn.modules import module as every_module
from torch.utils.hooks import RemovableHandle

from .._operators import Operator, describe
from .._torch.objects import is_composite, overloads_of
from . import reasons

if TYPE_CHECKING:
    from .._native.extension import Recorder


class Keep(NamedTuple):
    operators: tuple[Operator, ...] = ()
    modules: tuple[nn.Module, ...] = ()
    classes: tuple[type[nn.Module], ...] = ()

    def items(self) -> list[Any]:
        """What `parse_keep` would make this of."""
        return [*(operator.op for operator in self.operators), *self.modules, *self.classes]


def parse_keep(given: object) -> Keep:
    is_one = isinstance(given, (nn.Module, str)) or overloads_of(given) is not None
    items = (
        [] if given is None else given if isinstance(given, Iterable) and not is_one else [given]
    )
    operators: list[Operator] = []
    modules: list[nn.Module] = []
    classes: list[type[nn.Module]] = []
    for item in items:
        if isinstance(item, (nn.ModuleList, nn.ModuleDict)):  # These are never called themselves.
            modules += item.children()
        elif isinstance(item, nn.Module):
            modules.append(item)
        elif isinstance(item, type) and issubclass(item, nn.Module):
            classes.append(item)
        elif (overloads := overloads_of(item)) is None:
            raise TypeError(
                "keep takes operators such as torch.ops.aten.mm, modules and classes of modules, "
                f"not {item!r}"
            )
        elif all(is_composite(op) for op in overloads if not describe(op).written) and not all(
            describe(op).written for op in overloads
        ):
            raise ValueError(
                f"keep cannot take {item}, which only calls other operators. Name those, such as "
                "torch.ops.aten.mm, addmm, bmm and convolution, or name a module's class."
            )
        else:
            operators += map(describe, overloads)
    return Keep(tuple(operators), tuple(modules), tuple(classes))


class KeptModules:
    """Pauses the recorder while this thread is inside one of the modules."""

    def __init__(self, keep: Keep, recorder: "Recorder") -> None:
        self._ids, self._classes = set(map(id, keep.modules)), keep.classes
        self._recorder, self._thread = recorder, threading.get_ident()
        self._entered: list[tuple[nn.Module, str | None]] = []
        self._handles: list[RemovableHandle] = []

    def watch(self) -> None:
        if self._ids or self._classes:
            self._handles.append(every_module.register_module_forward_pre_hook(self._enter))
            leaving = every_module.register_module_forward_hook(self._leave, always_call=True)
            self._handles.append(leaving)

    def stop(self) -> None:
        while self._handles:
            self._handles.pop().remove()

    def _enter(self, module: nn.Module, *_: Any) -> None:
        is_kept = id(module) in self._ids or isinstance(module, self._classes)
        if is_kept and threading.get_ident() == self._thread:
            self._entered.append((module, self._recorder.why_paused))
            self._recorder.why_paused = reasons.ASKED

    def _leave(self, module: nn.Module, *_: Any) -> None:
        is_innermost = self._entered and self._entered[-1][0] is module
        if is_innermost and threading.get_ident() == self._thread:
            self._recorder.why_paused = self._entered.pop()[1]
