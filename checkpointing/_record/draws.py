"""Lets a random operator draw the same numbers again."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._replay.generators import turn_at_the_generators
from .._torch.objects import native_call, schema_of
from .operators import Operator

_CPU = torch.device("cpu")


class RandomState(NamedTuple):
    """The state of the generator that an operator was about to draw from."""

    device: torch.device
    state: Tensor
    # With an accelerator's default generator: the CPU's state, since a kernel may fall back to it.
    host_state: Tensor | None = None

    @classmethod
    def before(
        cls, operator: Operator, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> "RandomState":
        if (generator := operator.argument("generator", args, kwargs)) is not None:
            return cls(generator.device, generator.get_state())
        devices = (argument.device for argument in args if isinstance(argument, Tensor))
        device = torch.device(kwargs.get("device") or next(devices, "cpu"))
        if device.type in ("cpu", "meta"):
            return cls(_CPU, torch.get_rng_state())
        return cls(device, _get_state(device), torch.get_rng_state())

    def repeat(self, operator: Operator, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Calls `operator`. It leaves shared generators alone if it can be given one of its own."""
        if self.host_state is None and (call := _taking_a_generator(operator.op)) is not None:
            generator = torch.Generator(self.device).set_state(self.state)
            if (position := operator.positions.get("generator", len(args))) < len(args):
                return call(*args[:position], generator, *args[position + 1 :], **kwargs)
            return call(*args, **{**kwargs, "generator": generator})
        with contextlib.ExitStack() as stack:
            stack.enter_context(turn_at_the_generators())
            for device, state in ((self.device, self.state), (_CPU, self.host_state)):
                if state is not None:
                    stack.callback(_set_state, device, _get_state(device))
                    _set_state(device, state)
            return operator.call(*args, **kwargs)


@functools.cache
def _taking_a_generator(op: Any) -> Any:
    """`op`, or the overload of it that differs only by taking a generator. None if it has none."""

    def signature(overload: Any) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in schema_of(overload).arguments]

    def without_generator(overload: Any) -> list[tuple[str, str]]:
        return [argument for argument in signature(overload) if argument[0] != "generator"]

    family = op.overloadpacket
    for other in (op, *(getattr(family, name) for name in family.overloads())):
        if signature(other) != without_generator(other) == without_generator(op):
            return native_call(other)
    return None


def _get_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
