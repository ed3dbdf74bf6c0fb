"""Remembers which object a name is bound to: a closure's variable, a global or an attribute."""

import types
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._storage import duplicate
from .._tensors import SMALL, nbytes
from .._torch.functorch import is_wrapped
from .._torch.objects import version
from .._tree.installed import Bindings
from .._tree.named import Variable

UNBOUND = object()


class WithoutGraph(NamedTuple):
    """Stands for a tensor that has a graph, without keeping that graph alive.

    If the loop's gradient depends on the tensor, the loop's node keeps it alive. If not, a replay
    needs at most its `values`.
    """

    tensor: weakref.ref[Tensor]
    values: Tensor | None


def hold(value: Any) -> Any:
    """What a snapshot keeps in place of `value`."""
    if not issubclass(type(value), Tensor):
        return value
    if is_wrapped(value):  # Its values end with its transform.
        return WithoutGraph(weakref.ref(value), None)
    return value if value.grad_fn is None else WithoutGraph(weakref.ref(value), value.detach())


class Assigned:
    """A copy of a tensor that a step has assigned, and that later steps may update in place."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = duplicate(tensor)
        self._original, self._version = weakref.ref(tensor), version(tensor)

    def is_copy_of(self, tensor: Tensor) -> bool:
        if self._original() is not tensor or version(tensor) != self._version:
            return False
        return nbytes([tensor]) > SMALL or (tensor.is_cpu and torch.equal(tensor, self._copy))

    def fresh(self) -> Tensor:
        tensor = duplicate(self._copy)
        self._original, self._version = weakref.ref(tensor), version(tensor)
        return tensor


def value_held(held: Any) -> Any:
    if type(held) is Assigned:
        return held.fresh()
    if type(held) is not WithoutGraph:
        return held
    if (tensor := held.tensor()) is not None:
        return tensor
    return UNBOUND if held.values is None else held.values.detach().requires_grad_()


def holds(held: Any, value: Any) -> bool:
    if type(held) is WithoutGraph:
        return value is not None and held.tensor() is value
    return held is value


class Variables:
    """The closure variables and globals that a body reads, and that the caller may rebind later.

    One that the body itself assigns to is left alone: it is a side effect, such as a counter.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[int, str], tuple[Variable, Any]] = {}
        self._assigned: set[str] = set()
        self._batches: dict[Bindings, None] = {}  # These are compared whole, until one differs.
        self._swapped: list[tuple[Variable, Any, Any]] = []  # Each has its old and its new value.

    def add(
        self, variables: Iterable[Variable], assigned: set[str], batch: Bindings | None
    ) -> None:
        self._assigned |= assigned
        if batch is not None:
            self._batches[batch] = None
        for variable in variables:
            key = id(variable.home), variable.name
            if key not in self._first and (value := _get(variable)) is not UNBOUND:
                self._first[key] = variable, hold(value)

    def finish(self) -> None:
        self._open_changed_batches()
        self._first = {
            key: (variable, held)
            for key, (variable, held) in self._first.items()
            if variable.name not in self._assigned and holds(held, _get(variable))
        }

    def rewind(self) -> None:
        """Binds each as it was in the forward pass, until `restore`."""
        self._open_changed_batches()
        self._swapped = [
            (variable, value_held(held), now)
            for variable, held in self._first.values()
            if not holds(held, now := _get(variable))
        ]
        for variable, then, _ in self._swapped:
            _set(variable, then)

    def restore(self) -> None:
        for variable, then, now in self._swapped:
            if _get(variable) is then:  # Otherwise another thread has assigned to it meanwhile.
                _set(variable, now)
        self._swapped = []

    def _open_changed_batches(self) -> None:
        for batch in [batch for batch in self._batches if not batch.are_current()]:
            for variable, value in zip(batch.variables, batch.values):
                if variable.name not in self._assigned:
                    key = id(variable.home), variable.name
                    self._first.setdefault(key, (variable, hold(value)))
            del self._batches[batch]


def _get(variable: Variable) -> Any:
    name, home = variable
    if type(home) is not types.CellType:
        return home.get(name, UNBOUND)
    try:
        return home.cell_contents
    except ValueError:
        return UNBOUND


def _set(variable: Variable, value: Any) -> None:
    name, home = variable
    if type(home) is types.CellType:
        if value is UNBOUND:
            del home.cell_contents
        else:
            home.cell_contents = value
    elif value is UNBOUND:
        del home[name]
    else:
        home[name] = value
