"""Loops inside a region. A loop's node holds its states and inputs, which no pack hook sees."""

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from .._torch import modes
from .._tree.objects import is_library


class Packer:
    """The owner of a region's pack hook."""

    has_loop = is_suspended = False


@contextlib.contextmanager
def outside_the_region() -> Iterator[None]:
    """A loop drops and replays its own graphs, so its steps run without the region's hooks."""
    hooks = modes.saved_tensor_hooks()
    if not isinstance(packer := getattr(hooks and hooks[0], "__self__", None), Packer):
        yield
        return
    try:
        packer.has_loop = packer.is_suspended = True
        with modes.without_top_saved_tensor_hooks(), outside_the_region():
            yield
    finally:
        packer.is_suspended = False


_with_loops: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_loop_in(fn: Callable[..., Any]) -> None:
    with contextlib.suppress(TypeError):  # It takes no weak reference.
        _with_loops[id(_source(fn))] = _source(fn)


def has_run_a_loop(fn: Callable[..., Any]) -> bool:
    """If so, its later calls are made one node each, which drops the loop's node with the rest."""
    return bool(_with_loops) and id(_source(fn)) in _with_loops


def _source(fn: Any) -> Any:
    """The user's code, which other layers share, or else the object that is called."""
    fn = getattr(fn, "func", fn)
    is_users = hasattr(fn, "__code__") and not is_library(fn.__module__)
    return fn.__code__ if is_users else getattr(fn, "__self__", fn)
