"""What repeats a call in a replay, where calling its operator again would not be enough."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._operators import Operator, flat_results
from .._restore.generators import GeneratorSaver, host_generators
from .._torch.modes import AutocastState, autocasting
from . import calls, draws


class Opaque(NamedTuple):
    """A call whose kernel may draw from the default generators without saying so."""

    run: Callable[[list[Any]], Any]
    states: dict[torch.device, draws.State]
    on_host: list[GeneratorSaver]  # These are the global generators of Python and NumPy.
    autocast: AutocastState  # It reaches the operators that the kernel calls.

    @property
    def share_of_cost(self) -> float:
        return 1.0

    @classmethod
    def before(
        cls, run: Callable[[list[Any]], Any], arguments: Sequence[Any], autocast: AutocastState
    ) -> "Opaque":
        items = flat_results(arguments)
        devices = {item.device for item in items if isinstance(item, Tensor)}
        devices.update(item for item in items if isinstance(item, torch.device))
        return cls(run, draws.states_on(devices), host_generators(), autocast)

    def after(self, result: Tensor | None) -> "Opaque":
        """It keeps only the states of the generators that the call has drawn from."""
        on_host = [saver for saver in self.on_host if saver.mark() != saver.baseline.mark]
        return self._replace(states=draws.those_that_have_moved(self.states), on_host=on_host)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(draws.generators_at(self.states))
            stack.enter_context(autocasting(self.autocast))
            for saver in self.on_host:
                stack.callback(saver.load, saver.save())
                saver.load(saver.baseline)
            return flat_results(self.run(arguments))


class GroupedProduct(NamedTuple):
    """A grouped product writes nothing after its last group, so both passes put zeros there."""

    operator: Operator
    dim: int  # The dimension of the result that the groups divide.
    offsets: Tensor | None  # The program's own, which are held only until its call has ended.

    @property
    def share_of_cost(self) -> float:
        return 1.0

    @classmethod
    def before(cls, operator: Operator, arguments: Sequence[Any]) -> "GroupedProduct | None":
        left, right, offsets = arguments[:3]
        return None if left.dim() == right.dim() else cls(operator, left.dim() - 2, offsets)

    def after(self, result: Tensor) -> "GroupedProduct":
        assert self.offsets is not None
        self._fill(result, self.offsets)
        return self._replace(offsets=None)

    def __call__(self, arguments: list[Any]) -> list[Any]:
        self._fill(result := self.operator.call_in_order(arguments), arguments[2])
        return [result]

    def _fill(self, result: Tensor, offsets: Tensor) -> None:
        end = offsets[-1] if len(offsets) else 0
        if not result.is_cpu or end < result.shape[self.dim]:  # An accelerator is not waited for.
            is_unwritten = torch.arange(result.shape[self.dim], device=result.device) >= end
            result.data.masked_fill_(is_unwritten.unsqueeze(1 - self.dim), 0)


def before(
    operator: Operator, arguments: Sequence[Any], autocast: AutocastState
) -> "Opaque | GroupedProduct | draws.Draw | None":
    if operator.is_opaque:
        run = calls.pending() if calls.is_pending() else operator.call_in_order
        return Opaque.before(run, arguments, autocast)
    if operator.leaves_gaps:
        return GroupedProduct.before(operator, arguments)
    return draws.Draw.before(operator, arguments) if operator.draws(arguments, {}) else None


def fills_every_row(arguments: Sequence[Any]) -> bool:
    """Whether `index_copy_` or `index_put_` is given a permutation, as when it undoes a sort.

    On an accelerator only the number of indices is checked, and verification finds a repeated one.
    """
    target, second, third, last = arguments
    if isinstance(second, int):
        dim, index = second, third
    elif len(second) == 1 and not last:
        dim, index = 0, second[0]
    else:
        return False
    if index is None or index.dtype is not torch.int64 or index.shape != target.shape[dim:][:1]:
        return False
    return not index.is_cpu or len(index.remainder(max(1, index.numel())).unique()) == index.numel()
