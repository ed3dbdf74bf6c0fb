"""Saves and restores random generators, and tells cheaply whether one has been drawn from."""

import contextlib
import functools
import random
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._storage.streams import accelerator_in_use
from .._torch.graph import backward_id
from .._torch.objects import (
    after_initialisation,
    bytes_of,
    global_numpy_generator,
    global_python_generator,
    is_uninitialised,
    memory_at,
    raw_fields,
)
from .._torch.patches import watching_module_calls
from .savers import Saver

_MT19937_BYTES = 624 * 4 + 4
_NATIVE_RANDOM = random.Random.__mro__[1]


class _Saved(NamedTuple):
    mark: object
    state: Any


class GeneratorSaver(Saver):
    """Saves one generator. Its `mark` is cheap to take, and changes with every draw."""

    def __init__(
        self,
        mark: Callable[[], object],
        get: Callable[[], Any],
        put: Callable[[Any], object],
        nbytes: int,
    ) -> None:
        self.mark, self._get, self._put, self._nbytes = mark, get, put, nbytes
        self.baseline = self._last = _Saved(mark(), get())
        self._moved = False

    def renewed(self) -> "GeneratorSaver":
        """A saver of the same generator for another loop. It shares an unchanged snapshot."""
        other = object.__new__(GeneratorSaver)
        other.mark, other._get, other._put = self.mark, self._get, self._put
        other.baseline = other._last = self.save()
        other._nbytes, other._moved = self._nbytes, False
        return other

    @property
    def nbytes(self) -> int:
        return self._nbytes * self._moved

    def save(self, live: bool = False) -> _Saved:
        if (mark := self.mark()) != self._last.mark:
            self._last, self._moved = _Saved(mark, self._get()), True
        return self._last

    def load(self, saved: _Saved) -> None:
        if self.mark() != saved.mark:
            self._put(saved.state)


def generator_saver(generator: Any) -> GeneratorSaver | None:
    """A saver for a torch, Python or NumPy generator, or None for any other object."""
    if isinstance(generator, torch.Generator):
        return _torch_saver(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        fields = raw_fields(generator, _NATIVE_RANDOM)
        return GeneratorSaver(
            lambda: (fields.raw, vars(generator)["gauss_next"]),
            generator.getstate,
            generator.setstate,
            28_000,
        )
    # NumPy is no dependency: a program that has not imported it has none of its generators.
    if (numpy := sys.modules.get("numpy.random")) is None:
        return None
    if isinstance(generator, numpy.RandomState):
        return _legacy_saver(generator, None)
    bits = generator.bit_generator if isinstance(generator, numpy.Generator) else generator
    if isinstance(bits, numpy.BitGenerator):
        get = functools.partial(getattr, bits, "state")
        return GeneratorSaver(
            lambda: _frozen(get()), get, functools.partial(setattr, bits, "state"), 1000
        )
    return None


def host_generators() -> list[GeneratorSaver]:
    """The global generators of Python and of NumPy."""
    savers = [_global_saver(global_python_generator()).renewed()]
    # Importing `numpy.random` seeds it, so a body must not be the first to do so.
    if (numpy := sys.modules.get("numpy")) is not None:
        bits = numpy.random.get_bit_generator()
        savers.append(_global_saver(global_numpy_generator(numpy), bits).renewed())
    return savers


@functools.lru_cache(4)
def _global_saver(generator: Any, bits: Any = None) -> GeneratorSaver:
    saver = generator_saver(generator) if bits is None else _legacy_saver(generator, bits)
    assert saver is not None
    return saver


def default_generators() -> list[GeneratorSaver]:
    """The default generators of torch on every device in use, and the `host_generators`."""
    return [
        _global_saver(torch.default_generator).renewed(),
        *host_generators(),
        *device_generators(),
    ]


def device_generators(*, rewound: bool = False) -> list[GeneratorSaver]:
    """Those of the accelerator, if it is initialised. `rewound` ones start as they were seeded."""
    if (accelerator := accelerator_in_use()) is None:
        return []
    from .._torch.foreign_patches import pointer_calls

    # A backend may fill a state through its pointer, which must not pass for a write by the body.
    backend, hidden, savers = torch.get_device_module(accelerator), pointer_calls.silenced(), []
    for index in range(torch.accelerator.device_count()):
        device = torch.device(accelerator.type, index)
        get = functools.partial(hidden(backend.get_rng_state), device)
        put = functools.partial(hidden(backend.set_rng_state), device=device)
        savers.append(saver := _torch_saver(get, put))
        if rewound:
            now, generator = saver.save(), torch.Generator(device)
            put(generator.manual_seed(generator.set_state(get()).initial_seed()).get_state())
            saver.baseline = saver.save()
            saver.load(now)
    return savers


class _Thread(threading.local):
    lock: Any = None


_locks: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_locks_lock, _thread = threading.Lock(), _Thread()


def generator_lock() -> Any:
    """A lock for the running backward. Its threads, one for each device, share the generators."""
    if _thread.lock is not None or backward_id() < 0:
        return _thread.lock or threading.RLock()
    with _locks_lock:
        return _locks.setdefault(backward_id(), threading.RLock())


@contextlib.contextmanager
def sharing_the_generator_lock() -> Iterator[None]:
    """A backward that this thread starts has an id of its own, but must take the same lock."""
    outer, _thread.lock = _thread.lock, generator_lock()
    try:
        yield
    finally:
        _thread.lock = outer


def _torch_saver(get: Callable[[], Tensor], put: Callable[[Tensor], object]) -> GeneratorSaver:
    return GeneratorSaver(lambda: bytes_of(get()), get, put, 2 * get().numel())


def _legacy_saver(generator: Any, bits: Any) -> GeneratorSaver:
    """A saver for NumPy's `RandomState`, whose `get_state` takes over 100 µs.

    The mark is its raw memory, which holds any spare normal sample, and that of its `bits`.
    """
    get = functools.partial(generator.get_state, legacy=False)
    if type(bits).__name__ != "MT19937":
        return GeneratorSaver(lambda: _frozen(get()), get, generator.set_state, 6000)
    twister = memory_at(bits.ctypes.state_address, _MT19937_BYTES)
    twister.owner, fields = bits, raw_fields(generator, sys.modules["numpy.random"].RandomState)
    return GeneratorSaver(lambda: (twister.raw, fields.raw), get, generator.set_state, 6000)


def _frozen(state: Any) -> object:
    if isinstance(state, dict):
        return tuple(_frozen(value) for value in state.values())
    return state.tobytes() if hasattr(state, "tobytes") else state


class ConditionDraws:
    """The draws that `cond_fn` or a lazy iterable makes between steps, which no replay calls.

    A generator's state is kept only if `cond_fn` has drawn from it and a step then does so too.
    """

    def __init__(self, savers: list[GeneratorSaver]) -> None:
        self.steps: list[int] = []  # The steps before which a replay must call `restore`.
        self._before: dict[int, list[tuple[GeneratorSaver, _Saved]]] = {}
        self.nbytes = 0
        self._savers = savers
        self._ahead: dict[GeneratorSaver, _Saved] = {}  # The states after `cond_fn`'s latest draws.

    def evaluate(self, condition: Callable[[], bool]) -> bool:
        """Calls `condition`, and notes which generators it draws from."""
        marks = [saver.mark() for saver in self._savers]
        answer = condition()
        for saver, mark in zip(self._savers, marks):
            if saver.mark() != mark:
                self._ahead[saver] = saver.save()
        return answer

    def after_step(self, step: int) -> None:
        for saver, saved in list(self._ahead.items()):
            if saver.mark() != saved.mark:
                self._before.setdefault(step, []).append((saver, self._ahead.pop(saver)))
                self.nbytes += saver.nbytes
        if step in self._before:
            self.steps.append(step)

    def restore(self, step: int) -> None:
        """Puts the generators where `cond_fn` left them before that step."""
        for saver, saved in self._before[step]:
            saver.load(saved)


class InitialisationDraws:
    """The random numbers that lazy modules have drawn for their weights, which a replay skips."""

    def __init__(self, generators: list[GeneratorSaver]) -> None:
        # By the module's id: the generators' marks before it drew, and their snapshots after.
        self._draws: dict[int, tuple[list[object], list[Any]]] = {}
        self._generators = generators

    def defer(self, module: nn.Module, meet: Callable[[nn.Module], None]) -> bool:
        """If `module` is about to make its weights, returns True and calls `meet` once it has."""
        if not is_uninitialised(module):
            return False
        marks = [generator.mark() for generator in self._generators]

        def initialised() -> None:
            self._draws[id(module)] = marks, [generator.save() for generator in self._generators]
            meet(module)

        after_initialisation(module, initialised)
        return True

    def repeating(self) -> contextlib.AbstractContextManager[None]:
        return watching_module_calls(self.repeat) if self._draws else contextlib.nullcontext()

    def repeat(self, module: nn.Module) -> None:
        """Moves the generators on, if the replay is at the call that initialised `module`."""
        if id(module) not in self._draws:
            return
        marks, after = self._draws[id(module)]
        if all(generator.mark() == mark for generator, mark in zip(self._generators, marks)):
            for generator, snapshot in zip(self._generators, after):
                generator.load(snapshot)
