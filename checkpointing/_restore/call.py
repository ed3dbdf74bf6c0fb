"""The replay state of one call. A model makes hundreds, so this has none of a loop's snapshots."""

import contextvars
import functools
import weakref
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from torch import Tensor, nn

from .._storage.streams import accelerator_in_use
from .._torch.modes import mode_switches
from .._torch.patches import gradient_calls, module_calls
from .._torch.patching import Listener, listen, stop_listening
from .._tree import is_stateful
from .contexts import Contexts, ParametrizationSaver
from .generators import InitialisationDraws, device_generators, generator_lock
from .layers import Bindings, Layers, refill
from .modules import require_replayable
from .registry import Registry, collectors_of
from .savers import Saver
from .writes import Writes

T = TypeVar("T")


class CallState:
    """Like `ReplayState`, for a replay that starts from the beginning and runs no backward."""

    def __init__(
        self, fn: Any, values: list[Any], preserve: Iterable[Any], on_access: Callable[..., None]
    ) -> None:
        """`values` are the arguments that are not tensors. See `Writes` for `on_access`."""
        self.contexts, self._layers = Contexts(), Layers()
        registry = self._registry = Registry(self._layers.take)
        self._writes = Writes(registry, keeps_all=False, on_access=on_access)
        self._lazy, self._met = InitialisationDraws(registry.generators), set[Any]()
        self._context = contextvars.copy_context()
        self._has_device = accelerator_in_use() is not None
        savers: list[Saver] = [ParametrizationSaver()]
        for item in preserve:
            savers += registry.preserve(item)
        savers += registry.scan([fn, *values], None, is_later=False)
        for value in values:
            if is_stateful(value) and not isinstance(value, nn.Module):
                savers += registry.preserve(value)
        self._savers = dict.fromkeys(savers)

    def run(self, call: Callable[[], T]) -> T:
        """The forward pass."""
        registry, writes = self._registry, self._writes
        listeners = [(module_calls, self._meet), (gradient_calls, registry.note_backward)]
        try:
            result = self._observed(call, listeners)
        finally:
            self._met.clear()
        if not self._has_device:  # The call may have been the first to use a device.
            registry.generators += device_generators(rewound=True)
        for saver in self._savers:
            saver.settle()
        self.contexts.finish()
        self._layers.finish()
        registry.finish()
        generators = registry.generators
        self._savers = {s: None for s in self._savers if s not in generators and s.finish()}
        if writes.finish():  # It comes last, since a small named tensor may lie on such a storage.
            self._savers[writes] = None
        leaves = {id(t): t for t in (*self._layers.weights, *registry.tensors.values())}.values()
        self._trainable = [
            (weakref.ref(t), t.requires_grad) for t in leaves if t is not None and t.is_leaf
        ]
        return result

    def _observed(self, call: Callable[[], T], listeners: list[Listener]) -> T:
        listeners += self._writes.listeners()
        try:
            listen(listeners)
            self._writes.start_observing()
            return call()
        finally:
            try:
                self._writes.stop_observing()
            finally:
                stop_listening(listeners)

    @property
    def has_seen_blanks(self) -> bool:
        return self._writes.has_seen_blanks

    @property
    def changes_gradients(self) -> bool:
        return self._registry.changes_gradients

    def _meet(self, module: nn.Module) -> None:
        if self._layers.covers(module) or (reference := weakref.ref(module)) in self._met:
            return
        require_replayable(module)
        if not self._lazy.defer(module, self._meet):
            self._met.add(reference)
            functions, _, transforms = mode_switches()
            with functions(), transforms():  # This is no part of the call, so nothing may see it.
                self._savers |= dict.fromkeys(self._registry.scan((), module, is_later=False))

    def replay(self, call: Callable[[], T]) -> T:
        """Makes `call` in the state that the forward pass began with, and leaves no trace."""
        registry, writes = self._registry, self._writes
        undo = _Undo(self._layers.changed())
        with generator_lock():
            try:
                for reference, then in self._trainable:
                    if (leaf := reference()) is not None and leaf.is_leaf:
                        undo.flags.append((leaf, leaf.requires_grad))
                        if leaf.requires_grad != then:
                            leaf.requires_grad_(then)
                for saver in collectors_of(self.contexts, registry):
                    undo.saved.append((saver, saver.save(live=True)))
                for saver in self._savers:
                    undo.saved.append((saver, saver.save(live=True)))
                for saver in registry.generators:
                    undo.saved.append((saver, now := saver.save()))
                    if now is not saver.baseline:
                        saver.load(saver.baseline)
                refill(undo.rebound)
                registry.variables.rewind()
                for saver in self._savers:
                    saver.load(saver.baseline)
                with self.contexts.entered(), self._lazy.repeating():
                    if writes.is_needed:
                        call = functools.partial(self._observed, call, [])
                    return self._context.copy().run(call)
            finally:
                try:
                    self.restore(undo)
                except BaseException:
                    self.restore(undo)  # An interrupt may have cut the call above short.
                    raise

    def restore(self, undo: "_Undo") -> None:
        self._registry.variables.restore()
        self.contexts.restore()
        while undo.saved:
            saver, value = undo.saved[-1]
            saver.load(value)
            undo.saved.pop()
        self._writes.end_backward()
        refill([*self._layers.changed(), *undo.callers])
        for leaf, now in undo.flags:
            if leaf.requires_grad != now and leaf.is_leaf:
                leaf.requires_grad_(now)


class _Undo:
    """The caller's own state, while a replay has set that aside."""

    def __init__(self, rebound: Bindings) -> None:
        self.rebound, self.callers = rebound, [(table, table.copy()) for table, _ in rebound]
        self.saved: list[tuple[Saver, Any]] = []
        self.flags: list[tuple[Tensor, bool]] = []
