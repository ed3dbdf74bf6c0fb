"""Watches the Python side of a step, for anything that a trace of its tensor operations misses."""

import contextlib
import cProfile
import dis
import functools
import gc
import inspect
import operator
import sys
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, nn

from .._objects import is_library, named_globals, parts, reachable
from .._replay.generators import generator_saver, host_generators
from .._replay.scope import UNTRACEABLE
from .._torch.compiler import is_compiled_frame
from .._torch.objects import global_module_hooks
from .._tree import SCALARS
from .graph_break import GraphBreak

_HARMLESS_MODULES = frozenset(
    {"builtins", "math", "cmath", "itertools", "collections", "operator", "re", "sys", "torch"}
    | {"numpy", "_operator", "_functools", "_collections", "_abc", "_weakref", "_contextvars"}
    | {"_warnings", "_thread", "_sre", "types", "tree"}
)
_EFFECTS = frozenset({"print", "input", "open", "exec", "breakpoint"})
_READS = frozenset({"tolist", "numpy", "_to_dlpack"})
_GRAPH_CALLS = frozenset({"register_hook", "register_prehook", "retain_grad"})
_TORCH_CALLS = {
    Tensor.register_hook.__code__: "registers a hook",
    inspect.unwrap(torch.fx.traceback.format_stack).__code__: "runs in anomaly mode",
    torch.autograd.backward.__code__: "calls backward()",
}
_MOST_OBJECTS = 100_000
_OUR_PACKAGE = __name__.partition(".")[0]

Codes = dict[types.CodeType, dict[str, Any]]  # The user's code objects, each with its globals.
Contents = list[tuple[Any, list[Any]]]  # Objects, each with what it holds.


class PythonWatch:
    """Finds out whether a step is pure.

    A pure step changes no Python object that it can reach, and calls nothing with a hidden effect.
    `snapshot` serves the first check, and `calls`, which sets a profile hook, serves the second.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._codes: Codes = {}
        self.latest: Codes = {}  # The code that ran during the latest `calls`.
        self._generators = host_generators()
        self.graph_break: str | None = None
        # The first step may do things that later steps do not, such as filling a cache.
        self.break_is_certain = False

    @contextlib.contextmanager
    def calls(self) -> Iterator[None]:
        """Notes the code that runs, and the first call that stands in the way of a trace."""
        self.graph_break, self.latest = None, {}
        outer, collects = sys.getprofile(), gc.isenabled()
        # Held here, since CPython 3.11 may go on to call it after it has removed itself.
        on_event = self._on_event
        gc.disable()  # A collection runs finalisers, which would be taken for the body's code.
        sys.setprofile(on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            if collects:
                gc.enable()
            outer.enable() if isinstance(outer, cProfile.Profile) else sys.setprofile(outer)

    @property
    def code_count(self) -> int:
        return len(self._codes)

    def mentions(self, *names: str) -> bool:
        """Whether the user's code that has run has any of those names in it."""
        return any(name in code.co_names for code in self._codes for name in names)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> None:
        module = frame.f_globals.get("__name__") or ""
        if event == "call":
            graph_break = self._python_call(frame, module)
            self.break_is_certain |= graph_break is not None
        elif event == "c_call":
            graph_break = _native_call(argument, module)
        else:
            return
        self.graph_break = graph_break if self.break_is_certain else self.graph_break or graph_break
        if self.break_is_certain:
            sys.setprofile(None)

    def _python_call(self, frame: types.FrameType, module: str) -> str | None:
        code = frame.f_code
        if is_compiled_frame(frame):
            return "calls torch.compile'd code"
        if is_library(module):
            return _TORCH_CALLS.get(code) or UNTRACEABLE.get(code)
        if code.co_name == "<module>":  # This is an import, which happens only once.
            return None
        self._codes[code] = self.latest[code] = frame.f_globals
        name = _assigned_outside(code)
        return None if name is None else f"assigns to the outer variable {name!r}"

    def _all_roots(self) -> list[Any]:
        """The body, global hooks, and the globals that the code which has run names."""
        hooks = [hook for hook in global_module_hooks() if not is_library(hook.__module__)]
        return [*self._roots, *hooks, *globals_of(self._codes)]

    def snapshot(self) -> Contents:
        """Every object within reach, with what it holds."""
        roots = self._all_roots()
        found: Contents = [(None, roots)]
        found.append((_RANDOM, [hash(saver.mark()) for saver in self._generators]))
        advances = self.mentions("next", "__next__", "send")
        for item, _ in reachable(roots, open_up=_contents):
            if len(found) > _MOST_OBJECTS:
                raise GraphBreak("can reach too many Python objects to check that none changes")
            if advances and hasattr(type(item), "__next__"):
                raise GraphBreak(f"may advance an iterator ({type(item).__name__})")
            found.append((item, held_by(item)))
        return found


_RANDOM = object()


def globals_of(codes: Codes) -> list[Any]:
    """The values of the globals that the code names."""
    return [value for pair in codes.items() for _, value in named_globals(*pair)]


def contents_under(roots: Iterable[Any]) -> Contents:
    return [(item, held_by(item)) for item, _ in reachable(roots, open_up=_contents)]


def held_by(item: Any) -> list[Any]:
    return [*_contents(item), *_hidden_contents(item)]


def check_unchanged(before: Contents, after: Contents) -> None:
    for (item, then), (_, now) in zip(before, after):
        if len(then) != len(now) or not all(map(_same, then, now)):
            if item is _RANDOM or generator_saver(item) is not None:
                raise GraphBreak("draws Python or NumPy random numbers")
            kind = (
                "variable" if item is None or type(item) is types.CellType else type(item).__name__
            )
            raise GraphBreak(f"changes a Python {kind} outside itself")


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in SCALARS and type(one) is type(other) and one == other)


def _contents(item: Any) -> list[Any]:
    if isinstance(item, type):
        attributes = () if is_library(item.__module__) else vars(item).items()
        return [v for k, v in attributes if not k.startswith("_abc") and not hasattr(v, "__get__")]
    if isinstance(item, nn.Module):  # This includes its hooks, whose tables are mostly empty.
        return [type(item), *(v for v in vars(item).values() if not isinstance(v, dict) or v)]
    if isinstance(item, Tensor):
        return list(vars(item).values())
    # An instance dict is made on first use, which changes what the instance refers to.
    if type(item).__dictoffset__ and not isinstance(item, types.ModuleType):
        getattr(item, "__dict__", None)
    return parts(item)


def _hidden_contents(item: Any) -> list[Any]:
    """A digest of the contents that can change while all references stay the same."""
    if isinstance(item, (Tensor, torch.Generator, type)):
        return []
    if hasattr(type(item), "__next__"):
        return [operator.length_hint(item)]
    if isinstance(item, bytearray) or hasattr(type(item), "tobytes"):
        return [zlib.crc32(item if isinstance(item, bytearray) else item.tobytes())]
    if type(item).__module__.startswith(("random", "numpy.random")):
        return [hash(saver.mark())] if (saver := generator_saver(item)) is not None else []
    return []


@functools.lru_cache(1024)
def _assigned_outside(code: types.CodeType) -> str | None:
    for step in dis.get_instructions(code):
        outer = step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        if outer or step.opname == "STORE_GLOBAL":
            return str(step.argval)
    return None


def _native_call(function: Any, caller: str) -> str | None:
    name, owner = function.__name__, getattr(function, "__self__", None)
    package = caller.partition(".")[0]
    if package == _OUR_PACKAGE:
        return None
    if isinstance(owner, torch.Generator) and ("set_" in name or name in ("seed", "manual_seed")):
        return f"sets a generator with {name}()"
    if name in _READS and isinstance(owner, Tensor | types.ModuleType):
        return f"reads a tensor's values with {name}()"
    if name in _GRAPH_CALLS:
        return f"calls {name}()"
    if package == "torch":
        return None
    module = function.__module__
    if module is None:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((base.__module__ for base in bases if name in vars(base)), "torch")
    if module == "_random":
        return "draws Python or NumPy random numbers"
    if name in _EFFECTS or name == "data_ptr" or module.partition(".")[0] not in _HARMLESS_MODULES:
        return f"calls {module}.{name}()".replace("builtins.", "")
    return None
