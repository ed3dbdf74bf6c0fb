"""Operators that a kernel calls as they are: custom ones, fused layers, and random draws.

Each is hidden behind one operator of our own, so the compiler needs to know nothing of it. Those of
the forward pass hand a token from one to the next. That keeps them in eager's order, and so they
draw eager's random numbers.
"""

import ast
import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._operators import flat_results
from .._storage import duplicate
from .._storage.layout import Layout
from .specs import Ref, TensorSpec, conform, map_nested


class Opaque(NamedTuple):
    """One call of an operator. Its arguments have `Ref(i)` in place of its i-th tensor."""

    op: Any
    arguments: tuple[Any, dict[str, Any]]
    layouts: list[Layout]  # Strides decide where random numbers land.
    written: list[int]
    results: list[int]  # The places of the new tensors among its results.
    specs: list[TensorSpec]  # Those of the new tensors, and then of the written ones.
    grad_mode: bool  # A fused recurrent layer makes its workspace only with grad enabled.

    def call(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        args, kwargs = map_nested(
            lambda a: inputs[a.number] if type(a) is Ref else a, self.arguments
        )
        with torch.set_grad_enabled(self.grad_mode):
            results = flat_results(self.op(*args, **kwargs))
        return [results[place] for place in self.results] + [inputs[i] for i in self.written]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Like `call`, with the layouts of the trace on both sides, and no input written to."""
        inputs = [
            tensor.detach()
            if tensor.stride() == layout.strides and index not in self.written
            else layout.copy(tensor.detach(), layout.device)
            for index, (tensor, layout) in enumerate(zip(inputs, self.layouts))
        ]
        results = self.call(inputs)
        for tensor, spec in zip(results, self.specs):
            if tensor is None or (tensor.shape, tensor.dtype) != (spec.shape, spec.dtype):
                raise CheckpointError(
                    f"{self.op.name()} returned a tensor of another shape or type than in the step "
                    "that was compiled. Pad its result to one shape, or use compile=False."
                )
        return list(map(conform, results, self.specs))


class _Thread(threading.local):
    calls: Sequence[Opaque] = ()
    remembered: list[list[Tensor]] | None = None
    position = 0


_thread = _Thread()


@contextlib.contextmanager
def calling(calls: Sequence[Opaque]) -> Iterator[None]:
    """Gives the kernels that this thread runs their loop's own operators and arguments."""
    outer, _thread.calls = _thread.calls, calls
    try:
        yield
    finally:
        _thread.calls = outer


@contextlib.contextmanager
def only_once() -> Iterator[Callable[[], None]]:
    """For running one graph several times. After a call of what it yields, ordered calls repeat
    their earlier results, so nothing is drawn twice.
    """

    def rewind() -> None:
        _thread.position = 0

    _thread.remembered, _thread.position = [], 0
    try:
        yield rewind
    finally:
        _thread.remembered = None


def traced_call(
    number: int, specs: str, written: list[int], token: Tensor | None, inputs: list[Tensor]
) -> list[Tensor]:
    """What a trace holds in place of the opaque call with that number."""
    results = OPERATOR(inputs, token, number, specs)
    targets = [*(inputs[index] for index in written), *([] if token is None else [token])]
    first = len(results) - len(targets)
    for target, values in zip(targets, results[first:]):
        target.copy_(values)
    return results[:first]


def as_text(specs: Sequence[TensorSpec]) -> str:
    """The specs as an argument of an operator, which also makes them part of Inductor's key."""
    return repr([(s.shape, s.stride, str(s.dtype).partition(".")[2], str(s.device)) for s in specs])


def call_batched(inputs: list[Tensor], token: None, number: int, specs: str) -> list[Tensor]:
    """Stands for the operator in a backward under `vmap`, which has no rule for it."""
    return _thread.calls[number].call(inputs)


def _run(inputs: list[Tensor], token: Tensor | None, number: int, specs: str) -> list[Tensor]:
    opaque, remembered = _thread.calls[number], _thread.remembered
    if token is None:
        return opaque.run(inputs)
    if remembered is None:
        return [*opaque.run(inputs), token.clone()]
    if _thread.position == len(remembered):
        remembered.append(opaque.run(inputs))
    _thread.position += 1
    return [*map(duplicate, remembered[_thread.position - 1]), token.clone()]


def _shapes(inputs: list[Tensor], token: Tensor | None, number: int, specs: str) -> list[Tensor]:
    results = [
        torch.empty_strided(shape, stride, dtype=getattr(torch, dtype), device=device)
        for shape, stride, dtype, device in ast.literal_eval(specs)
    ]
    return results if token is None else [*results, token.clone()]


_library = torch.library.Library("checkpointing", "FRAGMENT")
_library.define("_opaque(Tensor[] inputs, Tensor? token, int number, str specs) -> Tensor[]")
_library.impl("_opaque", _run, "CompositeExplicitAutograd")
torch.library.register_fake("checkpointing::_opaque", _shapes, lib=_library)
OPERATOR = torch.ops.checkpointing._opaque.default
