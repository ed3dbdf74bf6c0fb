"""`static=True`: steps that the caller promises are all alike, and so need no graph to advance."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import CheckpointError, add_note
from .._tensors import sharing_storage
from .._torch.graph import Edge, Ownership, edge_of, edges_of
from .._torch.objects import base_of, is_view
from .._torch.patches import watching_gradients, watching_module_calls
from .._tree import Structure, flatten
from . import scope
from .axis import Axis
from .block import Block, BlockResult
from .boundary.entry import Boundary
from .items import Items

# The first steps differ from the rest, while `requires_grad` spreads through the state.
FIRST_STEPS = 3
_MOST_OBSERVED = 16  # Steps that still differ after this many keep their graphs.

# In eval mode and without grad, these modules take a fast path that gives other results.
_HAVE_A_FAST_PATH = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)

BROKEN_PROMISE = (
    "static=True promises that every step uses the same tensors in the same way as the first "
    "steps. If this loop's steps differ, leave static=True out."
)


class StaticBlock(Block):
    """Builds graphs until a step is like the one before it, and then advances without.

    Two steps are alike if they capture the same tensors and leave `requires_grad` the same. A body
    that needs grad mode keeps its graphs, as it would by default. That is a body that takes a
    gradient, adds a hook or a surrogate loss, or calls a module with a fast path for inference.
    So does one that returns a leaf that it has made, or a view that must stay tied to its base.
    """

    def __init__(
        self,
        step_fn: Callable[[Any, Any], Any],
        x_structure: Structure,
        axis: Axis,
        items: Items | None,
    ) -> None:
        super().__init__(step_fn, x_structure, axis, items)
        self._observing = True
        self._static_from: int | None = None
        # Whether the tensor at each place of the state requires grad.
        self._state_flags: list[bool] = []
        self._differentiable_ys: set[int] = set()  # The leaves of `y` that have required grad.
        self._captured: set[Edge] = set()  # What the latest observed step has captured.
        self._checks_last_step = False

    @property
    def static(self) -> bool:
        return self._static_from is not None

    def steps_per_call(self, start: int, state_bytes: int, room: int) -> int:
        if self._observing or start < (self._static_from or 0):
            return 1
        return super().steps_per_call(start, state_bytes, room)

    def record(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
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

    def advance(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        if self._static_from is None or start < self._static_from:
            return self.record(carry, xs, start, stop)
        if stop != self.axis.length or not self._checks_last_step:
            return self._advance_without_grad(carry, xs, start, stop)
        # If a result starts to require grad only later, as after a burn-in, no backward would come
        # to notice it. Where that can happen, the forward pass builds its last step's graph too.
        if start == stop - 1:
            return self.record(carry, xs, start, stop)
        windows = [self.axis.divide(x, [stop - 1 - start, 1]) for x in xs]
        carry, early = self._advance_without_grad(carry, [x[0] for x in windows], start, stop - 1)
        carry, last = self.record(carry, [x[1] for x in windows], stop - 1, stop)
        return carry, self.stacker.unite([early, last])

    def finish(self) -> None:
        super().finish()
        self._observing, self._checks_last_step, self._captured = False, False, set()

    def _advance_without_grad(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> BlockResult:
        entered = flatten(carry).tensors
        try:
            with torch.no_grad():
                carry, ys = self.run_eagerly(carry, xs, start, stop)
        except Exception as error:
            add_note(error, f"This step ran without grad. {BROKEN_PROMISE}")
            raise
        containers: list[Any] = []
        state = flatten(carry, containers=containers)
        places = state.structure.places()
        if len(places) != len(self._state_flags):
            raise _broken(stop, "the state holds another number of tensors than at first")
        # An unchanged input and a captured tensor stay as they are, and so keep their identity.
        kept = {id(tensor) for tensor in entered}
        flags, tensors = dict(zip(places, self._state_flags)), list(state.tensors)
        computed = []
        for index, tensor in enumerate(tensors):
            is_new = id(tensor) not in kept and is_view(tensor)
            if is_new or tensor.requires_grad != flags[index]:
                tensors[index] = tensor.detach()
                computed += [index] if flags[index] else []
        if computed:  # These require grad and are no leaves, as in a step with grad.
            for index, t in zip(computed, Boundary().enter([tensors[i] for i in computed], None)):
                tensors[index] = t
        return state.into(dict(enumerate(containers)), tensors), ys

    def _observe(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        """Runs one of the first steps, and decides whether the later ones can do without grad."""

        def on_module(module: nn.Module) -> None:
            if isinstance(module, _HAVE_A_FAST_PATH) and not module.training:
                needs_grad_mode()

        def needs_grad_mode(*_: Any) -> None:
            self._observing = False

        before, ownership = _state_flags(carry), Ownership.from_now()
        inputs = set(edges_of([*flatten(carry).tensors, *xs]))
        with (
            watching_module_calls(on_module),
            watching_gradients(needs_grad_mode),
            _WatchingHooks(needs_grad_mode),
        ):
            carry, ys = self.run_eagerly(carry, xs, start, stop)
        state = flatten(carry).tensors
        results = [*state, *ys]
        if stop > 1 and _needs_its_graph(state, inputs, self._captured, ownership):
            needs_grad_mode()
        self._checks_last_step = any(t.is_floating_point() and not t.requires_grad for t in results)
        exits = ownership.walk(edges_of(results))[1]
        captured, self._captured = self._captured, set(exits) - inputs
        if (log := scope.current().log) is None or log.has_surrogate:
            needs_grad_mode()
        self._state_flags = _state_flags(carry)
        self._differentiable_ys.update(i for i, y in enumerate(ys) if y.requires_grad)
        # If nothing required grad, there would be no backward pass to check the promise.
        settled = self._state_flags == before and (any(before) or self._differentiable_ys)
        if self._observing and settled and captured == self._captured and stop >= FIRST_STEPS:
            self._static_from = stop
        if self.static or stop >= _MOST_OBSERVED:
            self._observing = False
        return carry, ys


class _WatchingHooks(TorchFunctionMode):
    """Calls `callback` when a tensor is given a hook, which needs the tensor to have a graph."""

    def __init__(self, callback: Callable[[], None]) -> None:
        super().__init__()
        self._callback = callback

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.register_hook or func is Tensor.retain_grad:
            self._callback()
        return func(*args, **(kwargs or {}))


def _needs_its_graph(
    state: list[Tensor], inputs: set[Edge], captured: set[Edge], ownership: Ownership
) -> bool:
    """Whether a step has returned a new leaf, or a view of a tensor that the caller may have."""
    new = [t for t in state if t.requires_grad and edge_of(t) not in inputs]
    shared = {id(tensor) for group in sharing_storage(state) for tensor in group}
    return any(
        (t.is_leaf and edge_of(t) not in captured)
        or (is_view(t) and (id(t) in shared or not ownership.owns(base_of(t).grad_fn)))
        for t in new
    )


def _state_flags(carry: Any) -> list[bool]:
    tensors, structure, _ = flatten(carry)
    return [tensors[index].requires_grad for index in structure.places()]


def _broken(stop: int, change: str) -> CheckpointError:
    return CheckpointError(f"by step {stop - 1}, {change}. {BROKEN_PROMISE}")
