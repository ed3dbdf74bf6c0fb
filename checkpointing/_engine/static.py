"""`static=True`: steps that the caller promises are all alike, and so need no graph to advance."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._replay import scope
from .._torch.patches import watching_gradients, watching_module_calls
from .._tree import Structure, flatten
from .axis import Axis
from .block import Block

# The first steps differ from the rest, while `requires_grad` spreads through the state.
FIRST_STEPS = 3

# In eval mode and without grad, these modules take a fast path that gives other results.
_HAVE_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

BROKEN_PROMISE = (
    "static=True promises that every step uses the same tensors in the same way as the first "
    "steps. If this loop's steps differ, leave static=True out."
)


class StaticBlock(Block):
    """Builds graphs until a step leaves `requires_grad` as it found it, and then advances without.

    A body that needs grad mode keeps its graphs, as it would by default. That is a body that takes
    a gradient, adds a surrogate loss, or calls a module with a fast path for inference.
    """

    def __init__(
        self, step_fn: Callable[[Any, Any], Any], x_structure: Structure, axis: Axis
    ) -> None:
        super().__init__(step_fn, x_structure, axis)
        self._observing = True
        self._static_from: int | None = None
        # Whether the tensor at each place of the state requires grad.
        self._state_flags: list[bool] = []
        self._differentiable_ys: set[int] = set()  # The leaves of `y` that have required grad.

    @property
    def static(self) -> bool:
        return self._static_from is not None

    def steps_per_call(self, start: int, state_bytes: int, room: int) -> int:
        if self._observing or start < (self._static_from or 0):
            return 1
        return super().steps_per_call(start, state_bytes, room)

    def record(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        if self._observing:
            return self._observe(carry, xs, start, stop)
        carry, ys = self.run_eagerly(carry, xs, start, stop)
        if self._static_from is None or stop <= self._static_from:
            return carry, ys
        # The first steps decided which results of the loop's node require grad.
        if _state_flags(carry) != self._state_flags:
            raise _broken(stop, "other tensors of the state require grad than at first")
        if any(y.requires_grad and i not in self._differentiable_ys for i, y in enumerate(ys)):
            raise _broken(stop, "a y requires grad that did not in the first steps")
        return carry, ys

    def advance(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        if self._static_from is None or start < self._static_from:
            return self.record(carry, xs, start, stop)
        entered = flatten(carry).tensors
        with torch.no_grad():
            carry, ys = self.run_eagerly(carry, xs, start, stop)
        state = flatten(carry)
        places = state.structure.places()
        if len(places) != len(self._state_flags):
            raise _broken(stop, "the state holds another number of tensors than at first")
        # A tensor that has come through keeps its identity, so that the guards can follow it.
        kept = {(id(tensor), tensor.requires_grad) for tensor in entered}
        flags = dict(zip(places, self._state_flags))
        tensors = [
            t if (id(t), flags[i]) in kept else t.detach().requires_grad_(flags[i])
            for i, t in enumerate(state.tensors)
        ]
        return state.with_tensors(tensors), ys

    def finish(self) -> None:
        super().finish()
        self._observing = False

    def _observe(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> tuple[Any, list[Tensor]]:
        """Runs one of the first steps, and decides whether the later ones can do without grad."""

        def on_module(module: nn.Module) -> None:
            if isinstance(module, _HAVE_A_FAST_PATH) and not module.training:
                needs_grad_mode()

        def needs_grad_mode(*_: Any) -> None:
            self._observing = False

        before = _state_flags(carry)
        with watching_module_calls(on_module), watching_gradients(needs_grad_mode):
            carry, ys = self.run_eagerly(carry, xs, start, stop)
        if (log := scope.current().surrogate_log) is None or log.used:
            needs_grad_mode()
        self._state_flags = _state_flags(carry)
        self._differentiable_ys.update(i for i, y in enumerate(ys) if y.requires_grad)
        # If nothing required grad, there would be no backward pass to check the promise.
        settled = self._state_flags == before and (any(before) or self._differentiable_ys)
        if self._observing and settled and stop >= FIRST_STEPS:
            self._observing, self._static_from = False, stop
        return carry, ys


def _state_flags(carry: Any) -> list[bool]:
    tensors, structure, _ = flatten(carry)
    return [tensors[index].requires_grad for index in structure.places()]


def _broken(stop: int, change: str) -> CheckpointError:
    return CheckpointError(f"by step {stop - 1}, {change}. {BROKEN_PROMISE}")
