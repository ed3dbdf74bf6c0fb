"""Saves a module's hooks, and what its attributes, parameters and buffers are bound to."""

import itertools
import operator
import sys
import types
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._tensors import is_plain, nbytes
from .._torch.functorch import is_wrapped
from .._torch.modes import BACKWARD_HOOKS, FORWARD_HOOKS, HOOK_TABLES
from .._torch.objects import module_tables, runs_on_cudnn
from .._tree import SCALARS
from .._tree.objects import MODULE_PLUMBING
from .bindings import UNBOUND, Assigned, WithoutGraph, hold, holds, value_held
from .savers import Saver

_ALL_UNBOUND = itertools.repeat(UNBOUND)
_hook_tables = operator.attrgetter(*HOOK_TABLES)


class _Bindings(NamedTuple):
    attributes: dict[str, Any]
    parameters: dict[str, Any]
    buffers: dict[str, Any]
    hooks: list[dict[int, Any]] | None  # A copy of each of `HOOK_TABLES`, unless all are empty.
    names: Collection[str]  # The names of all attributes, also of those that were left out.


class ModuleSaver(Saver):
    """Saves a module's hooks, and what each of its attributes, parameters and buffers is bound to.

    That keeps a replay right after `eval()`, or after a `functional_call` has ended. It holds the
    module weakly. Of the attributes that are not scalars, it holds those that code can name.
    """

    def __init__(self, module: nn.Module, first_hook_id: int) -> None:
        """Hooks from `first_hook_id` on are the body's own, and its replay adds them again."""
        self.module = weakref.ref(module)
        self._nbytes = 0
        own, (parameters, buffers, _) = vars(module), module_tables(module)
        scalars = {n: own[n] for n in own.keys() - MODULE_PLUMBING if type(own[n]) in SCALARS}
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
        self._assigned: dict[str, Assigned] = {}
        self.had_hooks = self.baseline.hooks

    @property
    def nbytes(self) -> int:
        return self._nbytes

    def follow(self, names: set[str] | None) -> None:
        """From now on saves the attributes of those names too. None stands for all names."""
        own, known = vars(module := self.module()), self.baseline.attributes
        for name in (own.keys() if names is None else names.intersection(own)) - MODULE_PLUMBING:
            # A method of its own would keep a module that a step has made alive.
            is_own = type(own[name]) is types.MethodType and own[name].__self__ is module
            if name not in known and name in self.baseline.names and not is_own:
                known[name] = hold(own[name])

    def settle(self) -> None:
        """Forgets the borrowed tensors, if the module was met inside a `functional_call`."""
        if (module := self.module()) is not None:
            parameters, buffers, _ = module_tables(module)
            if not all(
                holds(held, parameters.get(n))
                for n, held in self.baseline.parameters.items()
                if held is not None
            ):
                self.baseline = self.baseline._replace(
                    parameters=self.save().parameters, buffers=_all_held(buffers)
                )

    def finish(self) -> bool:
        """Learns which attributes the forward pass has made, for a replay to make them again."""
        if (module := self.module()) is not None:
            # A weight that a step has made must get the gradient, so a replay makes no other.
            own, (parameters, buffers, _), first = (
                vars(module),
                module_tables(module),
                self.baseline,
            )
            added = own.keys() - first.names
            for table, then in (own, first.attributes), (parameters, first.parameters):
                unbound = [name for name, value in then.items() if value is None]
                for name in (*unbound, *(added if table is own else table.keys() - then.keys())):
                    if _is_weight(table.get(name)):
                        then[name] = table[name]
            self._added_buffers = buffers.keys() - first.buffers.keys()
            self._added = added - first.attributes.keys()
        return True

    def forward_hooks(self) -> list[Any]:
        return _among(self.had_hooks, FORWARD_HOOKS)

    def has_backward_hooks(self) -> bool:
        return bool(self.had_hooks and _among(self.had_hooks, BACKWARD_HOOKS))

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
        attributes = self._worth_keeping(own, first.attributes, weights=False)
        attributes["training"] = module.training
        return _Bindings(
            attributes,
            self._worth_keeping(parameters, first.parameters, weights=True),
            self._worth_keeping(buffers, first.buffers, weights=False),
            first.hooks if hooks == first.hooks else hooks,
            first.names if own.keys() == first.names else frozenset(own),
        )

    def _worth_keeping(
        self, table: dict[str, Any], first: dict[str, Any], weights: bool
    ) -> dict[str, Any]:
        """Leaves out the objects that a step has assigned, which may hold its whole graph."""
        kept = {}
        for name, value in table.items():
            if type(value) in SCALARS:
                kept[name] = value
            elif name in MODULE_PLUMBING:
                continue
            elif holds(first.get(name), value):
                kept[name] = first[name]
            elif not issubclass(type(value), Tensor):
                continue
            elif is_wrapped(value):
                kept[name] = hold(value)
            elif value.requires_grad:
                kept[name] = (
                    value if weights and value.is_leaf else WithoutGraph(weakref.ref(value), None)
                )
            elif name in first or name not in self.baseline.names:
                kept[name] = value if weights or not is_plain(value) else self._copy(name, value)
        return kept

    def _copy(self, name: str, tensor: Tensor) -> Assigned:
        if not (name in self._assigned and self._assigned[name].is_copy_of(tensor)):
            self._nbytes = max(self._nbytes, nbytes([tensor]) * (name in self._assigned))
            self._assigned[name] = Assigned(tensor)
        return self._assigned[name]

    def load(self, saved: _Bindings) -> None:
        if (module := self.module()) is None:
            return
        own, (parameters, buffers, children) = vars(module), module_tables(module)
        for name in self._added:
            if name not in saved.names:
                own.pop(name, None)
        for name in self._added_buffers - saved.buffers.keys():
            buffers.pop(name, None)
        for table, bindings in zip((own, parameters, buffers), saved[:3]):
            now = map(table.get, bindings, _ALL_UNBOUND)
            if not bindings or all(map(operator.is_, now, bindings.values())):
                continue
            for name, held in bindings.items():
                if (value := value_held(held)) is UNBOUND or table.get(name, UNBOUND) is value:
                    continue
                if name in children:  # A step has made this layer, and a replay must use that one.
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
    return {name: hold(value) for name, value in table.items()}


def _hooks(module: nn.Module) -> list[dict[int, Any]] | None:
    tables = _hook_tables(module)
    return list(map(dict, tables)) if any(tables) else None


def _among(hooks: list[dict[int, Any]] | None, names: Collection[str]) -> list[Any]:
    tables = zip(HOOK_TABLES, hooks or ())
    return [hook for name, table in tables if name in names for hook in table.values()]


def require_replayable(module: nn.Module) -> None:
    """Refuses a module whose state no saver can restore."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
        raise CheckpointError(
            f"the body calls {type(module).__name__}, which is sharded on its own, so every replay "
            "would gather and reduce its weights again. Apply fully_shard to a module around the "
            "loop or the checkpoint and not to those inside it, or use "
            "checkpointing.rematerialize."
        )
    has_dropout = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
    if has_dropout and module.training and runs_on_cudnn(module):
        raise CheckpointError(
            f"the body calls {type(module).__name__} with dropout between its layers, which cuDNN "
            "draws from a buffer of its own that no replay can restore. Use single layers with "
            "nn.Dropout between them, or enter torch.backends.cudnn.flags(enabled=False)."
        )
