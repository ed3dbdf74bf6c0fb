"""Finds the arguments that a Triton kernel may write to, by following pointers through its source.

A variable may point into whatever any assignment to it could, so the answer errs towards a write.
PyTorch's own analysis reads the compiled kernel, which needs a GPU's driver.
"""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping
from typing import Any

Pointers = frozenset[str]  # The kernel's arguments that a value may point into.

_NONE: Pointers = frozenset()
_WRITES = ("store", "atomic", "scatter")  # A function with one of these in its name writes.
_UNSEEN = ("inline_asm", "extern_elementwise")  # Such a function may do anything with a pointer.
_NO_POINTERS = frozenset({"dtype", "type", "shape"})  # These are attributes.
_MOST_NESTED_CALLS = 16


class _Unknown(Exception):
    """The kernel may reach memory that is not among its arguments, or have another effect."""


@functools.lru_cache(1024)
def written_arguments(kernel: Callable[..., Any], pointers: Pointers) -> Pointers | None:
    """Those of `pointers` that the kernel's Python function writes to. None if it cannot tell."""
    written: set[str] = set()
    try:
        _Function(kernel, {name: frozenset([name]) for name in pointers}, written, 0).follow()
    except (_Unknown, OSError):
        return None
    return frozenset(written)


class _Function:
    def __init__(
        self, fn: Any, variables: Mapping[str, Pointers], written: set[str], depth: int
    ) -> None:
        if depth > _MOST_NESTED_CALLS:
            raise _Unknown
        definition: Any = ast.parse(textwrap.dedent(inspect.getsource(fn))).body[0]
        self._nodes = [node for statement in definition.body for node in ast.walk(statement)]
        outer = inspect.getclosurevars(fn)
        self._names = {**outer.builtins, **fn.__globals__, **outer.nonlocals}
        self._locals = {*fn.__code__.co_varnames, *fn.__code__.co_cellvars}
        self._variables, self._written, self._depth = dict(variables), written, depth
        self._is_settled = False

    def follow(self) -> Pointers:
        """Notes its writes, and returns what its result may point into."""
        before = None
        while before != self._variables:
            before = dict(self._variables)
            for node in self._nodes:
                self._assign(node)
        self._is_settled = True
        self._of_all(node for node in self._nodes if isinstance(node, ast.Call))
        return self._of_all(node for node in self._nodes if isinstance(node, ast.Return))

    def _assign(self, node: Any) -> None:
        if isinstance(node, ast.Assign):
            targets, source = node.targets, node.value
        elif isinstance(node, (ast.AugAssign, ast.AnnAssign, ast.NamedExpr)) and node.value:
            targets, source = [node.target], node.value
        elif isinstance(node, (ast.For, ast.comprehension)):
            targets, source = [node.target], node.iter
        else:
            return
        pointers = self._of(source)
        for name in (n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)):
            self._variables[name] = self._variables.get(name, _NONE) | pointers

    def _of_all(self, nodes: Iterable[ast.AST]) -> Pointers:
        return _NONE.union(*map(self._of, nodes))

    def _of(self, node: ast.AST) -> Pointers:
        if isinstance(node, ast.Name):
            return self._variables.get(node.id, _NONE)
        if isinstance(node, ast.Attribute) and node.attr in _NO_POINTERS:
            return _NONE
        if isinstance(node, ast.Call):
            return self._of_call(node)
        return self._of_all(ast.iter_child_nodes(node))

    def _of_call(self, call: ast.Call) -> Pointers:
        callee, given = self._resolve(call.func), self._of_all(ast.iter_child_nodes(call))
        fn = getattr(callee, "fn", callee)  # A kernel's own functions are wrapped too.
        is_method = callee is None and isinstance(call.func, ast.Attribute)
        module = getattr(fn, "__module__", None) or ""
        if not is_method and not module.startswith(("triton.language", "builtins")):
            if fn is callee or not inspect.isfunction(fn):
                raise _Unknown
            return self._of_function(fn, call)
        name = call.func.attr if isinstance(call.func, ast.Attribute) else fn.__name__
        name = name if is_method else getattr(fn, "__name__", name)
        if name in ("print", "device_print") or (given and name.startswith(_UNSEEN)):
            raise _Unknown
        writes = any(word in name for word in _WRITES)
        if not writes and "load" not in name:
            return given
        pointers = self._of(call.func) if is_method else self._of_all(_first_argument(call))
        if not pointers and self._is_settled:  # An integer has been made a pointer.
            raise _Unknown
        self._written.update(pointers if writes else ())
        return _NONE

    def _of_function(self, fn: Any, call: ast.Call) -> Pointers:
        is_starred = any(isinstance(argument, ast.Starred) for argument in call.args)
        if is_starred or inspect.getfullargspec(fn).varargs:
            raise _Unknown
        given = dict(zip(fn.__code__.co_varnames, map(self._of, call.args)))
        given |= {str(keyword.arg): self._of(keyword.value) for keyword in call.keywords}
        try:
            return _Function(fn, given, self._written, self._depth + 1).follow()
        except _Unknown:
            if self._is_settled:
                raise
            return _NONE.union(*given.values())  # More pointers may yet reach it.

    def _resolve(self, node: ast.AST) -> Any:
        """The global that a dotted name stands for, or None."""
        if isinstance(node, ast.Attribute):
            owner = self._resolve(node.value)
            return getattr(owner, node.attr, None) if inspect.ismodule(owner) else None
        is_global = isinstance(node, ast.Name) and node.id not in self._locals
        return self._names.get(node.id) if isinstance(node, ast.Name) and is_global else None


def _first_argument(call: ast.Call) -> list[ast.expr]:
    return call.args[:1] or [k.value for k in call.keywords if k.arg in ("pointer", "desc")]
