"""One call of a function, as a region of its own or as a loop of one step."""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch

from .._loop import scope
from .._loop.axis import Axis
from .._loop.loop import Settings
from .._loop.node import LoopNode
from .._region.loops import has_run_a_loop
from .._tape.region import open_region
from .._torch.compiler import only_inlined, outside_dynamo
from .._torch.modes import allows_saved_tensor_hooks, saved_tensor_hooks
from .._torch.objects import is_capturing_a_graph, is_transformed
from .._torch.traced_regions import checkpoint_in_graph
from .launch import launch, make_loop
from .sequences import Xs


class Checkpointed:
    """A function as a region. Unlike a closure, it is copied and pickled with its function."""

    def __init__(self, fn: Callable[..., Any], settings: Settings) -> None:
        functools.update_wrapper(self, fn)
        self.__wrapped__, self._settings = fn, settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return call_as_region(self.__wrapped__, args, kwargs, self._settings)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> Any:
        # As a decorator it has taken its function's name, so it is pickled by that name.
        name, found = vars(self).get("__qualname__", ""), sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (object.__new__, (type(self),), vars(self))


@only_inlined
def call_as_region(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
) -> Any:
    """Dynamo traces this only as a part of its caller, so after a graph break it runs eagerly."""
    if settings.block_size == 0 or not torch.is_grad_enabled():
        return fn(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return checkpoint_in_graph(fn, args, kwargs)
    return _call_eagerly(fn, args, kwargs, settings)


@outside_dynamo
@scope.untraceable("runs a checkpointed loop or region", runs_a_body=True)
def _call_eagerly(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], settings: Settings
) -> Any:
    if torch.compiler.is_exporting():
        return fn(*args, **kwargs)
    if _needs_a_node(fn, settings):
        return run_as_loop(fn, args, kwargs, settings)
    return _region_class()(fn, settings).run(args, kwargs)


def _needs_a_node(fn: Callable[..., Any], settings: Settings) -> bool:
    """Whether the call must run as a loop of one step, which is one autograd node.

    `torch.func` takes no saved-tensor hooks. In a loop's body, only a node also saves memory under
    `create_graph=True`. `rematerialize` replays a node as one operation. The loops also handle
    inference mode, tracing and graph capture, and they alone have a budget and a progress bar.
    """
    return (
        scope.current().log is not None
        or is_transformed()
        or open_region() is not None
        # An enclosing checkpoint's replay must make the call in the way that it was first made.
        or (has_run_a_loop(fn) and saved_tensor_hooks() is None)
        or not allows_saved_tensor_hooks()
        or torch.is_inference_mode_enabled()
        or torch.jit.is_tracing()
        or is_capturing_a_graph()
        or settings.memory_budget is not None
        or settings.progress
    )


@functools.cache
def _region_class() -> Any:
    from .._region.region import Region  # It uses private names of PyTorch's as it is imported.

    return Region


@outside_dynamo
def run_as_loop(
    fn: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    settings: Settings,
    node: type[LoopNode] = LoopNode,
) -> Any:
    """The arguments stay in the state, so that their updates in place keep their graph."""

    def step(arguments: Any, _: None) -> tuple[Any, None]:
        return (fn(*arguments[0], **arguments[1] or {}), arguments), None

    loop = make_loop(fn, step, Xs(), Axis(1), settings)
    return launch(loop, (args, kwargs or None), node=node)[0][0]
