"""The patches that show a loop what its steps do that their nodes do not show.

That is the hooks that they register, their compiled calls, and the tensors that saved-tensor hooks
pack. They can go once Python can read all that from a node.
"""

import functools
import sys
from collections.abc import Callable, Iterable
from operator import contains
from types import CellType, FrameType, FunctionType
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.hooks import RemovableHandle

from . import addresses
from .compiled_reads import Reads, attributes_read_by, entries_read_by
from .modes import (
    push_saved_tensor_hooks,
    remove_saved_tensor_hooks,
    saved_tensor_hooks,
    without_function_modes,
)
from .patching import Patch, Undo, replace

_DYNAMO = "torch._dynamo.eval_frame"
_SCRIPTED: tuple[Any, ...] = torch._C.ScriptFunction, torch._C.ScriptMethod
of_every_thread: set[Callable[..., None]] = set()  # See `watching_every_hook`.
_ON_A_TENSOR = "torch._tensor", "register_hook"
_ON_A_NODE = "torch.autograd.function", "_register_hook"
_pushed: dict[Any, Any] = {}  # For each watcher, what stands for the hooks from around the loop.


class NewHook(NamedTuple):
    handle: RemovableHandle
    tensor: Tensor | None  # It is None if a node is given the hook.
    addresses: set[int]  # The hook may hold these.
    cells: list[CellType]  # The variables that it shares with a running function of the step.


class StepWatcher(Protocol):
    def on_hook(self, hook: NewHook) -> None: ...

    def before_pack(self, tensor: Tensor) -> Any:
        """A hook is about to pack a tensor that needs no gradient. Returns its `Packed.note`."""

    def before_call(self, callee: Any, arguments: Iterable[Any]) -> None: ...

    def before_graph(self, reads: Callable[[], Reads | None]) -> None:
        """Dynamo is switched off for a function, which may be one of the graphs of a call."""

    def after_call(self) -> None:
        """It follows each `before_call`, also if the call raises."""


def _watcher() -> Any:
    watchers = _steps.thread.callbacks
    return watchers[-1] if watchers and not torch.compiler.is_compiling() else None


class Packed(NamedTuple):
    data: Any  # The hook has returned this.
    note: Any


def without_note(data: Any) -> Any:
    """What the pack hook itself has returned."""
    return data.data if type(data) is Packed else data


class _Hook:
    def __init__(self, func: Callable[[Any], Any]) -> None:
        self.func = func  # It has the name of a partial's function, which says whose hook it is.
        self.__self__ = getattr(func, "__self__", None)


class _Packing(_Hook):
    def __call__(self, tensor: Tensor) -> Any:
        with without_function_modes():
            watcher = None if tensor.requires_grad else _watcher()
            note = watcher and watcher.before_pack(tensor)
        packed = self.func(tensor)
        return Packed(packed, note) if watcher else _without_cycle(packed, tensor)


def _without_cycle(packed: Any, tensor: Tensor) -> Any:
    """A node that holds its own result is freed only by a backward, which most steps never get.

    On a CPU, `save_on_cpu` returns the tensor itself.
    """
    with without_function_modes():
        if packed is tensor and tensor.grad_fn is not None:
            return tensor.detach()
    if type(packed) is tuple:
        return tuple([_without_cycle(part, tensor) for part in packed])
    return packed


class Unpacking(_Hook):
    def __call__(self, data: Any) -> Any:
        return self.func(without_note(data))


def watched_pair(hooks: Any) -> Any:
    """What to push in place of those hooks in a step.

    It is None if they are to stay as they are. The compiler inlines hooks that are FX graphs.
    """
    if hooks is None or isinstance(hooks[0], (_Hook, torch.fx.GraphModule)) or not _watcher():
        return None
    return _Packing(hooks[0]), Unpacking(hooks[1])


def _watched_entry(enter: Callable[[Any], Any]) -> Callable[[Any], Any]:
    def __enter__(context: Any) -> Any:
        entered = enter(context)
        if not torch.compiler.is_compiling() and (pair := watched_pair(saved_tensor_hooks())):
            torch._C._autograd._pop_saved_tensors_default_hooks()
            push_saved_tensor_hooks(pair)
        return entered

    return __enter__


def _cells_of_the_step(hook: Any, frame: FrameType) -> list[CellType]:
    if isinstance(hook, FunctionType) and hook.__closure__:
        for caller in addresses.callers_in_the_step(frame):
            if any(constant is hook.__code__ for constant in caller.f_code.co_consts):
                cells = zip(hook.__code__.co_freevars, hook.__closure__)
                return [cell for name, cell in cells if name in caller.f_code.co_cellvars]
    return []


def _watched_handles(make_handle: Callable[..., None]) -> Callable[..., None]:
    def __init__(handle: RemovableHandle, *args: Any, **kwargs: Any) -> None:
        make_handle(handle, *args, **kwargs)
        for callback in new_hooks.thread.callbacks:
            callback(handle)
        if not torch.compiler.is_compiling():
            frame, watcher = sys._getframe(1), _watcher()
            caller = frame.f_globals.get("__name__"), frame.f_code.co_name
            if caller == _ON_A_TENSOR:
                for notify in tuple(of_every_thread):
                    notify(frame.f_locals["self"], functools.partial(contains, args[0], handle.id))
            if watcher and caller in (_ON_A_TENSOR, _ON_A_NODE):
                variables = frame.f_locals
                hook, tensor = variables["hook"], variables.get("self")
                cells = _cells_of_the_step(hook, frame)
                watcher.on_hook(NewHook(handle, tensor, addresses.among(hook, frame), cells))

    return __init__


def _watched_script(native: Callable[..., Any]) -> Callable[..., Any]:
    def __call__(function: Any, /, *args: Any, **kwargs: Any) -> Any:
        callbacks = script_calls.thread.callbacks
        call = functools.partial(callbacks[-1], native) if callbacks else native
        if torch.compiler.is_compiling() or not (watcher := _watcher()):
            return call(function, *args, **kwargs)
        given = function.name, *args, *kwargs.values(), *attributes_read_by(function)
        opened = [entries_read_by(function, a) if isinstance(a, dict) else a for a in given]
        watcher.before_call(function, opened)
        try:
            return call(function, *args, **kwargs)
        finally:
            watcher.after_call()

    return __call__


def _watched_switch(switch: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """The wrapper of a compiled function switches Dynamo on before the call, and back after it."""
    running: dict[int, StepWatcher] = {}  # This is keyed by the id of the wrapper's frame.

    def watched(callback: Any) -> Any:
        frame = sys._getframe(1)
        if frame.f_code.co_name == "compile_wrapper":
            if (watcher := running.pop(id(frame), None)) is not None:
                watcher.after_call()
            # A wrapper that returns early switches only once, and has not set `cleanups` then.
            elif (watcher := _watcher()) and "cleanups" in (variables := frame.f_locals):
                arguments = [*variables["args"], *variables["kwargs"].values()]
                watcher.before_call(variables["fn"], arguments)
                running[id(frame)] = watcher
        # The wrapper of a graph switches Dynamo off, and has set `fn_name` when it switches back.
        elif running and frame.f_code.co_name == "_fn" and (watcher := _watcher()):
            variables = frame.f_locals
            if "fn_name" not in variables:
                watcher.before_graph(
                    functools.partial(Reads.of, sys._getframe(2), variables["args"])
                )
        return switch(callback)

    return watched


@functools.cache
def _hide_from_dynamo() -> None:
    """This marks the code of the replacements, so it serves every later installation."""
    from .dispatch import hidden_from_dynamo

    for wrap in (_watched_handles, _watched_script, _watched_switch, _watched_entry):
        hidden_from_dynamo(wrap(print))
    for function in (_Packing.__call__, Unpacking.__call__):
        hidden_from_dynamo(function)


def _install(undo: Undo) -> None:
    _hide_from_dynamo()
    make_handle = RemovableHandle.__init__
    replace(undo, RemovableHandle, "__init__", make_handle, _watched_handles(make_handle))
    enter = saved_tensors_hooks.__enter__
    replace(undo, saved_tensors_hooks, "__enter__", enter, _watched_entry(enter))
    for kind in _SCRIPTED:
        replace(undo, kind, "__call__", vars(kind)["__call__"], _watched_script(kind.__call__))


def _install_in_dynamo(undo: Undo) -> None:
    module, name = sys.modules[_DYNAMO], "_maybe_set_eval_frame"
    replace(undo, module, name, getattr(module, name), _watched_switch(getattr(module, name)))


_steps, _dynamo = Patch(_install), Patch(_install_in_dynamo, _DYNAMO)


def _share_the_installation(undo: Undo) -> None:
    """Two patches of one attribute could be undone in the wrong order by two threads."""
    undo.callback(_steps.release, user := object())
    _steps.acquire(user)


# A listener is given the handle of each hook that its thread puts on a tensor, a node or a module.
new_hooks = Patch(_share_the_installation)
# The innermost listener makes each call of TorchScript. It is given the native `__call__` first.
script_calls = Patch(_share_the_installation)


def watch_steps(watcher: Any) -> None:
    """Only this thread's innermost `StepWatcher` is told."""
    _steps.listen(watcher)
    addresses.watch_contexts(watcher)
    if pair := watched_pair(saved_tensor_hooks()):
        _pushed[watcher] = pair
        push_saved_tensor_hooks(pair)
    if hasattr(sys.modules.get(_DYNAMO), "_maybe_set_eval_frame"):
        _dynamo.acquire(watcher)


def stop_watching_steps(watcher: Any) -> None:
    """It does no harm to call this again, or after `watch_steps` was interrupted."""
    _dynamo.release(watcher)
    addresses.stop_watching_contexts(watcher)
    if watcher in _pushed:
        remove_saved_tensor_hooks(_pushed[watcher])
        del _pushed[watcher]
    _steps.stop_listening(watcher)
