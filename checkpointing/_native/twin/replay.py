"""Computes dropped storages again, by running the recorded operations that lead to them."""

import itertools
from collections.abc import Collection, Iterator, Set
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..._operators import Operator, flat_results
from ..._tensors import whole
from ..._torch.dispatch import as_without_a_mode
from .ledger import COPY_SITE
from .record import Access, Blank, Counts, Operation, Value
from .saved import Saved, SavedStorages, State


def _values_read(operation: Operation) -> Iterator[Value]:
    return (one.value for one in operation.inputs if isinstance(one.value, Value))


class Replay:
    def __init__(
        self, policy: Any, counts: Counts, all_saved: SavedStorages, wanted: Collection[Saved]
    ) -> None:
        self._policy, self._counts, self._all_saved = policy, counts, all_saved
        self._wanted = {saved.value: saved for saved in wanted if saved.state is State.DROPPED}
        self._results: dict[Operation, list[Value]] = {}  # What is needed of each operation.
        self._sources: dict[Value, Any] = {}  # The values to load, and where they are stored.
        self._live: dict[Value, UntypedStorage] = {}
        self._find_operations()
        self._operations = sorted(self._results, key=lambda operation: operation.position)
        self._last_use = {
            value: index
            for index, operation in enumerate(self._operations)
            for value in _values_read(operation)
        }
        self._borrowed = set(self._live)  # Something else holds these, so they must not change.
        self._restored_on_devices: list[Tensor] = []

    def _find_operations(self) -> None:
        pending, seen = list(self._wanted), set(self._wanted)
        while pending:
            value = pending.pop()
            if (saved := value.saved()) is not None and saved.is_source:
                self._live[value] = saved.storage
            elif value.is_stored:
                self._sources[value] = value.stored
            elif value.operation is None:
                raise self._policy.refusal("lost")
            else:
                self._results.setdefault(value.operation, []).append(value)
                pending += (unseen := set(_values_read(value.operation)) - seen)
                seen |= unseen

    def running_totals(self) -> list[int]:
        return [operation.running_total for operation in self._operations]

    def positions(self) -> list[int]:
        return [operation.position for operation in self._operations]

    def sizes(self) -> tuple[int, int, int, int]:
        restored = sum(value.nbytes for value in self._wanted if value in self._sources)
        freed = [0] * len(self._operations)
        most = most_beside = temporaries = 0
        for index, operation in enumerate(self._operations):
            results, estimate = self._results[operation], operation.estimate
            for value in results:
                if value in self._wanted:
                    restored += value.nbytes
                else:
                    temporaries += value.nbytes
                    freed[self._last_use[value]] += value.nbytes
            unneeded = max(0, estimate.results - sum(value.nbytes for value in results))
            beside = temporaries + unneeded + estimate.scratch
            most, most_beside = max(most, restored + beside), max(most_beside, beside)
            temporaries -= freed[index]
        largest = max((value.nbytes for value in self._wanted), default=0)
        return max(most, restored), restored, most_beside, largest

    def crossing_bytes(self) -> list[int]:
        changes = [0] * (len(self._operations) + 1)
        for index, operation in enumerate(self._operations):
            for value in self._results[operation]:
                if value in self._last_use:
                    changes[index + 1] += value.nbytes
                    changes[self._last_use[value] + 1] -= value.nbytes
        return list(itertools.accumulate(changes[:-1]))

    def restored_on_devices(self) -> list[Tensor]:
        return self._restored_on_devices

    def run(self, cuts: Set[int]) -> None:
        flags = None
        for index, operation in enumerate(self._operations):
            if index in cuts:
                self._store_state(operation)
            if operation.flags is not flags:
                self._policy.set_flags(flags := operation.flags)
            self._run_step(index, operation)
            self._counts.recomputed += 1
            self._counts.recomputed_cost += operation.estimate.cost
            for value in set(_values_read(operation)):
                if self._last_use[value] == index:
                    del self._live[value]
        for value, saved in self._wanted.items():
            if value in self._sources and saved.state is State.DROPPED:
                self._load(value)

    def _store_state(self, before: Operation) -> None:
        state = [v for v in self._live if v in self._last_use and v.operation is not None]
        for value in set(state) - self._borrowed:
            self._counts.ledger.add(self._live[value], COPY_SITE)
        self._borrowed.update(state)
        bases = [(value, whole(self._live[value])) for value in state]
        self._policy.store_state(before.position, before.running_total, bases)

    def _load(self, value: Value) -> None:
        self._live[value] = self._sources[value].get().untyped_storage()
        self._borrowed.add(value)
        # Backward will ask for it later if not now, and it should cross the bus only once.
        if (saved := value.saved()) is not None:
            self._restore(saved, None)

    def _restore(self, saved: Saved, made_by: Operator | None) -> None:
        if saved.state is State.DROPPED:
            storage = self._live[saved.value]
            self._all_saved.restore(saved, storage, made_by)
            self._borrowed.add(saved.value)
            if storage.device.type != "cpu":
                self._restored_on_devices.append(whole(storage))

    def _storages_for(self, index: int, operation: Operation) -> list[UntypedStorage]:
        """An operator must write to a copy of a value that is still needed."""
        for value in _values_read(operation):
            if value not in self._live:
                self._load(value)
        copies = {
            value: self._live[value].clone()
            for _, _, access, value, _ in operation.inputs
            if isinstance(value, Value)
            and access is Access.UPDATE
            and (value in self._borrowed or self._last_use[value] > index)
        }
        return [
            UntypedStorage(value.nbytes, device=value.device)
            if isinstance(value, Blank)
            else copies.get(value, self._live[value])
            for _, _, _, value, _ in operation.inputs
        ]

    def _run_step(self, index: int, operation: Operation) -> None:
        operator, storages = operation.operator, self._storages_for(index, operation)
        arguments = [list(a) if type(a) is list else a for a in operation.arguments]
        for one, storage in zip(operation.inputs, storages):
            if one.index_in_list is None:
                arguments[one.position] = one.view.on(storage)
            else:
                arguments[one.position][one.index_in_list] = one.view.on(storage)
        with torch.set_grad_enabled(operation.grad_mode), as_without_a_mode(operator.op):
            results = flat_results((operation.repeat or operator.call_in_order)(arguments))
        for value in self._results[operation]:
            if value.result < 0:
                self._live[value] = storages[~value.result]
            elif value.result < len(results) and isinstance(results[value.result], Tensor):
                self._live[value] = results[value.result].untyped_storage()
            if value not in self._live or self._live[value].nbytes() != value.nbytes:
                raise self._policy.refusal("size", operator)
            if value in self._wanted:
                self._restore(self._wanted[value], operator)
