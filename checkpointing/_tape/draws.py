"""Lets a random operator draw the same numbers again."""

import contextlib
import functools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._operators import Operator, describe, flat_results
from .._restore.generators import generator_lock
from .._torch.objects import schema_of
from .usage import Usage

_CPU = torch.device("cpu")

State = Tensor | torch.Generator  # A copy of a CPU's generator is half the size of its state.


class Draw(NamedTuple):
    """A random operator, with the state of the generator that it was about to draw from."""

    operator: Operator
    device: torch.device
    state: State
    # With an accelerator's default generator: the CPU's state, since a kernel may fall back to it.
    host_state: State | None = None

    @property
    def share_of_cost(self) -> float:
        return 1.0

    @classmethod
    def before(cls, operator: Operator, arguments: Sequence[Any]) -> "Draw":
        if (generator := operator.argument("generator", arguments, {})) is not None:
            is_cpu = generator.device.type == "cpu"
            state = generator.clone_state() if is_cpu else generator.get_state()
            return cls(operator, generator.device, state)
        devices = (argument.device for argument in arguments if isinstance(argument, Tensor))
        device = torch.device(operator.argument("device", arguments, {}) or next(devices, _CPU))
        if device.type in ("cpu", "meta"):
            return cls(operator, _CPU, _get_state(_CPU))
        device = _with_index(device)
        return cls(operator, device, _get_state(device), _get_state(_CPU))

    def __call__(self, arguments: list[Any]) -> list[Any]:
        """Calls the operator. It leaves shared generators alone if it can be given its own."""
        if self.host_state is None and (variant := _taking_a_generator(self.operator.op)):
            named = dict(zip(self.operator.names, arguments))
            named["generator"] = torch.Generator(self.device).set_state(_as_tensor(self.state))
            return flat_results(variant.call_in_order([named[name] for name in variant.names]))
        states = {self.device: self.state}
        with generators_at(
            states if self.host_state is None else {**states, _CPU: self.host_state}
        ):
            return flat_results(self.operator.call_in_order(arguments))


def states_on(devices: Iterable[torch.device]) -> dict[torch.device, State]:
    """The states of their default generators, and of the CPU's."""
    others = (device for device in devices if device.type not in ("cpu", "meta"))
    return {device: _get_state(device) for device in (_CPU, *map(_with_index, others))}


def those_that_have_moved(states: Mapping[torch.device, State]) -> dict[torch.device, State]:
    return {
        device: state
        for device, state in states.items()
        if not torch.equal(_as_tensor(state), _as_tensor(_get_state(device)))
    }


@contextlib.contextmanager
def generators_at(states: Mapping[torch.device, State]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if states:
            stack.enter_context(generator_lock())
        for device, state in states.items():
            stack.callback(_set_state, device, _get_state(device))
            _set_state(device, state)
        yield


class Mask:
    """The outcome of `bernoulli_` on a CPU, at one bit an element.

    A CPU draws one number at a time, so dropout can be half of a forward pass. Unpacking the bits
    is many times quicker.
    """

    share_of_cost = 0.1

    def __init__(self, mask: Tensor, usage: Usage) -> None:
        self._usage, self._nbytes = usage, 0
        # The product gathers the low bits of a word's eight bytes in its top byte.
        words = _in_memory_order(mask).ne(0).view(torch.int64)
        self._bits = words.mul_(0x0102040810204080).bitwise_right_shift_(56).to(torch.uint8)
        self._nbytes = self._bits.nbytes
        usage.masks += self._nbytes
        usage.counts.count(self._bits)

    @staticmethod
    def can_stand_for(draw: Draw, result: Tensor) -> bool:
        return (
            draw.operator.name == "bernoulli_"
            and result.is_cpu
            and result.is_floating_point()
            and result.numel() % 8 == 0
            and 0 < result.nbytes == result.untyped_storage().nbytes()
            and not result.is_neg()
            and sys.byteorder == "little"
        )

    def __call__(self, arguments: list[Any]) -> list[Any]:
        target = arguments[0]
        rows = _in_memory_order(target).view(-1, 8)
        torch.index_select(_bits_of_each_byte(target.dtype), 0, self._bits.int(), out=rows)
        return [target]

    def __del__(self) -> None:
        self._usage.masks -= self._nbytes


def _in_memory_order(dense: Tensor) -> Tensor:
    return dense.detach().as_strided((dense.numel(),), (1,))


@functools.cache
def _bits_of_each_byte(dtype: torch.dtype) -> Tensor:
    return (torch.arange(256, device=_CPU)[:, None] >> torch.arange(8, device=_CPU) & 1).to(dtype)


@functools.cache
def _taking_a_generator(op: Any) -> Operator | None:
    """`op`, or the overload of it that differs only by taking a generator. None if it has none."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema_of(overload).arguments]

    def without_generator(overload: Any) -> list[tuple[str, str]]:
        return [argument for argument in signature(overload) if argument[0] != "generator"]

    family = op.overloadpacket
    for other in (op, *(getattr(family, name) for name in family.overloads())):
        if signature(other) != without_generator(other) == without_generator(op):
            return describe(other)
    return None


def _with_index(device: torch.device) -> torch.device:
    if device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def _get_state(device: torch.device) -> State:
    if device.type == "cpu":
        return torch.default_generator.clone_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: State) -> None:
    if device.type == "cpu":
        torch.set_rng_state(_as_tensor(state))
    else:
        torch.get_device_module(device).set_rng_state(state, device)


def _as_tensor(state: State) -> Tensor:
    return state if isinstance(state, Tensor) else state.get_state()
