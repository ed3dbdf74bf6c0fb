"""What steps do to their graph that its nodes do not show: hooks, and calls of compiled code.

Python cannot read the hooks of a node. Compiled code may run eagerly at one time and as one node at
another, and that node does not show its constants. So the call is compared in place of its nodes.
"""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .._torch.graph import Edge, Node, edge_of, next_node_number, node_number
from .._torch.modes import without_function_modes
from .._torch.step_patches import stop_watching_steps, watch_steps
from .nodes import UNKNOWN, constants_in, kind_of

_PACKAGE = __name__.partition(".")[0] + "."


@dataclass(eq=False)
class CompiledCall:
    """A call of TorchScript or of `torch.compile`d code, as if it were one node."""

    next_functions: list[Edge]  # The edges to its arguments that require grad.
    constants: list[Any]  # Its other arguments.
    numbers: range  # The numbers of the nodes that it has made.


class Events:
    """Collects them between `start` and `stop`."""

    def __init__(self, removals: list[int] | None = None) -> None:
        """`removals` gets the id of each of the steps' hooks that is removed after its step."""
        self._removals = [] if removals is None else removals
        self.calls: list[CompiledCall] = []
        self.hooks: list[tuple[RemovableHandle, Edge | None]] = []  # A node's own hook has no edge.
        self._is_watching = False
        self._depth = 0  # The number of compiled calls that are running.

    def start(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            watch_steps(self)

    def stop(self) -> None:
        if self._is_watching:
            stop_watching_steps(self)
            self._is_watching = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        try:
            self.start()
            yield
        finally:
            self.stop()

    def clear(self) -> None:
        self.calls, self.hooks = [], []

    def on_hook(self, handle: RemovableHandle, tensor: Tensor | None) -> None:
        if not self._depth:
            with without_function_modes():
                self.hooks.append((handle, None if tensor is None else edge_of(tensor)))

    def before_call(self, arguments: Iterable[Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        edges, constants = list[Edge](), list[Any]()
        with without_function_modes():
            for item in _flattened(arguments):
                if not isinstance(item, Tensor):
                    constants += [item] if isinstance(item, (int, float, complex, str)) else []
                elif item.requires_grad:
                    edges.append(edge_of(item))
                else:
                    constants.append(item)
        self.calls.append(CompiledCall(edges, constants, range(next_node_number(), 0)))

    def after_call(self) -> None:
        self._depth -= 1
        if not self._depth:
            call = self.calls.pop()
            call.numbers = range(call.numbers.start, next_node_number())
            self.calls += [call] if call.numbers else []

    def call_of(self, node: Node) -> CompiledCall | None:
        number = node_number(node)
        return next((call for call in self.calls if number in call.numbers), None)

    def constants_of_hooks(
        self, nodes: Sequence[Node], given: Sequence[Edge], carried: Sequence[Edge]
    ) -> list[Any]:
        """Where each hook is among a step's traced `nodes`, its code, and its constants.

        A hook on a captured tensor is left out, since it outlives the step and a replay.
        """
        traced = [node for node in nodes if not kind_of(node).is_layout]
        own, places = set(nodes), {node: place for place, node in enumerate(traced)}
        constants: list[Any] = []
        for handle, edge in self.hooks:
            hook = (handle.hooks_dict_ref() or {}).get(handle.id)
            if hook is None or str(getattr(hook, "__module__", "")).startswith(_PACKAGE):
                continue
            if edge in carried:  # After a boundary, the same tensor is no captured one.
                constants.append(UNKNOWN)
            elif edge is None or edge[0] in own or edge in given:
                node: Node = edge[0] if edge else None
                while node in own and node not in places:
                    node = node.next_functions[0][0]
                constants += places.get(node, -1), *constants_in(hook)
                vars(handle)["remove"] = functools.partial(
                    _remove, weakref.ref(handle), self._removals
                )
        return constants


def _remove(reference: weakref.ref[RemovableHandle], removals: list[int]) -> None:
    """The hook's own graph may be gone, and a replay would register the hook again."""
    if (handle := reference()) is not None:
        removals.append(handle.id)
        RemovableHandle.remove(handle)


def _flattened(items: Iterable[Any], depth: int = 4) -> Iterator[Any]:
    """A dict is left closed, since the call may read only a few of its entries."""
    for item in items:
        if isinstance(item, (tuple, list)) and depth:
            yield from _flattened(item, depth - 1)
        else:
            yield item
