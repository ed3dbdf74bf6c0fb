"""The contexts that the caller has entered around a loop, and that a replay enters again."""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._torch import modes, precision
from .._torch.modes import parametrization_cache, set_parametrization_cache
from .._torch.patches import OWN_HOOK_KEY
from .._tree.objects import is_library
from .savers import Saver


class Contexts:
    """Autocast, kernel flags, modes, saved-tensor hooks and global module hooks, as they are now.

    PyTorch's own modes and saved-tensor hooks, and ours, are left out. They observe or store and
    change no result, and some would count a replay as more work. The default device is kept.
    """

    def __init__(self) -> None:
        self._autocast = modes.autocast_state()
        self._flags, self._precisions = modes.kernel_flags(), precision.general_flags()
        self._function_modes: list[Any] = []
        self._dispatch_modes: list[Any] = []
        if modes.has_modes():
            self._function_modes = _users_function_modes()
            self._dispatch_modes = [m for m in modes.dispatch_modes() if _is_users(type(m))]
        hooks = modes.saved_tensor_hooks()
        self.saved_tensor_hooks = hooks if hooks and _is_users(hooks[0]) else None
        self._module_hooks = _global_hooks()
        # What puts back the settings of the whole process, while a replay has changed those.
        self._undo: list[Callable[[], None]] = []

    def finish(self) -> None:
        """On some GPUs, the process's first attention call reorders the kernels before choosing."""
        if (order := modes.attention_order()) != self._flags.attention_order:
            self._flags = self._flags._replace(attention_order=order)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """What autocast rounds to, if it is on."""
        return next((dtype for _, dtype, enabled, _ in self._autocast[::-1] if enabled), None)

    def rounding(self, *, has_convolution: bool) -> torch.dtype | None:
        """The type whose precision an accelerator's kernels may have, if it is below float32's."""
        return self.autocast_dtype or modes.rounding_of(
            self._flags, has_convolution=has_convolution
        )

    def collecting_hooks(self) -> list[Any]:
        """The global forward hooks that are gone by now, or that work with a backward hook."""
        if not self._module_hooks:
            return []
        pre_hooks, hooks, *backward = self._module_hooks[:4]
        if any(backward) or self._module_hooks != _global_hooks():
            return [*pre_hooks.values(), *hooks.values()]
        return []

    def entered(self) -> contextlib.AbstractContextManager[None]:
        is_in_force = (
            not (self._function_modes or self._dispatch_modes or modes.has_modes())
            and modes.saved_tensor_hooks() == self.saved_tensor_hooks
            and modes.autocast_state() == self._autocast
            and modes.kernel_flags() == self._flags
            and precision.general_flags() == self._precisions
            and _global_hooks() == self._module_hooks
        )
        return contextlib.nullcontext() if is_in_force else self._entered()

    @contextlib.contextmanager
    def _entered(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(modes.autocasting(self._autocast))
            stack.callback(self.restore)
            flags = modes.kernel_flags()
            if flags != self._flags or precision.general_flags() != self._precisions:
                own = precision.general_flags(insist=True)
                self._undo.append(functools.partial(_set_flags, own, flags))
                _set_flags(self._precisions, self._flags)
            if _users_function_modes() != self._function_modes:
                stack.callback(modes.set_function_modes, modes.function_modes())
                modes.set_function_modes(self._function_modes)
            for mode in self._dispatch_modes:
                if mode not in modes.dispatch_modes():
                    stack.enter_context(modes.pushed_dispatch_mode(mode))
            if modes.saved_tensor_hooks() != self.saved_tensor_hooks:
                stack.enter_context(modes.without_saved_tensor_hooks())
                if hooks := self.saved_tensor_hooks:
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(*hooks))
            if (module_hooks := _global_hooks()) != self._module_hooks:
                self._undo.append(functools.partial(_set_global_hooks, module_hooks))
                _set_global_hooks(self._module_hooks)
            yield

    def restore(self) -> None:
        while self._undo:
            self._undo[-1]()
            self._undo.pop()


def _set_flags(precisions: precision.GeneralFlags, flags: modes.KernelFlags) -> None:
    precision.set_general_flags(precisions)  # These come first, since they set the others too.
    modes.set_kernel_flags(flags)


def _is_users(code: Any) -> bool:
    return not is_library(getattr(getattr(code, "func", code), "__module__", None))


def _users_function_modes() -> list[Any]:
    return [m for m in modes.function_modes() if _is_users(type(m)) or modes.is_device_mode(m)]


def _global_hooks() -> list[dict[int, Any]]:
    """A copy of each table without our own hook, or no table if all would be empty."""
    live = modes.global_hook_tables()
    if sum(map(len, live)) == (OWN_HOOK_KEY in live[0]):
        return []
    tables = list(map(dict, live))
    tables[0].pop(OWN_HOOK_KEY, None)
    return tables


def _set_global_hooks(contents: list[dict[int, Any]]) -> None:
    for table, hooks in itertools.zip_longest(modes.global_hook_tables(), contents):
        for key in table.keys() - {OWN_HOOK_KEY}:
            del table[key]
        table.update(hooks or {})


class ContextSaver(Saver):
    """Saves the context variables. A replay runs in `context`, which leaves the caller's alone."""

    def __init__(self) -> None:
        self.context: contextvars.Context | None = None
        self.baseline = self.save()

    def save(self, live: bool = False) -> contextvars.Context | None:
        if live:
            return self.context
        return contextvars.copy_context() if self.context is None else self.context.copy()

    def load(self, saved: contextvars.Context | None) -> None:
        self.context = None if saved is None else saved.copy()


class ParametrizationSaver(Saver):
    """Saves which weights `parametrize.cached()` holds.

    A replay may compute a weight again, but later steps must get the forward pass's tensor, since
    that is an input of the loop's node. So a snapshot has only the keys, and `tensors` the values.
    """

    def __init__(self) -> None:
        self.tensors: dict[Any, Tensor] = {}
        self.baseline = self.save()

    def finish(self) -> bool:
        self.tensors = dict(parametrization_cache()[1])
        return True

    def save(self, live: bool = False) -> tuple[int, Any]:
        depth, cache = parametrization_cache()
        return depth, cache if live else tuple(cache)

    def load(self, saved: tuple[int, Any]) -> None:
        depth, cache = saved
        if isinstance(cache, tuple):
            cache = {key: self.tensors[key] for key in cache if key in self.tensors}
        set_parametrization_cache(depth, cache)
