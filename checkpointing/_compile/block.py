"""A block that runs eagerly until its steps are known to be static, and as kernels from then on."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from .._errors import CheckpointError
from .._loop import scope
from .._loop.block import Block, BlockResult
from .._loop.loop import Settings
from .._torch.dispatch import IdleMode
from .._torch.graph import Ownership, edges_of, function_of
from .._torch.objects import is_view
from .._tree import Nest, flatten, tensors_in
from .._verify.signature import Signature
from .runner import FailedCheck, Runner
from .static_check import StaticCheck

_STEPS_PER_CALL = 512


class CompiledBlock(Block):
    """Shows its first steps to a `StaticCheck`, which returns a `Runner` or warns of graph breaks.

    If the body leaves results in attributes, the last step is eager too, and so leaves them there.
    """

    def __init__(
        self, plain: Block, body: Callable[..., Any], settings: Settings, has_condition: bool
    ) -> None:
        structure, stack = plain.x_structure, plain.stacker.stacks
        super().__init__(plain.step_fn, structure, plain.axis, plain.items, stack=stack)
        self._length = None if has_condition else plain.axis.length
        self._static_check: StaticCheck | None = StaticCheck(self, body, settings, self._length)
        self._traced = self._static_check.traced
        self._runner: Runner | None = None
        # For each eager step around the compiled ones, the graph that it first built. The engine
        # does not walk those: its walk would run under the tracer, or beside compiled steps.
        self._signatures: dict[int, Signature] = {}
        self._verify = settings.verify
        self._compiled = range(0)  # The steps that run as kernels.

    @property
    def static(self) -> bool:
        return self._runner is not None

    def needs_graph(self, step: int) -> bool:
        return step not in self._compiled

    def block_size(self, default: int) -> int:
        return default if self._runner is None else self._runner.block_size(default)

    def steps_per_call(self, start: int, state_bytes: int, room: int) -> int:
        if start in self._compiled:
            return min(_STEPS_PER_CALL, self._compiled.stop - start)
        if self.static or self._is_checking:
            return 1
        return super().steps_per_call(start, state_bytes, room)

    def record(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        return self._run(carry, xs, start, stop, record=True)

    def advance(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        return self._run(carry, xs, start, stop, record=False)

    def finish(self) -> None:
        super().finish()
        if self._static_check is not None:
            self._static_check.finish()
        self._static_check = None

    @property
    def _is_checking(self) -> bool:
        return self._static_check is not None and not self._static_check.is_done

    def _run(
        self, carry: Any, xs: Sequence[Tensor], start: int, stop: int, *, record: bool
    ) -> BlockResult:
        if (static_check := self._static_check) is not None and self._is_checking:
            run = functools.partial(self._warm_up, carry, xs, start, stop)
            observe = functools.partial(static_check.observe, carry, xs, start, run)
            result = self._verified(start, carry, observe)
            self._runner, self._compiled = static_check.runner, static_check.compiled
            return result
        cuts = {self._compiled.start, self._compiled.stop, *(s + 1 for s in self._signatures)}
        inner = sorted(cut for cut in cuts if start < cut < stop)
        ranges, pieces = list(itertools.pairwise([start, *inner, stop])), []
        sizes = [last - first for first, last in ranges]
        windows = [self.axis.divide(x, sizes) if len(sizes) > 1 else [x] for x in xs]
        eagerly = self._warm_up if self.static else self.run_eagerly
        for number, (first, last) in enumerate(ranges):
            part = [x[number] for x in windows]
            if first in self._compiled:
                carry, ys = self._run_kernels(flatten(carry), part, first, last, record)
            elif self.static or first in self._signatures:
                step = functools.partial(eagerly, carry, part, first, last)
                # A step that ran under the tracer builds the same graph only under a mode again.
                with IdleMode() if first in self._traced else contextlib.nullcontext():
                    carry, ys = self._verified(first, carry, step)
            else:
                carry, ys = eagerly(carry, part, first, last)
            pieces.append(ys)
        return carry, self.stacker.unite(pieces)

    def _verified(self, step: int, carry: Any, call: Callable[[], BlockResult]) -> BlockResult:
        """`call` runs that one eager step from `carry`."""
        had_views = any(map(is_view, tensors_in(carry)))
        ownership = Ownership.from_now(scope.current().foreign)
        carry, ys = call()
        if self._verify:
            results = [t if t.requires_grad else None for t in (*tensors_in(carry), *ys)]
            now = Signature.of(results, ownership, inputs_are_views=had_views, with_constants=True)
            self._signatures.setdefault(step, now).check(now, step)
        return carry, ys

    def _run_kernels(
        self, state: Nest, xs: Sequence[Tensor], start: int, stop: int, record: bool
    ) -> BlockResult:
        assert self._runner is not None
        if self._static_check is not None and self._length is None:
            self._static_check.check_condition()
        with contextlib.suppress(FailedCheck):
            # A replay repeats what the forward pass has checked, so it need not wait for the flag.
            checks = self._static_check is not None
            return self._runner.run(state, xs, start, stop, record=record, checks=checks)
        for step, *x in zip(range(start, stop), *(self._single_steps(x, stop - start) for x in xs)):
            copies = [t.detach().requires_grad_(t.requires_grad).clone() for t in state.tensors]
            carry, _ = self._warm_up(state.structure.build(copies), x, step, step + 1)
            state = flatten(carry)
        raise CheckpointError(
            f"a check on values failed in the compiled steps {start}-{stop - 1}, but the same "
            "steps raise nothing when run eagerly. The body catches that error, or a value is "
            "within rounding of its limit. Use compile=False."
        )

    def _single_steps(self, window: Tensor, count: int) -> Sequence[Tensor]:
        return self.axis.divide(window, [1] * count)

    def _warm_up(self, carry: Any, xs: Sequence[Tensor], start: int, stop: int) -> BlockResult:
        """Runs eager steps, which compiled steps may follow in the same graph.

        Compiled steps are one node with an edge to every tensor of the state. Autograd would then
        run a custom Function of these steps on zeros, even if the loss does not depend on it.
        """
        ownership = Ownership.from_now()
        with self.walked_by(None):  # The tracer would see the walk's own operators.
            carry, ys = self.run_eagerly(carry, xs, start, stop)
        if not self._compiled or start < self._compiled.start:
            for node in ownership.walk(edges_of(flatten(carry).tensors))[0]:
                if function_of(node) is not None:
                    node.register_hook(_none_without_cotangents)
        return carry, ys


def _none_without_cotangents(
    grads: Sequence[Any], cotangents: Sequence[Any]
) -> tuple[None, ...] | None:
    return (None,) * len(grads) if all(cotangent is None for cotangent in cotangents) else None
