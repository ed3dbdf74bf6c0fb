"""Counts what each call costs in time and in memory."""

import dataclasses
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._operators import Estimate, Operator
from ..._torch.objects import base_of, is_view
from .gradients import Gradients
from .ledger import SMALL_SITE
from .record import Argument, Counts, Operation
from .storages import Memory, Storages

_SMALLEST_WITH_A_SITE = 1 << 12


@dataclasses.dataclass
class Account:
    """What is known of a call before it runs."""

    key: Any  # Calls with equal keys have equal estimates.
    position: int
    gradient_bytes: int | None  # What its node will make, if it has one.


class Accountant:
    def __init__(self, policy: Any, counts: Counts, storages: Storages) -> None:
        self._policy, self._counts, self._storages = policy, counts, storages
        self.gradients = Gradients()
        self._estimates: dict[Any, Estimate] = {}
        self._sites: dict[Any, int] = {}

    def open(self, operator: Operator, arguments: list[Any], tensors: list[Argument]) -> Account:
        key = self._key(operator, arguments, tensors)
        differentiable = [one.tensor for one in tensors if one.tensor.requires_grad]
        return Account(key, self._counts.operators, self._note_reads(operator, differentiable))

    def result_bytes(
        self, operator: Operator, arguments: list[Any], tensors: list[Argument]
    ) -> int:
        return self._estimates[self._key(operator, arguments, tensors)].results

    def _key(self, operator: Operator, arguments: list[Any], tensors: list[Argument]) -> Any:
        """There is an estimate under that key afterwards."""
        shapes = tuple((t.position, tuple(t.tensor.shape), t.tensor.itemsize) for t in tensors)
        integers = {
            position: numbers
            for position, argument in enumerate(arguments)
            if (numbers := _integers(argument)) is not None
        }
        devices = [t.tensor.device for t in tensors]
        devices += [argument for argument in arguments if isinstance(argument, torch.device)]
        is_on_host = all(device.type == "cpu" for device in devices)
        key = id(operator), shapes, tuple(integers.items()), is_on_host
        if key not in self._estimates:
            self._estimates[key] = self._policy.estimate(operator, shapes, integers, is_on_host)
        return key

    def make_room(self, account: Account | None) -> None:
        estimate = account and self._estimates[account.key]
        incoming = estimate.results + estimate.scratch if estimate else 0
        if self._counts.in_memory + incoming > self._counts.due_bytes:
            self._policy.make_room(incoming)

    def count(self, memory: Memory, storage: UntypedStorage, op: Operator | None) -> None:
        memory.gradient_since = memory.last_whole_use = max(0, self._counts.operators - 1)
        is_small = storage.nbytes() < _SMALLEST_WITH_A_SITE
        self._counts.ledger.add(storage, SMALL_SITE if is_small else self._site(op))

    def close(
        self, account: Account | None, operation: Operation | None, results: int, workspace: int
    ) -> None:
        """`workspace` is the part of the bytes of the `results` that gets no gradient."""
        counts = self._counts
        if account is None:
            counts.note_peak(0, counts.operators)
            return
        estimate = self._estimates[account.key]._replace(results=results)
        self._estimates[account.key] = estimate
        counts.note_peak(estimate.scratch, account.position)
        if account.gradient_bytes is not None:
            made = account.gradient_bytes + estimate.backward_scratch
            self.gradients.add_node(account.position, results - workspace, made)
        if operation is not None:
            operation.estimate = estimate
            operation.own_cost = estimate.cost * getattr(operation.repeat, "share_of_cost", 1)
            operation.cost = operation.cost_now(0)
            counts.cost += estimate.cost

    def _note_reads(self, operator: Operator, tensors: Sequence[Tensor]) -> int | None:
        position = earliest = self._counts.operators
        made = 0
        for tensor in tensors:
            memory = self._storages.of(tensor.untyped_storage())
            if memory.is_from_function and torch.is_grad_enabled():
                memory.is_from_function = False
                self._policy.note_function(tensor)
            # The gradient with respect to a view is first made for all of its base.
            nbytes = max(tensor.numel(), base_of(tensor).numel()) * tensor.itemsize
            made += tensor.nbytes if operator.gathers else nbytes
            since, memory.gradient_since = memory.gradient_since, position
            if since >= 0:
                earliest = min(earliest, since)
                # The views that several gathers give it are summed in memory of its own.
                is_a_view = operator.gathers and (memory.gathers < 2 or is_view(tensor))
                self.gradients.add_wait(since, position, 0 if is_a_view else nbytes)
                if memory.is_input and is_view(tensor):  # Autograd does not add to a view in place.
                    self.gradients.add_sum(since, nbytes)
        if operator.gathers:  # Each input gets a view of one gradient, which waits for the last.
            self.gradients.add_wait(earliest, position, made)
        return None if not tensors else 0 if operator.gathers else made

    def _site(self, operator: Operator | None) -> int:
        frames = traceback.walk_stack(sys._getframe())
        places = ((f.f_code, line) for f, line in frames if not self._policy.is_library(f.f_code))
        code, line = next(places, (None, 0))
        if (key := (code, line, id(operator))) not in self._sites:
            self._sites[key] = self._policy.site(code, line, operator)
        return self._sites[key]


def _integers(argument: Any) -> tuple[int, ...] | None:
    """The extension sees a `dtype` as a number too."""
    if isinstance(argument, (int, torch.dtype)):
        return (int(argument) if isinstance(argument, int) else argument.itemsize,)
    is_list = isinstance(argument, (list, tuple)) and all(type(n) is int for n in argument)
    return tuple(argument) if is_list else None
