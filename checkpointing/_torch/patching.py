"""Patches of PyTorch that stay installed only while a thread needs them."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any


class _Listeners(threading.local):
    callbacks: tuple[Callable[..., Any], ...] = ()


class Undo(list[tuple[Callable[..., Any], tuple[Any, ...]]]):
    """The calls that remove a patch. Each region makes several, so an `ExitStack` is too slow."""

    def callback(self, function: Callable[..., Any], *args: Any) -> None:
        self.append((function, args))

    def close(self) -> None:
        while self:
            function, args = self.pop()
            function(*args)


class Patch:
    """A change to PyTorch that stays installed while any thread listens to it.

    `install` makes the change, and puts what undoes it on the stack that it is given.
    """

    def __init__(self, install: Callable[[Undo], None], module: str = "torch") -> None:
        self.thread = _Listeners()
        self.module = module  # It can be installed once the program has imported this.
        self._install, self._undo = install, Undo()
        # The lock is reentrant, because the cycle collector can release a user while it is held.
        self._lock = threading.RLock()
        self._users: set[object] = set()

    def acquire(self, user: object) -> None:
        with self._lock:
            is_first = not self._users
            self._users.add(user)
            if is_first:
                self._install(self._undo)

    def release(self, user: object) -> None:
        with self._lock:
            self._users.discard(user)
            if not self._users:
                self._undo.close()

    def listen(self, callback: Callable[..., Any]) -> None:
        listen([(self, callback)])

    def stop_listening(self, callback: Callable[..., Any]) -> None:
        stop_listening([(self, callback)])

    @contextlib.contextmanager
    def silenced(self) -> Iterator[None]:
        """Hides this thread's calls from its listeners."""
        outer, self.thread.callbacks = self.thread.callbacks, ()
        try:
            yield
        finally:
            self.thread.callbacks = outer

    @contextlib.contextmanager
    def listening(self, callback: Callable[..., Any]) -> Iterator[None]:
        outer, user = self.thread.callbacks, object()
        try:
            self.acquire(user)
            self.thread.callbacks = (*outer, callback)
            yield
        finally:
            self.thread.callbacks = outer
            self.release(user)


Listener = tuple[Patch, Callable[..., Any]]


def listen(listeners: Iterable[Listener]) -> None:
    for patch, callback in listeners:
        patch.acquire(callback)
        patch.thread.callbacks += (callback,)


def stop_listening(listeners: Iterable[Listener]) -> None:
    """It does no harm to call this again, or after `listen` was interrupted."""
    for patch, callback in listeners:
        thread = patch.thread
        if (callbacks := thread.callbacks) == (callback,):
            thread.callbacks = ()
        else:
            thread.callbacks = tuple(other for other in callbacks if other is not callback)
        patch.release(callback)


def replace(undo: Undo, owner: Any, name: str, old: Any, new: Any) -> None:
    undo.append((setattr, (owner, name, old)))
    setattr(owner, name, new)


def override(undo: Undo, owner: type, name: str, new: Any) -> None:
    """Hides an attribute that `owner` inherits."""
    undo.append((_remove, (owner, name, new)))
    setattr(owner, name, new)


def _remove(owner: type, name: str, new: Any) -> None:
    if owner.__dict__.get(name) is new:
        delattr(owner, name)
