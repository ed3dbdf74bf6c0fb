"""Moves the hooks that a body puts on its incoming state to the segment that made that state.

In the plain loop, such a hook sees the tensor's whole gradient. That includes what the earlier step
adds to it, for example by returning it as its `y`, so the hook belongs in the earlier segment.
One on the initial state is dropped from a replay, as the forward pass has put it on the original.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..._torch.graph import edge_of
from ..._torch.objects import tensor_hooks
from ..._tree import relocated
from ..segment import Segment

Hook = Callable[[Tensor], Any]


class TakenHooks(NamedTuple):
    hooks: dict[int, list[Hook]]  # Keyed by the index of the state tensor.
    places: list[int]  # `Structure.places` of that state.


class HookCollector:
    """Removes the hooks from the entries of each recorded segment, and keeps them in `taken`."""

    def __init__(self, taken: TakenHooks | None = None) -> None:
        self.taken = taken
        self._tensors: Sequence[Tensor] = ()  # The state that the next steps are given.
        self._tables: dict[int, dict[int, Hook]] = {}  # The live hook tables of the entries.

    def enter(self, segment: Segment) -> None:
        if segment.recorded:
            self._tensors = segment.state.tensors

    def after_steps(self, segment: Segment) -> None:
        if self._tensors:
            self._find_tables(segment)
            self._tensors = segment.state.tensors

    def exit(self, segment: Segment) -> None:
        self._find_tables(segment)
        tables, self._tables, self._tensors, self.taken = self._tables, {}, (), None
        if tables:
            hooks = {index: list(table.values()) for index, table in tables.items()}
            self.taken = TakenHooks(hooks, segment.entry_structure.places())
            for table in tables.values():
                table.clear()

    def _find_tables(self, segment: Segment) -> None:
        for tensor in self._tensors:
            if table := tensor_hooks(tensor):
                for index, edge in segment.entries.items():
                    if edge[:2] == edge_of(tensor):
                        self._tables[index] = table


class HookMover(HookCollector):
    """In backward, also puts the hooks taken from one segment on the state of the one before it."""

    def __init__(self, taken: TakenHooks | None) -> None:
        super().__init__(taken)
        # The caller's hooks on the listed `ys`. See `ResultHooks.add_listed`.
        self._listed = {~i: hooks for i, hooks in (taken.hooks if taken else {}).items() if i < 0}
        self._ys: list[tuple[Tensor, list[Hook]]] = []

    def note_ys(self, ys: Sequence[Tensor], first: int) -> None:
        if self._listed:
            self._ys += [(y, self._listed[n]) for n, y in enumerate(ys, first) if n in self._listed]

    def put(self, segment: Segment) -> None:
        """Call this before `exit`, which may move them on to a still earlier segment."""
        if self.taken is not None:
            hooks = relocated(*self.taken, segment.state.structure.places())
            for index, tensor in enumerate(segment.state.tensors):
                # A captured tensor in the state still has the hooks from the forward pass.
                if segment.ownership.owns(tensor.grad_fn):
                    for hook in hooks.get(index, ()):
                        tensor.register_hook(hook)
        ys, self._ys = self._ys, []
        for y, hooks_of_y in ys:
            self._tensors = [*self._tensors, y]
            for hook in hooks_of_y:
                y.register_hook(hook)
