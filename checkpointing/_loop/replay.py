"""Runs steps again under the conditions that they had in the forward pass."""

import bisect
import contextlib
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError, add_note
from .._region.loops import outside_the_region
from .._restore.generators import ConditionDraws
from .._restore.state import ReplayState
from .._tape.region import suspended
from .._torch.graph import Node
from .._verify.compare import REMEDIES
from . import scope
from .block import BlockCall, BlockResult
from .loop import Loop
from .proxies import ProxyMode

_ONLY_IN_A_REPLAY = (
    "This was raised in backward, while a checkpointed loop ran its body again. The forward pass "
    "ran the same step without it, so the body may use something that is used up or has changed, "
    f"such as an iterator. {REMEDIES}"
)


class Replay:
    """The conditions of one loop's forward pass, which every replay restores.

    It is made before the first step, and learns them while the forward pass runs.
    """

    def __init__(self, loop: Loop, values: Sequence[Any]) -> None:
        """`values` are the leaves of the initial state that are not tensors."""
        self._stacker = loop.block.stacker
        self.outer_scope = scope.current()  # That of an enclosing loop, if there is one.
        items = [] if loop.block.items is None else loop.block.items.modules
        roots = [loop.body, *values, items]
        self.state = ReplayState(roots, loop.settings.preserve, keeps_all=loop.is_trial)
        self.condition_draws = ConditionDraws(self.state.registry.generators)

    @contextlib.contextmanager
    def modes(
        self,
        proxies: Mapping[int, Tensor],
        log: scope.StepLog,
        foreign: Collection[Node],
    ) -> Iterator[ProxyMode]:
        """Enters the modes of the forward pass, and has the body use `proxies`."""
        if outer := self.outer_scope.proxies:
            # The forward pass ran in an enclosing loop's replay, with that loop's proxies.
            proxies = {**{key: proxies.get(id(t), t) for key, t in outer.items()}, **proxies}
        inner = dataclasses.replace(
            self.outer_scope,
            recomputing=True,
            log=log,
            proxies=proxies,
            foreign=foreign,
        )
        mode = ProxyMode(proxies)
        with (
            running_steps(inner),
            self.state.replaying(),
            mode.active() if proxies or log.gate else contextlib.nullcontext(),
        ):
            yield mode

    def run(
        self, call: BlockCall, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> BlockResult:
        """Makes that call of a block, and repeats what `cond_fn` or an iterable drew in between."""
        try:
            with self.state.writes.observing(carry, may_be_new=False):
                return self.state.in_context(self._run, call, carry, xs, start, stop)
        except Exception as error:
            if not isinstance(error, CheckpointError):
                add_note(error, _ONLY_IN_A_REPLAY)
            raise

    def _run(
        self, call: BlockCall, carry: Any, xs: Sequence[Tensor], start: int, stop: int
    ) -> BlockResult:
        draws = self.condition_draws
        first, last = (bisect.bisect_left(draws.steps, step) for step in (start, stop))
        pieces = []
        for step in draws.steps[first:last]:
            if step > start:
                carry, ys = call(carry, xs, start, step)  # Such a loop has no windows of `xs`.
                pieces.append(ys)
                start = step
            draws.restore(step)
        carry, ys = call(carry, xs, start, stop)
        return carry, self._stacker.unite([*pieces, ys]) if pieces else ys


@contextlib.contextmanager
def running_steps(inner: scope.Scope) -> Iterator[None]:
    """The modes under which steps run in every pass."""
    # On an accelerator, a gradient taken in the body would make its nodes on another thread. They
    # would be numbered separately, and so look like captured tensors.
    with (
        scope.entered(inner),
        outside_the_region(),
        suspended(),
        torch.enable_grad(),
        torch.autograd.set_multithreading_enabled(False),
    ):
        try:
            yield
        finally:
            torch.clear_autocast_cache()
