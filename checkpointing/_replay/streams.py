"""Random streams: saving and restoring them, and telling cheaply whether one has moved."""

import ctypes
import functools
import random
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._internals.objects import global_python_generator, raw_state

_MT19937_BYTES = 624 * 4 + 4


class _Saved(NamedTuple):
    mark: object
    state: Any


class Stream:
    """A generator. Its `mark` is cheap to take and changes with every draw."""

    def __init__(
        self,
        mark: Callable[[], object],
        get: Callable[[], Any],
        put: Callable[[Any], object],
        nbytes: int,
    ) -> None:
        self.mark, self._get, self._put, self._nbytes = mark, get, put, nbytes
        self._last = _Saved(mark(), get())
        self._moved = False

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


def stream_of(generator: Any) -> Stream | None:
    """The stream of a torch, Python or NumPy generator; None for anything else."""
    if isinstance(generator, torch.Generator):
        return _torch_stream(generator.get_state, generator.set_state)
    if isinstance(generator, random.Random) and not isinstance(generator, random.SystemRandom):
        return Stream(
            lambda: (raw_state(generator), generator.gauss_next),  # type: ignore[attr-defined]
            generator.getstate,
            generator.setstate,
            28_000,
        )
    # NumPy is no dependency: a program that has not imported it has none of its generators.
    if (numpy := sys.modules.get("numpy.random")) is None:
        return None
    if isinstance(generator, numpy.RandomState):
        return _legacy_stream(generator, None)
    bits = generator.bit_generator if isinstance(generator, numpy.Generator) else generator
    if isinstance(bits, numpy.BitGenerator):
        get = functools.partial(getattr, bits, "state")
        return Stream(lambda: _frozen(get()), get, functools.partial(setattr, bits, "state"), 1000)
    return None


def host_streams() -> list[Stream]:
    """The global generators of Python and of NumPy."""
    streams = [stream_of(global_python_generator())]
    # Importing `numpy.random` seeds it, so a body must not be the first to do so.
    if (numpy := sys.modules.get("numpy")) is not None:
        streams.append(_legacy_stream(numpy.random, numpy.random.get_bit_generator()))
    return [stream for stream in streams if stream is not None]


def global_streams() -> list[Stream]:
    """The default generators of torch on every device in use, and the `host_streams`."""
    streams = [stream_of(torch.default_generator), *host_streams()]
    if (accelerator := torch.accelerator.current_accelerator()) is not None:
        backend = torch.get_device_module(accelerator)
        if getattr(backend, "is_initialized", backend.is_available)():
            for index in range(torch.accelerator.device_count()):
                device = torch.device(accelerator.type, index)
                get = functools.partial(backend.get_rng_state, device)
                streams.append(
                    _torch_stream(get, functools.partial(backend.set_rng_state, device=device))
                )
    return [stream for stream in streams if stream is not None]


def _torch_stream(get: Callable[[], Tensor], put: Callable[[Tensor], object]) -> Stream:
    def mark() -> bytes:
        state = get()
        return ctypes.string_at(state.data_ptr(), state.numel())

    return Stream(mark, get, put, 2 * get().numel())


def _legacy_stream(generator: Any, bits: Any) -> Stream:
    """`RandomState`, whose `get_state` takes over 100 µs, and which may hold a spare normal."""
    get = functools.partial(generator.get_state, legacy=False)
    quick = type(bits).__name__ == "MT19937"
    spareless: dict[bytes, object] = {}  # the twister when last seen without a spare, and its mark

    def mark() -> object:
        raw = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES) if quick else b""
        if raw in spareless:
            return spareless[raw]
        state = get()
        spareless.clear()
        if quick and not state["has_gauss"]:
            spareless[raw] = _frozen(state)
        return _frozen(state)

    def put(state: Any) -> None:
        spareless.clear()
        generator.set_state(state)

    return Stream(mark, get, put, 6000)


def _frozen(state: Any) -> object:
    if isinstance(state, dict):
        return tuple(_frozen(value) for value in state.values())
    return state.tobytes() if hasattr(state, "tobytes") else state


class Jumps:
    """The draws that `cond_fn` makes between steps, for a replay that does not call it.

    A stream's state is kept only before a step that draws from a stream that `cond_fn` has moved.
    """

    def __init__(self, streams: list[Stream]) -> None:
        self.before: dict[int, list[tuple[Stream, _Saved]]] = {}
        self.nbytes = 0
        self._streams = streams
        self._ahead: dict[Stream, _Saved] = {}  # where a replay would have fallen behind

    def ask(self, condition: Callable[[], bool]) -> bool:
        marks = [stream.mark() for stream in self._streams]
        answer = condition()
        for stream, mark in zip(self._streams, marks):
            if stream.mark() != mark:
                self._ahead[stream] = stream.save()
        return answer

    def stepped(self, step: int) -> None:
        for stream, saved in list(self._ahead.items()):
            if stream.mark() != saved.mark:
                self.before.setdefault(step, []).append((stream, self._ahead.pop(stream)))
                self.nbytes += stream.nbytes
