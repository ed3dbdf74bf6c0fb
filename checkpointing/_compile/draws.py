"""Random numbers that depend on no tensor's values. Eager operators draw them ahead of a kernel."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .specs import Call, Ref, TensorSpec, aten


class Draw(NamedTuple):
    ref: Ref
    spec: TensorSpec
    make: Callable[[], Tensor]


def can_draw_ahead(op: Any, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether the operator takes no more from its `tensors` than the shape of the first."""
    name = op.overloadpacket.__name__
    by_shape = name.endswith(("_", "_like")) or op in (
        aten.bernoulli.p,
        aten.native_dropout.default,
    )
    return len(tensors) <= by_shape and "out" not in kwargs


def drawn_ahead(
    call: Call, noise: Ref, like: list[TensorSpec], numbers: Tensor
) -> tuple[Draw, Call]:
    """The draw of `numbers`, and what replaces `call` in the trace. `like` are its tensors'."""
    op, args = call.op, call.args
    make = functools.partial(_draw, op, like, args[len(like) :], call.kwargs)
    draw = Draw(noise, TensorSpec.of(torch.empty_like(numbers)), make)
    if op is aten.native_dropout.default:
        return draw, Call(dropout, (args[0], noise, args[1]), {}, call.results)
    if op.overloadpacket.__name__.endswith("_"):
        return draw, Call(aten.copy_.default, (args[0], noise), {}, call.results)
    return draw, Call(aten.clone.default, (noise,), {}, call.results)


def dropout(tensor: Tensor, mask: Tensor, rate: float) -> tuple[Tensor, Tensor]:
    return tensor * mask * (0.0 if rate == 1 else 1 / (1 - rate)), mask


def _draw(op: Any, like: list[TensorSpec], args: Any, kwargs: Any) -> Tensor:
    result = op(*(spec.empty() for spec in like), *args, **kwargs)
    return result[-1] if isinstance(result, tuple) else result
