"""Saves and restores the things that a body can change as a side effect."""

import contextlib
import contextvars
import copy
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from torch import Tensor

from .._tensors import nbytes
from .._torch.modes import parametrization_cache, set_parametrization_cache
from .._tree import flatten


class Saver(Protocol):
    """Takes snapshots of one thing outside the state, such as a generator or a buffer."""

    @property
    def nbytes(self) -> int:
        """What one more `save` is expected to hold."""

    def save(self, live: bool = False) -> Any:
        """A snapshot of the present.

        A `live` snapshot is of the caller's own state, and is loaded again as soon as a replay
        ends. It is complete, since it is not kept for long.
        """

    def load(self, saved: Any) -> None: ...


@contextlib.contextmanager
def fork(savers: Iterable[Saver]) -> Iterator[None]:
    """On exit, restores everything that `savers` cover to what it was on entry."""
    snapshots = [(saver, saver.save(live=True)) for saver in savers]
    try:
        yield
    finally:
        for saver, snapshot in snapshots:
            saver.load(snapshot)


class StateDictSaver:
    """Saves anything that has `state_dict` and `load_state_dict`."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        self.nbytes = 0

    def save(self, live: bool = False) -> Any:
        saved = copy.deepcopy(self._owner.state_dict())
        self.nbytes = nbytes(flatten(saved).tensors)
        return saved

    def load(self, saved: Any) -> None:
        # A copy, since the owner may adopt what it is given and then update it.
        self._owner.load_state_dict(copy.deepcopy(saved))


class ContentsSaver:
    """Undoes what a replay does to a list, dict, set, deque or closure cell. It stores nothing."""

    nbytes = 0

    def __init__(self, container: Any) -> None:
        self._container = container

    def save(self, live: bool = False) -> Any:
        if isinstance(self._container, types.CellType):
            return self._container.cell_contents
        return dict(self._container) if isinstance(self._container, dict) else list(self._container)

    def load(self, saved: Any) -> None:
        container = self._container
        if isinstance(container, types.CellType):
            container.cell_contents = saved
        elif len(saved) != len(container) or not _same_contents(saved, container):
            container.clear()
            (container.update if isinstance(container, (dict, set)) else container.extend)(saved)


def _same_contents(one: Any, other: Any) -> bool:
    pairs = (one.values(), other.values()) if isinstance(one, dict) else (one, other)
    return all(map(operator.is_, *pairs))


class ContextSaver:
    """Saves the context variables. A replay runs in `context`, which leaves the caller's alone."""

    nbytes = 0

    def __init__(self) -> None:
        self.context: contextvars.Context | None = None

    def save(self, live: bool = False) -> contextvars.Context | None:
        if live:
            return self.context
        return contextvars.copy_context() if self.context is None else self.context.copy()

    def load(self, saved: contextvars.Context | None) -> None:
        self.context = None if saved is None else saved.copy()


class ParametrizationSaver:
    """Saves which weights `parametrize.cached()` holds.

    A replay may compute a weight again, but later steps must get the forward pass's tensor, since
    that is an input of the loop's node. So a snapshot has only the keys, and `tensors` the values.
    """

    nbytes = 0

    def __init__(self) -> None:
        self.tensors: dict[Any, Tensor] = {}

    def finish(self) -> None:
        self.tensors = dict(parametrization_cache()[1])

    def save(self, live: bool = False) -> tuple[int, Any]:
        depth, cache = parametrization_cache()
        return depth, cache if live else tuple(cache)

    def load(self, saved: tuple[int, Any]) -> None:
        depth, cache = saved
        if isinstance(cache, tuple):
            cache = {key: self.tensors[key] for key in cache if key in self.tensors}
        set_parametrization_cache(depth, cache)
