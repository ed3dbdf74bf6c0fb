"""Watches the Python side of a step, for anything that a trace of its tensor operations misses."""

import contextlib
import cProfile
import gc
import inspect
import re
import sys
import traceback
import types
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor

from .._loop.scope import UNTRACEABLE
from .._restore.generators import generator_saver, host_generators
from .._torch.compiler import is_compiled_frame, is_import_frame, is_operator_frame
from .._torch.foreign_patches import intercepted_builtin
from .._torch.objects import global_module_hooks
from .._tree.code import assigned_outside, has_an_except_clause, imports_of, line_with, mentions_of
from .._tree.objects import Found, is_library, named_globals
from .contents import Change, Held, changes, contents_under, tensors_of
from .graph_break import GraphBreak, Remedy

_HARMLESS_MODULES = frozenset(
    {"builtins", "math", "cmath", "itertools", "collections", "operator", "re", "sys", "torch"}
    | {"numpy", "_operator", "_functools", "_collections", "_abc", "_weakref", "_contextvars"}
    | {"_warnings", "_thread", "_sre", "_bisect", "_heapq", "types", "tree", "optree"}
)
_EFFECTS = frozenset({"print", "input", "open", "exec", "breakpoint"})
_READS = frozenset({"tolist", "numpy", "_to_dlpack"})
_GRAPH_CALLS = frozenset({"register_hook", "register_prehook", "retain_grad"})
_TORCH_CALLS = {
    Tensor.register_hook.__code__: "registers a hook",
    inspect.unwrap(torch.fx.traceback.format_stack).__code__: "runs in anomaly mode",
    torch.autograd.backward.__code__: "calls backward()",
}
_DRAWS = "draws Python or NumPy random numbers"
_MOST_OBJECTS = 100_000
_OUR_PACKAGE = __name__.partition(".")[0]

Codes = dict[types.CodeType, dict[str, Any]]  # The user's code objects, each with its globals.

# The code that has run under our profile hook in a step without a graph break.
_cleared: weakref.WeakSet[types.CodeType] = weakref.WeakSet()


class PurityCheck:
    """Finds out whether a step is pure.

    A pure step changes no Python object that it can reach, and calls nothing with a hidden effect.
    `snapshot` serves the first check, and `calls`, which sets a profile hook, serves the second.
    """

    def __init__(self, roots: Iterable[Any]) -> None:
        self._roots = list(roots)
        self._codes: Codes = {}
        self._generators = host_generators()
        self._import: types.FrameType | None = None  # The import that is under way.
        self._opaque_call: types.CodeType | None = None
        self.has_excused_an_operator = False
        # These describe the latest `calls`.
        self.latest: Codes = {}
        self.breaks: list[GraphBreak] = []
        self.is_blinded = False  # Whether it met code that can be neither watched nor traced.

    @contextlib.contextmanager
    def calls(self, opaque_call: types.CodeType | None = None) -> Iterator[None]:
        """Notes the code that runs, and the calls that stand in the way of a trace.

        Under the tracer, `opaque_call` is the code that runs an opaque operator.
        """
        self.breaks, self.latest, self._opaque_call = [], {}, opaque_call
        profiler, collects = sys.getprofile(), gc.isenabled()
        # A native profiler's hook cannot be put back from Python, so it is left in place. A trace
        # hook sees the same frames. It misses native calls, which must have been cleared before.
        is_native = not (
            profiler is None or callable(profiler) or type(profiler) is cProfile.Profile
        )
        install: Any = sys.settrace if is_native else sys.setprofile
        outer: Any = sys.gettrace() if is_native else profiler
        # Held here, since CPython 3.11 may go on to call it after it has been removed.
        on_event = self._on_event
        gc.disable()  # A collection runs finalisers, which would be taken for the body's code.
        install(on_event)
        try:
            yield
        finally:
            install(None)
            self._import = None
            if collects:
                gc.enable()
            outer.enable() if type(outer) is cProfile.Profile else install(outer)
        if is_native and not all(code in _cleared for code in self.latest):
            self.breaks.append(GraphBreak("is first met under a profiler", Remedy.WARM_UP))
        elif not self.breaks:
            _cleared.update(self.latest)

    @property
    def code_count(self) -> int:
        return len(self._codes)

    def mentions(self, *names: str) -> bool:
        """Whether the user's code that has run has any of those names in it."""
        return any(name in code.co_names for code in self._codes for name in names)

    def handlers(self) -> list[str]:
        """The places of the user's functions that have run and can catch an error."""
        codes = filter(has_an_except_clause, self._codes)
        return [f"{code.co_filename}:{code.co_firstlineno}" for code in codes]

    def names_builtin(self, name: str) -> bool:
        return any(name in mentions_of(code).globals for code in self._codes)

    def _on_event(self, frame: types.FrameType, event: str, argument: Any) -> Any:
        if self._import is not None:
            if event == "return" and frame is self._import:
                self._import = None
            return None
        if self.is_blinded or event not in ("call", "c_call"):
            return None
        if event == "call" and (builtin := intercepted_builtin(frame)) and frame.f_back:
            frame, event, argument = frame.f_back, "c_call", builtin
        module = frame.f_globals.get("__name__") or ""
        if event == "call" and is_import_frame(frame):
            self._import = frame  # An import happens only once, so it is not watched.
            return self._on_event  # A trace hook is told of a return only if it asks in this way.
        if event == "call":
            graph_break = self._python_call(frame, module)
        elif (graph_break := _native_call(argument, module)) and _is_on_our_behalf(frame):
            graph_break = None
        elif graph_break and self._is_in_an_operator(frame):
            self.has_excused_an_operator, graph_break = True, None
        if graph_break is not None:
            self.breaks.append(graph_break if graph_break.place else graph_break.located())
        return None

    def _is_in_an_operator(self, frame: types.FrameType) -> bool:
        """An opaque call runs in every step, and so may do what it likes with tensors.

        Only the tracer knows which custom operators are opaque, so its step is watched as well.
        """
        callers = (caller for caller, _ in traceback.walk_stack(frame))
        if self._opaque_call is None:
            return any(map(is_operator_frame, callers))
        return any(caller.f_code is self._opaque_call for caller in callers)

    def _python_call(self, frame: types.FrameType, module: str) -> GraphBreak | None:
        code = frame.f_code
        if is_compiled_frame(frame) or code in UNTRACEABLE:
            reason, hides_code = UNTRACEABLE.get(code, ("calls torch.compile'd code", True))
            self.is_blinded = hides_code
            return GraphBreak(reason, Remedy.INLINE if hides_code else Remedy.OUTSIDE)
        if is_library(module):
            return GraphBreak(_TORCH_CALLS[code], Remedy.OUTSIDE) if code in _TORCH_CALLS else None
        # The tracer makes named tuples, whose generated constructors are no new code of the user's.
        if code in self.latest or (code.co_names == ("_tuple_new",) and "namedtuple_" in module):
            return None
        self._codes[code] = self.latest[code] = frame.f_globals
        if (name := assigned_outside(code)) is None:
            return None
        reason = f"assigns to the outer variable {name!r}"
        return GraphBreak(reason, Remedy.CARRY, line_with(name, [code]))

    def _all_roots(self, codes: Codes) -> list[Any]:
        """The body, global hooks, and the globals and modules that the code which has run names."""
        hooks = [hook for hook in global_module_hooks() if not is_library(hook.__module__)]
        imported = [sys.modules.get(name) for code in codes for name in imports_of(code)]
        return [*self._roots, *hooks, *globals_of(codes), *imported]

    def snapshot(self) -> list[Held]:
        """Every object within reach, with what it holds."""
        codes = dict(self._codes)
        roots = Held.of(Found(None), lambda: self._all_roots(codes))
        marks = Held.of(Found(_DRAWS), lambda: [hash(saver.mark()) for saver in self._generators])
        snapshot, advances = [roots, marks], self.mentions("next", "__next__", "send")
        for held in contents_under(roots.then, codes):
            if len(snapshot) > _MOST_OBJECTS:
                raise GraphBreak("can reach too many Python objects to check that none changes")
            if advances and hasattr(kind := type(held.found.item), "__next__"):
                reason = f"may advance an iterator ({kind.__name__})"
                raise GraphBreak(reason, Remedy.CARRY, line_with("next", codes))
            snapshot.append(held)
        return snapshot

    def compare(self, snapshot: list[Held]) -> tuple[list[GraphBreak], list[Change]]:
        """What a step has changed: the graph breaks, and the places where it has left results."""
        breaks, results = [], []
        for change in changes(snapshot):
            if change.only_replaces_results:
                results.append(change)
            else:
                breaks.append(self.as_break(change))
        old, new = (set(map(id, replaced_tensors(results, side))) for side in (0, 1))
        if old & new:  # It moves tensors from one place to another, so their order is a state.
            return breaks + list(map(self.as_break, results)), []
        return breaks, results

    def unseen_closures(self, snapshot: list[Held]) -> list[GraphBreak]:
        """The functions that have run, but whose variables are not in the snapshot."""
        items = (held.found.item for held in snapshot)
        seen = {item.__code__ for item in items if type(item) is types.FunctionType}
        # A function that a step defines can only have what the code around it has.
        seen.update(
            inner for code in self.latest for inner in code.co_consts if inspect.iscode(inner)
        )
        return [
            GraphBreak(
                f"calls {code.co_name}, whose closure cannot be checked for changes",
                place=f"{code.co_filename}:{code.co_firstlineno}",
            )
            for code in self.latest
            if code not in seen and set(code.co_freevars) - {"__class__"}
        ]

    def as_break(self, change: Change) -> GraphBreak:
        found = change.found
        if found.item is _DRAWS or generator_saver(found.item) is not None:
            return GraphBreak(_DRAWS, Remedy.DRAW, line_with("random", self._codes))
        is_variable = found.item is None or type(found.item) is types.CellType
        kind, path = "variable" if is_variable else type(found.item).__name__, found.path or ""
        names = [*change.names()[:1], *re.findall(r"[A-Za-z_]\w*", path)[::-1]]
        place = next(filter(None, (line_with(name, self._codes) for name in names)), None)
        what = ", ".join(filter(None, [path, *change.names()[:3]]))
        reason = f"changes a Python {kind} outside itself{f' ({what})' if what else ''}"
        return GraphBreak(reason, Remedy.CARRY, place)


def replaced_tensors(results: Iterable[Change], side: int) -> list[Tensor]:
    """The tensors that those places held before the step (side 0), or hold after it (side 1)."""
    return [t for change in results for pair in change.pairs or () for t in tensors_of(pair[side])]


def globals_of(codes: Codes) -> list[Any]:
    """The values of the globals that the code names."""
    return [value for pair in codes.items() for _, value in named_globals(*pair)]


def _is_on_our_behalf(frame: types.FrameType) -> bool:
    """Whether this package runs that frame, itself or through Python's standard library."""
    for caller, _ in traceback.walk_stack(frame):
        module = str(caller.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if package not in sys.stdlib_module_names or not is_library(module):
            return package == _OUR_PACKAGE
    return False


def _native_call(function: Any, caller: str) -> GraphBreak | None:
    name, owner = function.__name__, getattr(function, "__self__", None)
    package = caller.partition(".")[0]
    if package == _OUR_PACKAGE:
        return None
    if isinstance(owner, torch.Generator) and ("set_" in name or name in ("seed", "manual_seed")):
        return GraphBreak(f"sets a generator with {name}()", Remedy.DRAW)
    if name in _READS and isinstance(owner, Tensor | types.ModuleType):
        return GraphBreak(f"reads a tensor's values with {name}()", Remedy.WHERE)
    if name in _GRAPH_CALLS:
        return GraphBreak(f"calls {name}()", Remedy.OUTSIDE)
    if package == "torch":
        return None
    module = function.__module__
    if module is None:
        bases = (owner if isinstance(owner, type) else type(owner)).__mro__
        module = next((base.__module__ for base in bases if name in vars(base)), "torch")
    if module == "_random":
        return GraphBreak(_DRAWS, Remedy.DRAW)
    if name in _EFFECTS or name == "data_ptr" or module.partition(".")[0] not in _HARMLESS_MODULES:
        return GraphBreak(f"calls {module}.{name}()".replace("builtins.", ""), Remedy.OUTSIDE)
    return None
