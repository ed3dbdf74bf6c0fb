"""Shows the shallow copies of one module, whose attributes are still bound to the original."""

import copy
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

Callback = Callable[[nn.Module, nn.Module], None]  # It takes the original and the copy.


def after_shallow_copies(module: nn.Module, callback: Callback) -> None:
    """They are made by `copy.copy` and by `nn.DataParallel`. The copies are watched as well."""
    vars(module).update({hook.name: hook(module, callback) for hook in (_Replicating, _Reducing)})


class _Hook:
    """An attribute of one module that hides a method of its class. No pickle names it."""

    name: str

    def __init__(self, module: nn.Module, callback: Callback) -> None:
        self._module, self._callback = module, callback

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._module, self.name)

    def _show(self, other: nn.Module) -> nn.Module:
        after_shallow_copies(other, self._callback)
        self._callback(self._module, other)
        return other


class _Replicating(_Hook):
    name = "_replicate_for_data_parallel"

    def __call__(self) -> nn.Module:
        return self._show(getattr(type(self._module), self.name)(self._module))


class _Reducing(_Hook):
    """`copy.copy` looks for `__copy__` on the class alone, but for this method on the instance."""

    name = "__reduce_ex__"

    def __call__(self, protocol: int) -> Any:
        reduced = getattr(type(self._module), self.name)(self._module, protocol)
        if len(reduced) > 2 and isinstance(state := reduced[2], dict):
            # Loading the rest of the state gives a deep copy hooks of its own, which must stay.
            state = {name: item for name, item in state.items() if not isinstance(item, _Hook)}
            reduced = (*reduced[:2], state, *reduced[3:])
        if sys._getframe(1).f_code is not copy.copy.__code__:
            return reduced
        made: Any = copy.copy(_Reduced(reduced))
        return self._show, (made,)


class _Reduced:
    """A copy of it is the object that has been reduced."""

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._reduced
