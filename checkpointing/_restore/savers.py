"""Saves and restores the things that a body can change as a side effect."""

import contextlib
import copy
import operator
import types
from collections.abc import Iterable, Iterator
from typing import Any

from .._errors import CheckpointError
from .._tensors import nbytes
from .._tree import flatten


class Saver:
    """Takes snapshots of one thing outside the state, such as a generator or a buffer."""

    baseline: Any = None  # The snapshot from when the saver was made, before any step changed it.

    @property
    def nbytes(self) -> int:
        """What one more `save` is expected to hold."""
        return 0

    def save(self, live: bool = False) -> Any:
        """A snapshot of the present.

        A `live` snapshot is of the caller's own state, and is loaded again as soon as a replay
        ends. It is complete, since it is not kept for long.
        """
        raise NotImplementedError

    def load(self, saved: Any) -> None:
        raise NotImplementedError

    def settle(self) -> None:
        """The first steps that it has seen are over."""

    def finish(self) -> bool:
        """The forward pass is over. Returns whether replays have any use for this saver."""
        return True


@contextlib.contextmanager
def fork(savers: Iterable[Saver]) -> Iterator[None]:
    """On exit, restores everything that `savers` cover to what it was on entry."""
    snapshots = [(saver, saver.save(live=True)) for saver in savers]
    try:
        yield
    finally:
        for saver, snapshot in snapshots:
            saver.load(snapshot)


class StateDictSaver(Saver):
    """Saves anything that has `state_dict` and `load_state_dict`."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._nbytes = owner, 0
        self.baseline = self.save()

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def save(self, live: bool = False) -> Any:
        state = self._owner.state_dict()
        if any(tensor.grad_fn is not None for tensor in flatten(state).tensors):
            raise CheckpointError(
                f"the state_dict of {type(self._owner).__name__} holds tensors with a graph, so a "
                "replay cannot restore it. Carry that state_dict in the loop's state in place of "
                "the object, and load it at the start of each step."
            )
        saved = copy.deepcopy(state)
        self._nbytes = nbytes(flatten(saved).tensors)
        return saved

    def load(self, saved: Any) -> None:
        # A copy, since the owner may adopt what it is given and then update it.
        self._owner.load_state_dict(copy.deepcopy(saved))


class ContentsSaver(Saver):
    """Undoes what a replay does to a list, dict, set, deque or closure cell. It stores nothing."""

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
