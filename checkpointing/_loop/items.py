"""The `xs` of a scan over an iterable that is not a nest of tensors."""

import dataclasses
import itertools
import types
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from .._errors import CheckpointError
from .._torch.objects import version
from .._tree import Nest, flatten

_HOLD_THEIR_ITEMS = (Sequence, nn.ModuleList, nn.Sequential, nn.ParameterList)
_END = object()


class Items:
    """Hands each item to its step, and keeps it for the replays if asked to.

    A sequence has a known `length`. Any other iterable `is_lazy`: it runs between the steps, as it
    does in a `for` loop, so the two draw their random numbers in that order.
    """

    def __init__(self, xs: Iterable[Any], *, reverse: bool) -> None:
        holds_them = isinstance(xs, _HOLD_THEIR_ITEMS) or hasattr(xs, "__array_interface__")
        self.is_lazy = not (reverse or holds_them)
        self._source: Iterator[Any] = iter(xs if self.is_lazy else ())
        self._items: Any = [] if self.is_lazy else xs if isinstance(xs, range) else list(xs)
        if reverse:
            self._items = self._items[::-1]
        self.length = None if self.is_lazy else len(self._items)
        listed = () if isinstance(xs, range) else self._items
        self.modules = [item for item in listed if isinstance(item, nn.Module)]
        self.tensors: dict[int, Tensor] = {}  # Those of the items that are kept, by their id.
        self._versions: list[tuple[Tensor, int]] = []
        self._nests: dict[int, Nest] = {}  # What the containers among the items held at first.
        self._keeps = self._is_replaying = False

    @property
    def sequence(self) -> Sequence[Any]:
        """All the items, in the order of the steps, unless it is lazy."""
        return self._items

    def keep(self) -> None:
        """There will be replays."""
        self._keeps = True
        if not isinstance(self._items, range):
            for step, item in enumerate(self._items):
                self._note(step, item)

    def fetch(self) -> bool:
        """Takes the next item from a lazy iterable. Returns False at its end."""
        if (item := next(self._source, _END)) is _END:
            return False
        if self._keeps:
            self._note(len(self._items), item)
        elif self._items:
            self._items[-1] = None
        self._items.append(item)
        return True

    def latest_tensors(self, known: int) -> list[Tensor]:
        """The tensors that have been added since there were `known` of them."""
        return list(itertools.islice(reversed(self.tensors.values()), len(self.tensors) - known))

    def between(self, start: int, stop: int) -> Iterable[Any]:
        if not (self._is_replaying and self._nests):
            return self._items[start:stop]
        return map(self._as_at_first, range(start, stop))

    def finish(self) -> None:
        self._source, self._is_replaying = iter(()), True

    def check_unchanged(self) -> None:
        if any(version(tensor) != then for tensor, then in self._versions):
            raise CheckpointError(
                "a tensor among the items of xs was updated in place, by the body, by the iterable "
                "or after the loop, so its step cannot be replayed. Yield or update a clone of it."
            )

    def _note(self, step: int, item: Any) -> None:
        # A step may take things out of its batch, and a generator may refill one dict or array.
        is_container = (
            isinstance(item, (tuple, list, dict, types.SimpleNamespace))
            or hasattr(item, "__array_interface__")
            or (self.is_lazy and dataclasses.is_dataclass(item))
        )
        if is_container or isinstance(item, Tensor):
            nest = flatten(item, open_modules=False)
            if is_container:
                self._nests[step] = nest
            self.tensors.update({id(tensor): tensor for tensor in nest.tensors})
            self._versions += [(tensor, version(tensor)) for tensor in nest.tensors]

    def _as_at_first(self, step: int) -> Any:
        nest = self._nests.get(step)
        return self._items[step] if nest is None else nest.structure.build(nest.tensors)
