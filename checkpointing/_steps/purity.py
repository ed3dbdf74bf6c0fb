"""Watches the Python side of a step, for anything that a trace of its tensor operations misses."""

import contextlib
import cProfile
import dis
import functools
import gc
import itertools
import operator
import sys
import traceback
import types
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._internals.objects import global_module_hooks
from .._reach import is_library, named_globals, parts, reachable
from .._replay.streams import host_streams, stream_of
from .._state import SCALARS

_HARMLESS_MODULES = frozenset(
    {"builtins", "math", "cmath", "itertools", "collections", "operator", "re", "sys", "torch"}
    | {"numpy", "_operator", "_functools", "_collections", "_abc", "_weakref", "_contextvars"}
    | {"_warnings", "_thread", "_sre", "types", "tree"}
)
_EFFECTS = frozenset({"print", "input", "open", "exec", "breakpoint"})
_READS = frozenset({"tolist", "numpy", "_to_dlpack"})
_GRAPH_CALLS = frozenset({"register_hook", "register_prehook", "retain_grad"})
_LIBRARY_CALLS = {
    ("torch._tensor", "register_hook"): "registers a hook",
    ("torch.fx.traceback", "format_stack"): "runs in anomaly mode",
    ("torch.autograd", "backward"): "calls backward()",
    ("checkpointing._replay.scope", "is_recomputing"): "calls is_recomputing()",
    ("checkpointing._launch", "launch"): "runs a checkpointed loop or region",
}

Codes = dict[types.CodeType, dict[str, Any]]  # the user's, with their globals
Contents = list[tuple[Any, list[Any]]]  # objects, each with what it holds


class Untraceable(BaseException):
    """Why later steps may not be what this one was. Completes the sentence "the body ...".

    It is raised through the body, whose `except Exception` must not take it for a failure.
    """

    def explain(self) -> str:
        """With the user's line, where that was running."""
        reason, place = f"the body {self}", ""
        for frame, line in traceback.walk_tb(self.__traceback__):
            module = frame.f_globals.get("__name__") or ""
            if not is_library(module):
                place = f", at {frame.f_code.co_filename}:{line}"
            elif module == "torch.distributions.distribution":
                reason = "a distribution checks its arguments (give it validate_args=False)"
        return reason + place


class PythonWatch:
    """A pure step changes no Python object that it can reach, and calls nothing outside."""

    def __init__(self, roots: Iterable[Any], most_objects: int) -> None:
        self._roots, self._most = list(roots), most_objects
        self._codes: Codes = {}
        self.latest: Codes = {}  # those that ran in the last `calls`
        self._streams = host_streams()
        self.obstacle: str | None = None
        self.final = False  # whether the obstacle is certain to be there at later steps too

    @contextlib.contextmanager
    def calls(self) -> Iterator[None]:
        """Notes the code that runs, and the first call that stands in the way of a trace."""
        self.obstacle, self.latest = None, {}
        outer, collects = sys.getprofile(), gc.isenabled()
        # Held here, since CPython 3.11 may go on to call it after it has removed itself.
        on_event = self._on_event
        gc.disable()  # a collection runs finalisers and callbacks, which would pass for the body's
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
            obstacle = self._python_call(frame, module)
            self.final |= obstacle is not None
        elif event == "c_call":
            obstacle = _native_call(argument, module)
        else:
            return
        self.obstacle = obstacle if self.final else self.obstacle or obstacle
        if self.final:
            sys.setprofile(None)

    def _python_call(self, frame: types.FrameType, module: str) -> str | None:
        code = frame.f_code
        if module.startswith("torch._inductor") or code.co_name == "compile_wrapper":
            return "calls torch.compile'd code"
        if is_library(module):
            if code.co_name == "forward" and "loss_fn" in code.co_varnames:
                return "uses the lazy SurrogateLoss" if module.startswith("checkpointing") else None
            return _LIBRARY_CALLS.get((module, code.co_name))
        if code.co_name == "<module>":  # an import, which happens once
            return None
        self._codes[code] = self.latest[code] = frame.f_globals
        name = _assigned_outside(code)
        return None if name is None else f"assigns to the outer variable {name!r}"

    def roots(self) -> list[Any]:
        """The body, global hooks, and the globals that the code which has run names."""
        hooks = [hook for hook in global_module_hooks() if not is_library(hook.__module__)]
        named = (named_globals(code, scope) for code, scope in self._codes.items())
        return [*self._roots, *hooks, *itertools.chain(*named)]

    def snapshot(self) -> Contents:
        """Every object within reach, with what it holds."""
        roots = self.roots()
        found: Contents = [(None, roots)]
        found.append((_RANDOM, [hash(stream.mark()) for stream in self._streams]))
        advances = self.mentions("next", "__next__", "send")
        for item in reachable(roots, open_up=_contents):
            if len(found) > self._most:
                raise Untraceable("can reach too many Python objects to check that none changes")
            if advances and hasattr(type(item), "__next__"):
                raise Untraceable(f"may advance an iterator ({type(item).__name__})")
            found.append((item, held_by(item)))
        return found


_RANDOM = object()


def contents_under(roots: Iterable[Any]) -> Contents:
    return [(item, held_by(item)) for item in reachable(roots, open_up=_contents)]


def held_by(item: Any) -> list[Any]:
    return [*_contents(item), *_hidden_contents(item)]


def check_unchanged(before: Contents, after: Contents) -> None:
    for (item, then), (_, now) in zip(before, after):
        if len(then) != len(now) or not all(map(_same, then, now)):
            if item is _RANDOM or stream_of(item) is not None:
                raise Untraceable("draws Python or NumPy random numbers")
            kind = (
                "variable" if item is None or type(item) is types.CellType else type(item).__name__
            )
            raise Untraceable(f"changes a Python {kind} outside itself")


def _same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in SCALARS and type(one) is type(other) and one == other)


def _contents(item: Any) -> list[Any]:
    if isinstance(item, type):
        attributes = () if is_library(item.__module__) else vars(item).items()
        return [v for k, v in attributes if not k.startswith("_abc") and not hasattr(v, "__get__")]
    if isinstance(item, nn.Module):  # with its hooks; most of those tables are empty
        return [type(item), *(v for v in vars(item).values() if not isinstance(v, dict) or v)]
    if isinstance(item, Tensor):
        return list(vars(item).values())
    # An instance dict is made on first use, which changes what the instance refers to.
    if type(item).__dictoffset__ and not isinstance(item, types.ModuleType):
        getattr(item, "__dict__", None)
    return parts(item)


def _hidden_contents(item: Any) -> list[Any]:
    """What changes without any reference changing."""
    if isinstance(item, (Tensor, torch.Generator, type)):
        return []
    if hasattr(type(item), "__next__"):
        return [operator.length_hint(item)]
    if isinstance(item, bytearray) or hasattr(type(item), "tobytes"):
        return [zlib.crc32(item if isinstance(item, bytearray) else item.tobytes())]
    if type(item).__module__.startswith(("random", "numpy.random")):
        return [hash(stream.mark())] if (stream := stream_of(item)) is not None else []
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
    if package == "checkpointing":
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
