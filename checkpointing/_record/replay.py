"""Computes values again, by running the recorded operations that lead to them."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from .._torch.modes import kernel_flags, set_kernel_flags
from .report import Usage
from .values import Operation, Value, copy_of, whole


class Recomputation:
    """The operations that lead from stored values to `wanted` ones, in their original order."""

    def __init__(self, wanted: Collection[Value]) -> None:
        self._wanted = wanted
        self._results: dict[Operation, list[Value]] = {}  # What is needed of each operation.
        pending, seen = list(wanted), set(wanted)
        while pending:
            value = pending.pop()
            if (operation := value.operation) is None or value.held() is not None:
                continue
            if operation not in self._results:
                self._results[operation] = []
                for _, _, source, _ in operation.inputs:
                    if source not in seen:
                        seen.add(source)
                        pending.append(source)
            self._results[operation].append(value)
        self.operations = sorted(self._results, key=lambda operation: operation.position)
        self._last_use = {
            value: index
            for index, operation in enumerate(self.operations)
            for _, _, value, _ in operation.inputs
        }

    def crossing_bytes(self) -> list[int]:
        """For each operation, the size of the state that a cut just before it would store."""
        changes = [0] * (len(self.operations) + 1)
        for index, operation in enumerate(self.operations):
            for value in self._results[operation]:
                if (last := self._last_use.get(value)) is not None:
                    changes[index + 1] += value.nbytes
                    changes[last + 1] -= value.nbytes
        total = 0
        return [total := total + change for change in changes[:-1]]

    def run(
        self,
        usage: Usage,
        checks: Mapping[Value, Callable[[Tensor], None]],
        cuts: Collection[int],
        store: Callable[[Operation, Mapping[Value, Tensor]], None],
    ) -> dict[Value, Tensor]:
        """Returns a base tensor for each wanted value.

        A value in `checks` is given to its check as soon as it is made. Before each operation whose
        index is in `cuts`, `store` is called with the values in use.
        """
        bases: dict[Value, Tensor] = {}
        borrowed: set[Value] = set()  # Their memory is a stored value's, and must stay as it is.
        flags = callers_flags = kernel_flags()
        grad_mode, in_use, most = torch.is_grad_enabled(), 0, 0
        try:
            for index, operation in enumerate(self.operations):
                if index in cuts:
                    used = [value for value in bases if self._last_use.get(value, -1) >= index]
                    store(operation, {value: bases[value] for value in used})
                    borrowed.update(used)
                if operation.flags is not flags:
                    set_kernel_flags(flags := operation.flags)
                if operation.grad_mode != torch.is_grad_enabled():
                    torch.set_grad_enabled(operation.grad_mode)
                self._fetch(operation, bases, borrowed)
                results = _call(operation, bases)
                for value in self._results[operation]:
                    if value.result < 0:
                        bases[value] = bases[operation.written[~value.result]]
                    else:
                        bases[value] = _as_base(results[value.result])
                    if value in checks:
                        checks[value](bases[value])
                    in_use += value.nbytes
                most = max(most, in_use)
                del results
                for _, _, value, _ in operation.inputs:
                    is_done = self._last_use[value] == index and value not in self._wanted
                    if (
                        is_done
                        and bases.pop(value, None) is not None
                        and value.operation in self._results
                    ):
                        in_use -= value.nbytes
        finally:
            set_kernel_flags(callers_flags)
            torch.set_grad_enabled(grad_mode)
        usage.recomputed += len(self.operations)
        usage.note_peak(most)
        return {value: bases[value] if value in bases else _load(value) for value in self._wanted}

    def _fetch(
        self, operation: Operation, bases: dict[Value, Tensor], borrowed: set[Value]
    ) -> None:
        for _, _, value, _ in operation.inputs:
            if value not in bases:
                bases[value] = _load(value)
                borrowed.add(value)
        for value in operation.written:
            if value in borrowed and not isinstance(value, Blank):
                bases[value] = copy_of(bases[value])


class Blank(Value):
    """Stands for the old value of a storage that an operation overwrites whole."""

    __slots__ = ("device",)

    def __init__(self, nbytes: int, device: torch.device) -> None:
        super().__init__(nbytes)
        self.device = device


def _load(value: Value) -> Tensor:
    if isinstance(value, Blank):
        return torch.empty(value.nbytes, dtype=torch.uint8, device=value.device)
    stored = value.held()
    assert stored is not None
    return stored.get()


def _call(operation: Operation, bases: Mapping[Value, Tensor]) -> Any:
    arguments = [list(a) if type(a) is list else a for a in operation.arguments]
    for argument, index, value, view in operation.inputs:
        if index is None:
            arguments[argument] = view.of(bases[value])
        else:
            arguments[argument][index] = view.of(bases[value])
    count = len(arguments) - len(operation.keywords)
    args, kwargs = arguments[:count], dict(zip(operation.keywords, arguments[count:]))
    if operation.random is None:
        return results_of(operation.operator.call(*args, **kwargs))
    return results_of(operation.random.repeat(operation.operator, args, kwargs))


def results_of(returned: Any) -> Any:
    """What an operator has returned, as a flat sequence."""
    if type(returned) is Tensor or not isinstance(returned, Iterable):
        return (returned,)
    if isinstance(returned, (tuple, list)):
        return [item for part in returned for item in (part if type(part) is list else (part,))]
    return (returned,)


def _as_base(tensor: Tensor) -> Tensor:
    return whole(tensor.untyped_storage(), tensor.dtype) if tensor.is_conj() else tensor
