"""`rematerialize`: checkpointing for code as it is written."""

import contextlib
import functools
import inspect
import os
import types
import weakref
from collections.abc import Callable
from typing import Any, Literal, ParamSpec, TypeVar, overload

import torch
from torch import nn

from .._errors import CheckpointError
from .._loop.loop import Settings
from .._storage import open_tier
from .._tape.budget import Wish, parse_budget
from .._tape.keeping import Keep, parse_keep
from .._tape.region import recording
from .._tape.report import Report
from .._torch.compiler import break_the_graph, outside_dynamo
from .._torch.copies import after_shallow_copies
from .options import settings_of

P = ParamSpec("P")
R = TypeVar("R")
M = TypeVar("M", bound=nn.Module)

_RUNS_LATER = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
_decorated: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


@overload
def rematerialize(target: M, /, **options: Any) -> M: ...
@overload
def rematerialize(target: Callable[P, R], /, **options: Any) -> Callable[P, R]: ...
@overload
def rematerialize(
    *,
    memory_budget: int | float | str | None = None,
    keep: Any = None,
    block_size: int | None = None,
    offload: Literal["cpu", "disk"] | os.PathLike[str] | None = "cpu",
    verify: bool = True,
) -> "Rematerializing": ...
def rematerialize(  # type: ignore[misc]
    target: Any = None,
    /,
    *,
    memory_budget: int | float | str | None = None,
    keep: Any = None,
    block_size: int | None = None,
    offload: Literal["cpu", "disk"] | os.PathLike[str] | None = "cpu",
    verify: bool = True,
) -> Any:
    """A context manager and decorator: drops what autograd saves, and recomputes it in backward.

    The code inside runs once, as it is written. Its operators are recorded, and only those are run
    again, so it may keep state anywhere and do anything in Python. Backward may come inside or
    after. `with rematerialize() as report` gives a summary to print.

    Args:
        target: A function or a module, every call of which is then a region. A module is changed in
            place and returned; if it has a `training_step`, that is a region too.
        memory_budget: The peak that forward and backward may add on the compute device, apart from
            the leaves' `.grad`: bytes, text like "2GB", a share like "50%" of what autograd would
            hold, or "auto" for what is free. By default it grows as the root of the work.
        keep: Operators like `torch.ops.aten.mm`, modules, or classes of modules, whose results are
            never recomputed.
        block_size: Operators between stored states; 0 does nothing. A budget overrides any other.
        offload: Where stored states wait: "cpu" (the default), None, "disk", or a `Path`. Under a
            budget, an accelerator also sends saved tensors to the host, unless this is None.
        verify: Compares each recomputed tensor with the forward pass.
    """
    settings = settings_of({"block_size": block_size, "offload": offload, "verify": verify})
    budget, kept = parse_budget(memory_budget), parse_keep(keep)
    options: dict[str, Any] = {"memory_budget": memory_budget, "keep": kept.items()}
    options |= {"block_size": block_size, "offload": offload, "verify": verify}
    region = Rematerializing(settings, budget, kept, options)
    return region if target is None else region(target)


rematerialize.__module__ = "checkpointing"  # A model that has been pickled refers to it.


class Rematerializing:
    """What `rematerialize` returns. Each use of it is a region of its own."""

    def __init__(
        self, settings: Settings, budget: Wish, keep: Keep, options: dict[str, Any]
    ) -> None:
        self.options = options  # These are what `rematerialize` was given.
        self._settings, self._budget, self._keep = settings, budget, keep
        self._open: list[contextlib.AbstractContextManager[Report]] = []

    @outside_dynamo
    def __enter__(self) -> Report:
        settings = self._settings
        tier = open_tier(settings.offload)
        region = recording(
            self._budget, settings.block_size, self._keep, tier, verify=settings.verify
        )
        report = region.__enter__()
        self._open.append(region)
        return report

    @outside_dynamo
    def __exit__(self, *failure: Any) -> None:
        self._open.pop().__exit__(*failure)

    def __call__(self, target: Any) -> Any:
        if isinstance(target, nn.Module):
            return self._around_module(target)
        if not callable(target) or isinstance(target, type):
            raise TypeError(
                f"rematerialize takes a function or a module, not {target!r}. Its options have "
                "names, as in rematerialize(memory_budget='2GB')."
            )
        if any(runs_later(target) for runs_later in _RUNS_LATER):
            raise CheckpointError(
                "rematerialize cannot decorate a generator or a coroutine, whose body runs after "
                "the call has returned. Put `with rematerialize():` around the code that "
                "consumes it."
            )
        if inspect.ismethod(target) and isinstance(target.__self__, nn.Module):
            after_shallow_copies(target.__self__, _rebind)
            return _Method(target, self)

        @functools.wraps(target)
        def rematerialized(*args: Any, **kwargs: Any) -> Any:
            with self.another():
                return target(*args, **kwargs)

        _decorated.add(rematerialized)
        return rematerialized

    def another(self) -> "Rematerializing":
        """One with the same options, since calls may overlap on several threads."""
        return Rematerializing(self._settings, self._budget, self._keep, self.options)

    def _around_module(self, module: nn.Module) -> nn.Module:
        """Hooks would miss a direct call of `forward`, which PEFT makes."""
        if isinstance(module, (nn.ModuleList, nn.ModuleDict)):  # These are never called themselves.
            for child in module.children():
                self._around_module(child)
            return module
        for name in [name for name in ("forward", "training_step") if hasattr(module, name)]:
            method = getattr(module, name)
            if isinstance(method, _Method) or (inspect.isfunction(method) and method in _decorated):
                method = vars(method)["__wrapped__"]
            if self.options["block_size"] != 0:
                vars(module)[name] = self(method)
            elif name in vars(module):
                del vars(module)[name]
                if method != getattr(module, name, None):
                    vars(module)[name] = method
        return module


class _Method:
    """A module's method as a region. Unlike a closure, it is copied and pickled with its module."""

    def __init__(self, method: types.MethodType, region: Rematerializing) -> None:
        functools.update_wrapper(self, method, updated=())
        self.__wrapped__, self.__signature__ = method, inspect.signature(method)
        self.region = region

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or torch.compiler.is_exporting():
            return self.__wrapped__(*args, **kwargs)
        if torch.compiler.is_compiling():
            break_the_graph("rematerialize runs between graphs, so compile the layers inside it.")
        with self.region.another():
            return _call(self.__wrapped__, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        """`torch.export` reads the code. A `__func__` would lead Accelerate past the region."""
        if name == "__code__":
            return self.__wrapped__.__code__
        raise AttributeError(
            f"a rematerialized method has no {name}. For TorchScript, first undo that with "
            "rematerialize(module, block_size=0)."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        """A saved model names only the public function, so later releases can load it."""
        again = functools.partial(rematerialize, **self.region.options)
        return functools.partial.__call__, (again, self.__wrapped__)


def _rebind(original: nn.Module, shallow_copy: nn.Module) -> None:
    for name, item in list(vars(shallow_copy).items()):
        if isinstance(item, _Method) and item.__wrapped__.__self__ is original:
            own = types.MethodType(item.__wrapped__.__func__, shallow_copy)
            vars(shallow_copy)[name] = _Method(own, item.region)


def _call(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives `torch.compile` a frame to start from. It starts from none in `torch.nn`."""
    return method(*args, **kwargs)
