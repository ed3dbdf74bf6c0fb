"""Saves which object a name is bound to: a module's attribute, a closure's variable or a global."""

import contextlib
import itertools
import operator
import types
import weakref
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._storage import duplicate
from .._tensors import SMALL, is_plain, nbytes
from .._torch.functorch import is_wrapped
from .._torch.modes import BACKWARD_HOOKS, FORWARD_HOOKS, HOOK_TABLES
from .._torch.objects import module_tables, version
from .._tree import SCALARS
from .._tree.named import Variable
from .._tree.objects import MODULE_PLUMBING

_UNBOUND = object()
_ALL_UNBOUND = itertools.repeat(_UNBOUND)
_hook_tables = operator.attrgetter(*HOOK_TABLES)


class _WithoutGraph(NamedTuple):
    """Stands for a tensor that has a graph, without keeping that graph alive.

    If the loop's gradient depends on the tensor, the loop's node keeps it alive. If not, a replay
    needs at most its `values`.
    """

    tensor: weakref.ref[Tensor]
    values: Tensor | None


def _held(value: Any) -> Any:
    if not issubclass(type(value), Tensor):
        return value
    if is_wrapped(value):  # Its values end with its transform.
        return _WithoutGraph(weakref.ref(value), None)
    return value if value.grad_fn is None else _WithoutGraph(weakref.ref(value), value.detach())


class _Assigned:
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


def _bound(held: Any) -> Any:
    if type(held) is _Assigned:
        return held.fresh()
    if type(held) is not _WithoutGraph:
        return held
    if (tensor := held.tensor()) is not None:
        return tensor
    return _UNBOUND if held.values is None else held.values.detach().requires_grad_()


def _is(held: Any, value: Any) -> bool:
    if type(held) is _WithoutGraph:
        return value is not None and held.tensor() is value
    return held is value


class _Bindings(NamedTuple):
    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    hooks: list[dict[int, Any]] | None  # A copy of each of `HOOK_TABLES`, unless all are empty.
    names: Collection[str]  # The names of all attributes, also of those that were left out.


class ModuleSaver:
    """Saves a module's hooks, and what each of its attributes, parameters and buffers is bound to.

    That keeps a replay right after `eval()`, or after a `functional_call` has ended. It holds the
    module weakly. Of the attributes that are not scalars, it holds those that code can name.
    """

    def __init__(self, module: nn.Module, first_hook_id: int) -> None:
        """Hooks from `first_hook_id` on are the body's own, and its replay adds them again."""
        self.module = weakref.ref(module)
        self.nbytes = 0
        own, (parameters, buffers, _) = vars(module), module_tables(module)
        scalars = {name: value for name, value in own.items() if type(value) in SCALARS}
        scalars["training"] = module.training
        hooks = [
            {k: v for k, v in table.items() if k < first_hook_id} for table in _hooks(module) or ()
        ]
        self.baseline = _Bindings(
            scalars,
            _all_held(parameters),
            _all_held(buffers),
            hooks if any(hooks) else None,
            frozenset(own),
        )
        self._added: set[str] = set()
        self._added_buffers: set[str] = set()
        self._assigned: dict[str, _Assigned] = {}
        self.had_hooks = self.baseline.hooks

    def follow(self, names: set[str] | None) -> None:
        """From now on saves the attributes of those names too. None stands for all names."""
        own, known = vars(module := self.module()), self.baseline.attributes
        for name in (own.keys() if names is None else names.intersection(own)) - MODULE_PLUMBING:
            # A method of its own would keep a module that a step has made alive.
            is_own = type(own[name]) is types.MethodType and own[name].__self__ is module
            if name not in known and name in self.baseline.names and not is_own:
                known[name] = _held(own[name])

    def forget_borrowed_tensors(self) -> None:
        """Call this after the step that met the module, perhaps inside a `functional_call`."""
        if (module := self.module()) is not None:
            parameters, buffers, _ = module_tables(module)
            if not all(
                _is(held, parameters.get(n))
                for n, held in self.baseline.parameters.items()
                if held is not None
            ):
                self.baseline = self.baseline._replace(
                    parameters=self.save().parameters, buffers=_all_held(buffers)
                )

    def finish(self) -> None:
        """Learns which attributes the forward pass has made, for a replay to make them again."""
        if (module := self.module()) is not None:
            # A weight that a step has made must get the gradient, so a replay makes no other.
            tables = vars(module), module_tables(module)[0]
            for table, first in zip(tables, self.baseline[:2]):
                first.update(
                    {
                        n: v
                        for n, v in table.items()
                        if _is_weight(v)
                        and first.get(n) is None
                        and (n in first or n not in self.baseline.names)
                    }
                )
            self._added_buffers = module_tables(module)[1].keys() - self.baseline.buffers.keys()
            self._added = (
                vars(module).keys() - self.baseline.names - self.baseline.attributes.keys()
            )

    def forward_hooks(self) -> list[Any]:
        return _among(self.had_hooks, FORWARD_HOOKS)

    def has_backward_hooks(self) -> bool:
        return bool(_among(self.had_hooks, BACKWARD_HOOKS))

    def hooks_have_changed(self) -> bool:
        return (module := self.module()) is not None and _hooks(module) != self.had_hooks

    def save(self, live: bool = False) -> _Bindings:
        if (module := self.module()) is None:
            return self.baseline
        own, (parameters, buffers, _), first = vars(module), module_tables(module), self.baseline
        hooks = _hooks(module)
        if live:
            attributes = {**own, "training": module.training}
            return _Bindings(attributes, dict(parameters), dict(buffers), hooks, attributes)
        self.had_hooks = hooks or self.had_hooks
        attributes = self._lasting(own, first.attributes, weights=False)
        attributes["training"] = module.training
        return _Bindings(
            attributes,
            self._lasting(parameters, first.parameters, weights=True),
            self._lasting(buffers, first.buffers, weights=False),
            first.hooks if hooks == first.hooks else hooks,
            first.names if own.keys() == first.names else frozenset(own),
        )

    def _lasting(
        self, table: dict[str, Any], first: dict[str, Any], weights: bool
    ) -> dict[str, Any]:
        """Leaves out the objects that a step has assigned, which may hold its whole graph."""
        kept = {}
        for name, value in table.items():
            if type(value) in SCALARS:
                kept[name] = value
            elif _is(first.get(name), value):
                kept[name] = first[name]
            elif not issubclass(type(value), Tensor):
                continue
            elif is_wrapped(value):
                kept[name] = _held(value)
            elif value.requires_grad:
                kept[name] = (
                    value if weights and value.is_leaf else _WithoutGraph(weakref.ref(value), None)
                )
            elif name in first or name not in self.baseline.names:
                kept[name] = value if weights or not is_plain(value) else self._copy(name, value)
        return kept

    def _copy(self, name: str, tensor: Tensor) -> _Assigned:
        if not (name in self._assigned and self._assigned[name].is_copy_of(tensor)):
            self.nbytes = max(self.nbytes, nbytes([tensor]) * (name in self._assigned))
            self._assigned[name] = _Assigned(tensor)
        return self._assigned[name]

    def load(self, saved: _Bindings) -> None:
        if (module := self.module()) is None:
            return
        own, (parameters, buffers, _) = vars(module), module_tables(module)
        for name in self._added:
            if name not in saved.names:
                own.pop(name, None)
        for name in self._added_buffers - saved.buffers.keys():
            buffers.pop(name, None)
        for table, bindings in zip((own, parameters, buffers), saved[:3]):
            if all(map(operator.is_, map(table.get, bindings, _ALL_UNBOUND), bindings.values())):
                continue
            for name, held in bindings.items():
                if (value := _bound(held)) is _UNBOUND or table.get(name, _UNBOUND) is value:
                    continue
                if _is_scripted(module) and (table is not own or name == "training"):
                    setattr(module, name, value)
                else:
                    table[name] = value
        # A hook's handle refers to the table itself, so the tables are refilled and not replaced.
        if _hooks(module) != saved.hooks:
            for index, hooks in enumerate(_hook_tables(module)):
                hooks.clear()
                hooks.update(saved.hooks[index] if saved.hooks else {})


def _is_weight(value: Any) -> bool:
    return issubclass(type(value), Tensor) and value.requires_grad and value.is_leaf


def _is_scripted(module: nn.Module) -> bool:
    return isinstance(module, torch.jit.ScriptModule)


def _all_held(table: dict[str, Any]) -> dict[str, Any]:
    return {name: _held(value) for name, value in table.items()}


def _hooks(module: nn.Module) -> list[dict[int, Any]] | None:
    tables = _hook_tables(module)
    return list(map(dict, tables)) if any(tables) else None


def _among(hooks: list[dict[int, Any]] | None, names: Collection[str]) -> list[Any]:
    tables = zip(HOOK_TABLES, hooks or ())
    return [hook for name, table in tables if name in names for hook in table.values()]


class Variables:
    """The closure variables and globals that a body reads, and that the caller may rebind later.

    One that the body itself assigns to is left alone: it is a side effect, such as a counter.
    """

    def __init__(self) -> None:
        self._first: dict[tuple[int, str], tuple[Variable, Any]] = {}
        self._assigned: set[str] = set()

    def add(self, variables: Iterable[Variable], assigned: set[str]) -> None:
        self._assigned |= assigned
        for variable in variables:
            key = id(variable.home), variable.name
            if key not in self._first and (value := _get(variable)) is not _UNBOUND:
                self._first[key] = variable, _held(value)

    def finish(self) -> None:
        self._first = {
            key: (variable, held)
            for key, (variable, held) in self._first.items()
            if variable.name not in self._assigned and _is(held, _get(variable))
        }

    @contextlib.contextmanager
    def as_before(self) -> Iterator[None]:
        swapped = [
            (variable, _bound(held), now)
            for variable, held in self._first.values()
            if not _is(held, now := _get(variable))
        ]
        try:
            for variable, then, _ in swapped:
                _set(variable, then)
            yield
        finally:
            for variable, then, now in swapped:
                if _get(variable) is then:  # Otherwise another thread has assigned to it meanwhile.
                    _set(variable, now)


def _get(variable: Variable) -> Any:
    name, home = variable
    if type(home) is not types.CellType:
        return home.get(name, _UNBOUND)
    try:
        return home.cell_contents
    except ValueError:
        return _UNBOUND


def _set(variable: Variable, value: Any) -> None:
    name, home = variable
    if type(home) is types.CellType:
        if value is _UNBOUND:
            del home.cell_contents
        else:
            home.cell_contents = value
    elif value is _UNBOUND:
        del home[name]
    else:
        home[name] = value
