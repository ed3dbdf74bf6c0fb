"""What steps do to their graph that its nodes do not show: hooks, and calls of compiled code.

Python cannot read the hooks of a node. Compiled code may run eagerly at one time and as one node at
another, and that node does not show its constants. So the call is compared in place of its nodes.
"""

import contextlib
import functools
import gc
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from torch import Tensor
from torch.utils.hooks import RemovableHandle

from .. import _native
from .._torch.compiled_reads import Integer, Reads
from .._torch.graph import Edge, Node, edge_of, next_node_number, node_number
from .._torch.modes import without_function_modes
from .._torch.objects import version
from .._torch.step_patches import NewHook, stop_watching_steps, watch_steps
from .nodes import PACKAGE, UNKNOWN, Held, Role, constants_in, kind_of
from .readings import MOST_SUMMED, Reader


@dataclass(eq=False)
class CompiledCall:
    """A call of TorchScript or of `torch.compile`d code, as if it were one node."""

    next_functions: list[Edge]  # The edges to its arguments that require grad.
    constants: list[Any]  # Its other arguments, and what it has read from outside.
    numbers: range  # The numbers of the nodes that it has made.


class Events:
    """Collects them between `start` and `stop`."""

    def __init__(self, removals: list[int] | None = None, reader: Reader | None = None) -> None:
        """`removals` gets the id of each of the steps' hooks that is removed after its step."""
        self._removals = [] if removals is None else removals
        self.reader = reader or Reader()
        self.calls: list[CompiledCall] = []
        self.hooks: list[tuple[NewHook, Edge | None]] = []  # A node's own hook has no edge.
        self._is_watching = False
        self._depth = 0  # The number of compiled calls that are running.
        self._reads: list[Reads] = []  # These two are of the call that is running.
        self._versions: list[tuple[Held, int]] = []

    def start(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            watch_steps(self)

    def stop(self) -> None:
        if self._is_watching:
            stop_watching_steps(self)
            self._is_watching = False
            self.reader.flush()

    @contextlib.contextmanager
    def watching(self, *, marks_blanks: bool = False) -> Iterator[None]:
        """With `marks_blanks`, a replay learns of workspaces, as a forward pass does."""
        observer = _native.implementation().AccessObserver()
        with contextlib.ExitStack() as stack:
            stack.callback(self.stop)
            self.start()
            if marks_blanks and observer.is_neutral:  # Any other is there in every pass.
                stack.callback(observer.stop)
                observer.start(lambda *_: False)
            yield

    def clear(self) -> None:
        self.calls, self.hooks = [], []

    def on_hook(self, hook: NewHook) -> None:
        if not self._depth:
            with without_function_modes():
                edge = None if hook.tensor is None else edge_of(hook.tensor)
            self.hooks.append((hook._replace(tensor=None), edge))

    def before_pack(self, tensor: Tensor) -> Any:
        """The hook may be there to free a large tensor, so that one is read at once."""
        if self._depth or tensor.numel() <= MOST_SUMMED:
            return UNKNOWN if self._depth else tensor
        return self.reader.read([Held(tensor, Role.SAVED)])[0]

    def before_call(self, callee: Any, arguments: Iterable[Any]) -> None:
        self._depth += 1
        if self._depth > 1:
            return
        edges, constants = list[Edge](), [_name_of(callee)]
        with without_function_modes():
            for item in _flattened(arguments):
                if not isinstance(item, Tensor):
                    constants += [item] if isinstance(item, (int, float, complex, str)) else []
                elif item.requires_grad:
                    edges.append(edge_of(item))
                else:
                    constants.append(held := Held(item, Role.ARGUMENT))
                    self._versions.append((held, version(item)))
        self.calls.append(CompiledCall(edges, constants, range(next_node_number(), 0)))

    def before_graph(self, reads: Callable[[], Reads | None]) -> None:
        if self._depth and (found := reads()) is not None:
            self._reads.append(found)

    def after_call(self) -> None:
        self._depth -= 1
        if self._depth:
            return
        call, reads, versions = self.calls.pop(), self._reads, self._versions
        self._reads, self._versions = [], []
        call.numbers = range(call.numbers.start, next_node_number())
        if not call.numbers:
            return
        self.calls.append(call)
        with without_function_modes():
            for held, before in versions:  # A replay finds what the steps write to as it was.
                held.role = held.role if version(held.value) == before else Role.LIVE
            call.constants += [Held(table, Role.ARGUMENT) for table in _tables_of(reads)]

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
        for (handle, _, addresses, cells), edge in self.hooks:
            hook = (handle.hooks_dict_ref() or {}).get(handle.id)
            if hook is None or str(getattr(hook, "__module__", "")).startswith(PACKAGE):
                continue
            if edge in carried:  # After a boundary, the same tensor is no captured one.
                constants.append(UNKNOWN)
            elif edge is None or edge[0] in own or edge in given:
                node: Node = edge[0] if edge else None
                while node in own and node not in places:
                    node = node.next_functions[0][0]
                constants.append(places.get(node, -1))
                for item in (hook, *gc.get_referents(*cells)):  # An empty cell refers to nothing.
                    constants += constants_in(item, addresses.__contains__)
                vars(handle)["remove"] = functools.partial(
                    _remove, weakref.ref(handle), self._removals
                )
        return constants


def _remove(reference: weakref.ref[RemovableHandle], removals: list[int]) -> None:
    """The hook's own graph may be gone, and a replay would register the hook again."""
    if (handle := reference()) is not None:
        removals.append(handle.id)
        RemovableHandle.remove(handle)


def _name_of(callee: Any) -> Any:
    """Tells one function from another, and None from both. Other objects have no name."""
    if isinstance(callee, (FunctionType, MethodType)) and hasattr(callee, "__code__"):
        return f"{callee.__code__.co_name} {callee.__code__.co_firstlineno}"
    return callee.__name__ if isinstance(callee, BuiltinFunctionType) else str(callee is None)


def _tables_of(runs: Sequence[Reads]) -> list[dict[Any, Any]]:
    """The local variables, which change often, and the other tensors and values that were read."""
    variables, tensors, values = tables = [dict[Any, Any]() for _ in range(3)]
    counts: dict[Any, int] = {}  # A function with a graph break may run several times in a call.
    for run in runs:
        count = counts[run.code] = counts.get(run.code, 0) + 1
        place = run.code.co_name, run.code.co_firstlineno, count
        for name, value, is_local in run.values():
            if isinstance(value, Tensor):
                if value.requires_grad:
                    continue
                table, value = tensors, Held(value, Role.ARGUMENT)
            elif isinstance(value, (int, float, str, Integer)):
                table = values
            else:
                table, value = values, value.name if isinstance(value, Enum) else _name_of(value)
            (variables if is_local else table)[place, name] = value
    return tables


def _flattened(items: Iterable[Any], depth: int = 4) -> Iterator[Any]:
    """A dict is left closed, since the call may read only a few of its entries."""
    for item in items:
        if isinstance(item, (tuple, list)) and depth:
            yield from _flattened(item, depth - 1)
        else:
            yield item
