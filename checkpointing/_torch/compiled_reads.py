"""What compiled code reads from outside: Dynamo's guards name it, and so does a script's graph.

A number that it reads is a constant of one graph and an input of another, and neither graph's node
shows it. This can go once a compiled node shows the constants of its backward.
"""

import functools
import re
import sys
import types
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

_SOURCE = re.compile(r"[LG]\['(?!__import_(torch|checkpointing)(_dot_|'))")
_LOCAL = re.compile(r"L\['[^']*'\]")
_LOOK_UPS = ("aten::__getitem__", "aten::get", "aten::__contains__", "aten::_set_item")
_CONSTANTS = (bool, float, str, torch.Tensor)
_ACCESSES = ("prim::GetAttr", "prim::SetAttr")
_attribute_names: dict[tuple[str, str], set[str]] = {}  # This is keyed by type and method.
_MISSING = (LookupError, AttributeError, NameError, TypeError, SyntaxError)
_CONTAINERS = (dict, list, tuple, set, frozenset, torch.nn.Module, types.ModuleType)


class Integer(NamedTuple):
    """It may be a count of the steps that only picks a branch. Once Dynamo has seen an integer
    change, it passes that to the graph if the graph computes with it.
    """

    value: int
    is_input: bool


class Reads:
    """One run of a compiled frame. Each name is a Python expression for something that it reads."""

    def __init__(
        self, frame: types.FrameType, original: types.CodeType, inputs: Sequence[Any]
    ) -> None:
        self.code, self._integers = original, {item for item in inputs if type(item) is int}
        self._names, scope = _sources(frame.f_code, original)
        self._assigned = _assigned_by(original.co_filename, original.co_firstlineno)
        self._scope = {**scope, "L": dict(frame.f_locals), "G": frame.f_globals}
        self._before = self._evaluate()

    @classmethod
    def of(cls, frame: types.FrameType, inputs: Sequence[Any]) -> "Reads | None":
        """None unless `frame` runs the code that Dynamo has written in place of a function's.

        `inputs` are those that it passes to its graph.
        """
        original = sys.modules["torch._dynamo.utils"].orig_code_map.get(frame.f_code)
        return None if original is None else cls(frame, original, inputs)

    def values(self) -> Iterator[tuple[str, Any, bool]]:
        """Each name, its value, and whether it is a local variable. Call this after the run.

        It leaves out what any call has assigned, such as a running maximum, and a local flag, which
        may be the result of `is_recomputing()`.
        """
        for name, before, after in zip(self._names, self._before, self._evaluate()):
            is_local = _is_local(name)
            if before is not after and not (type(before) in (int, float) and before == after):
                self._assigned.update([] if is_local else [name])
            elif not (name in self._assigned or (is_local and type(before) is bool)):
                value = Integer(before, before in self._integers) if type(before) is int else before
                yield name, value, is_local

    def _evaluate(self) -> list[Any]:
        try:
            return eval(_together(self._names), self._scope)
        except _MISSING:
            return list(map(self._evaluate_one, self._names))

    def _evaluate_one(self, name: str) -> Any:
        try:
            return eval(_together((name,)), self._scope)[0]
        except _MISSING:
            return object()  # The frame has deleted it, or the expression needs Dynamo's own scope.


@functools.lru_cache(1 << 12)
def _assigned_by(file: str, line: int) -> set[str]:
    """The names that the function which begins there has been seen to assign. It is filled in."""
    return set()


@functools.lru_cache(1 << 12)
def _together(names: tuple[str, ...]) -> types.CodeType:
    return compile(f"[{', '.join(names)}]", "<the sources of guards>", "eval")


@functools.lru_cache(1 << 14)
def _is_local(name: str) -> bool:
    return _LOCAL.fullmatch(name) is not None


@functools.lru_cache(256)
def _sources(code: types.CodeType, original: types.CodeType) -> tuple[tuple[str, ...], Any]:
    """Code objects are equal by value, but each of Dynamo's names a graph of its own."""
    frames: Any = torch._C._dynamo.eval_frame
    entries = frames._debug_get_cache_entry_list(original)
    guards = next((entry.guard_manager for entry in entries if entry.code is code), None)
    if getattr(guards, "root", None) is None:
        return (), {}
    assert guards is not None
    names = dict.fromkeys(filter(_SOURCE.match, _leaves(guards.root)))
    return tuple(names), dict(guards.closure_vars or {})


def entries_read_by(script: Any, table: dict[Any, Any]) -> list[Any]:
    """The values that it may read of a dict argument: all, unless its keys are constants."""
    keys, graph = set(), script.inlined_graph
    for value in graph.inputs():
        for use in value.uses() if value.type().kind() == "DictType" else ():
            inputs = list(use.user.inputs())
            key = inputs[1].toIValue() if use.user.kind() in _LOOK_UPS and not use.offset else None
            if not isinstance(key, (str, int)):
                return list(table.values())
            keys.add(key)
    return [value for key, value in table.items() if key in keys]


def attributes_read_by(script: Any) -> list[Any]:
    """Those of a scripted module that the method reads and does not assign, apart from weights."""
    native: Any = torch._C
    try:
        attributes = native._jit_debug_module_iterators(script.owner)["named_attributes_r"]
    except (AttributeError, RuntimeError):  # It is a function, or a method of a C++ class.
        return []
    if (key := (script.owner.qualified_name, script.name)) not in _attribute_names:
        graph = script.inlined_graph
        read, assigned = ({node.s("name") for node in graph.findAllNodes(k)} for k in _ACCESSES)
        _attribute_names[key] = read - assigned
    values = [value for path, value in attributes if path.split(".")[-1] in _attribute_names[key]]
    # A list may be a log that it appends to.
    return [v for v in values if isinstance(v, _CONSTANTS) and not getattr(v, "requires_grad", 0)]


def _leaves(manager: Any) -> Iterator[str]:
    children = list(manager.get_child_managers())
    if hasattr(manager, "get_key_value_managers"):
        children += [value for _, value in manager.get_key_value_managers().values() if value]
    if not issubclass(manager.get_type_of_guarded_value(), _CONTAINERS):
        yield manager.get_source()
    if not issubclass(manager.get_type_of_guarded_value(), torch.Tensor):
        for child in children:
            yield from _leaves(child)
