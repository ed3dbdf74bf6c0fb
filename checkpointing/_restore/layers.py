"""Saves PyTorch's own plain layers for one call, at a fraction of the cost of a `ModuleSaver`.

Their code assigns to nothing and reads only their own attributes, so there is nothing to scan.
"""

import operator
from typing import Any

from torch import nn

from .._torch.modes import HOOK_TABLES
from .._tree import SCALARS
from .._tree.objects import MODULE_PLUMBING

_hook_tables = operator.itemgetter(*HOOK_TABLES)
_CONSTANTS = SCALARS | {tuple, list}  # Such as a kernel's size.
_WEIGHTS = frozenset({nn.Parameter, type(None)})

Bindings = list[tuple[dict[Any, Any], dict[Any, Any]]]  # Each live table comes with a copy.


def _is_plain_class(kind: type) -> bool:
    keeps_state = issubclass(kind, (nn.RNNBase, nn.modules.lazy.LazyModuleMixin))
    return kind.__module__.startswith("torch.nn.modules.") and not keeps_state


class Layers:
    def __init__(self) -> None:
        self.weights: list[nn.Parameter] = []
        self._bindings: Bindings = []
        self._hooks: list[dict[int, Any]] = []  # These tables were all empty.
        self._ids: set[int] = set()

    def add(self, module: nn.Module) -> bool:
        """Returns False unless it is such a layer, with no hook, no buffer and no other object."""
        own = module.__dict__
        if id(own) in self._ids:
            return True
        if not _is_plain_class(type(module)) or own["_buffers"] or any(hooks := _hook_tables(own)):
            return False
        parameters = own["_parameters"]
        attributes = map(own.__getitem__, own.keys() - MODULE_PLUMBING)
        if not _CONSTANTS.issuperset(map(type, attributes)):
            return False
        if parameters:
            if not _WEIGHTS.issuperset(map(type, parameters.values())):
                return False
            self.weights += [weight for weight in parameters.values() if weight is not None]
            self._bindings.append((parameters, parameters.copy()))
        self._ids.add(id(own))
        self._bindings.append((own, own.copy()))
        self._hooks += hooks
        return True

    def changed(self) -> Bindings:
        """The tables that differ from what they were, each with its contents from then."""
        found = [
            (table, then)
            for table, then in self._bindings
            if len(table) != len(then) or not all(map(operator.is_, table.values(), then.values()))
        ]
        return found + [(table, {}) for table in filter(None, self._hooks)]


def refill(bindings: Bindings) -> None:
    """Another thread may be calling the layer, so no table is emptied on the way."""
    for table, contents in bindings:
        table.update(contents)
        for key in table.keys() - contents.keys():
            del table[key]
