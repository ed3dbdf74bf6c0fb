"""`checkpoint(module)`: a second view of a module, whose `forward` is a region."""

import copy
import functools
import inspect
import sys
import types
import weakref
from typing import Any

import torch
from torch import nn

from .._loop.loop import Settings
from .._torch.objects import is_uninitialised, module_tables
from .region import Checkpointed, call_as_region

_classes: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def checkpointed_module(module: nn.Module, settings: Settings) -> nn.Module:
    """An instance of a subclass of the module's class, which shares the module's `__dict__`.

    So the two have the same parameters, buffers, children, hooks and mode, now and later.
    """
    if type(module) in (nn.ModuleList, nn.ModuleDict):
        raise TypeError(
            f"a {type(module).__name__} is never called, so checkpoint would save nothing. Apply "
            "it to each of the modules inside."
        )
    if isinstance(module, _View):
        module = module._checkpointed[0]
    kind: Any = type(module)
    if (subclass := _classes.get(id(kind))) is None:
        # Libraries write a model's class name into its configuration, to load it by.
        body = {"__module__": kind.__module__, "__qualname__": kind.__qualname__}
        body |= {"__slots__": ("_checkpointed",), "forward": _Forward(kind)}
        subclass = _classes[id(kind)] = type(kind)(kind.__name__, (_View, kind), body)
    _watch_assignments()
    view: nn.Module = object.__new__(subclass)
    object.__setattr__(view, "__dict__", vars(module))
    object.__setattr__(view, "_checkpointed", (module, settings))
    return view


class _Forward:
    """Unlike a method, it is not hidden by a `forward` in the shared `__dict__`."""

    def __init__(self, kind: Any) -> None:
        self._kind = kind

    def __get__(self, view: Any, owner: type | None = None) -> Any:
        if view is None:  # Libraries read the signature from the class.
            return inspect.getattr_static(self._kind, "forward")
        return view._checkpointed_forward()

    def __set__(self, view: Any, method: Any) -> None:
        view._checkpointed[0].forward = method


class _View:
    """The module's own hooks run once, outside the region, as sharding needs."""

    __slots__ = ()
    _checkpointed: tuple[Any, Settings]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        """A slice of a `Sequential` is made by calling its class."""
        module = cls.__bases__[-1](*args, **kwargs)
        return checkpointed_module(module, Settings()) if isinstance(module, nn.Module) else module

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __init_subclass__(cls, **options: Any) -> None:
        """The module's own version of this may wrap `forward`, or register the class."""

    def __eq__(self, other: object) -> bool:
        """Sharding and hooks look up their own state by the module."""
        return self._checkpointed[0] is (
            other._checkpointed[0] if isinstance(other, _View) else other
        )

    def __hash__(self) -> int:
        return hash(self._checkpointed[0])

    def _checkpointed_forward(self) -> Any:
        module, settings = self._checkpointed
        # A parametrization that is registered on this view gives only the view another class.
        is_own = "parametrizations" in self.__dict__["_modules"] and not _has_properties(module)
        method = types.MethodType(type(module).forward, self) if is_own else module.forward
        if torch.compiler.is_compiling():
            return lambda *args, **kwargs: call_as_region(method, args, kwargs, settings)
        return Checkpointed(method, settings)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module, settings = self._checkpointed
        # A lazy module changes its class, and one that is compiled in place calls its own forward.
        if is_uninitialised(module) or "_compiled_call_impl" in module.__dict__:
            return call_as_region(module, args, kwargs, settings)
        return super().__call__(*args, **kwargs)  # type: ignore[misc]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        """A saved model names only the public function, so later releases can load it."""
        from .loops import checkpoint

        module, settings = self._checkpointed
        return functools.partial.__call__, (functools.partial(checkpoint, **vars(settings)), module)

    def __copy__(self) -> nn.Module:
        return checkpointed_module(copy.copy(self._checkpointed[0]), self._checkpointed[1])

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        return checkpointed_module(*copy.deepcopy(self._checkpointed, memo))

    def _replicate_for_data_parallel(self) -> nn.Module:
        module, settings = self._checkpointed
        return checkpointed_module(module._replicate_for_data_parallel(), settings)


def _has_properties(module: Any) -> bool:
    return all(hasattr(type(module), name) for name in module.parametrizations)


@functools.cache
def _watch_assignments() -> None:
    nn.modules.module.register_module_module_registration_hook(_unless_registered)


def _unless_registered(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """`self.run = checkpoint(self.layer)` makes an attribute, and no second child.

    Otherwise the state dict would list the layer twice, and a `Sequential` would run it twice.
    """
    if (
        not isinstance(child, _View)
        or sys._getframe(1).f_code is not nn.Module.__setattr__.__code__
    ):
        return
    children = module_tables(parent)[2]
    if name not in children and any(one is child._checkpointed[0] for one in children.values()):
        # A hook cannot cancel the registration, which goes on in the table that is left behind.
        vars(parent).update({"_modules": dict(children), name: child})
