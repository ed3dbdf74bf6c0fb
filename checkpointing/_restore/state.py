"""The replay state: what a body reads and changes outside its explicit state."""

import bisect
import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._errors import is_refusal
from .._storage.streams import accelerator_in_use
from .._torch.modes import mode_switches
from .._torch.patches import watching_gradients, watching_module_calls
from .._tree import is_stateful
from .contexts import Contexts, ContextSaver, ParametrizationSaver
from .generators import (
    InitialisationDraws,
    device_generators,
    generator_lock,
    sharing_the_generator_lock,
)
from .modules import require_replayable
from .registry import Registry, collectors_of
from .savers import Saver
from .writes import Writes

T = TypeVar("T")

_MOST_ALWAYS = 64  # This many called modules are in every snapshot, whenever they are first called.
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Snapshot(NamedTuple):
    """The replay state at one position. The default stands for the start of the loop."""

    values: dict[Saver, Any] = {}  # noqa: RUF012
    time: int = 0  # How many snapshots the forward pass had taken. See `_OnDemand.history`.


class _Loaded(NamedTuple):
    """A replay that is under way."""

    snapshot: Snapshot
    displaced: dict[Saver, Any]  # The caller's own state, in the order in which it was set aside.
    lock: Any  # This is the lock on the generators, which the replay holds.


class _OnDemand:
    """The savers of modules that are saved only after steps that have called them."""

    def __init__(self) -> None:
        # For each module that has been called, by its id: itself, and those of its savers.
        self.modules: dict[int, tuple[weakref.ref[nn.Module], list[Saver]]] = {}
        self.used: dict[Saver, None] = {}  # These have been used since the last save or load.
        self.history: dict[Saver, list[tuple[int, Any]]] = {}  # Each value comes with its time.
        self.time = 0

    def savers_of(self, module: nn.Module) -> list[Saver] | None:
        """None if the module has not been called before."""
        known, savers = self.modules.get(id(module), (None, None))
        return savers if known is not None and known() is module else None

    def value_at(self, time: int, saver: Saver) -> Any:
        if not (history := self.history.get(saver)):
            return saver.baseline
        count = bisect.bisect_right(history, time, key=lambda entry: entry[0])
        return history[count - 1][1] if count else saver.baseline


class ReplayState:
    """Saves and restores the generators, modules and tensors that a body can reach.

    A snapshot is stored beside each state, and is loaded before the steps from there are replayed.
    Every snapshot holds what the first step reaches, and the first modules that are called. But
    there may be thousands of modules, one for each step. Each further one is saved only after steps
    that have called it, and is loaded only when a replay calls it.

    With `keeps_all`, `roll_back` also restores what the steps overwrite before they read it.
    """

    def __init__(
        self, roots: Sequence[Any], preserve: Iterable[Any] = (), *, keeps_all: bool = False
    ) -> None:
        self.contexts, self.registry = Contexts(), Registry()
        self.writes = Writes(self.registry, keeps_all)
        self.parametrizations, self._context = ParametrizationSaver(), ContextSaver()
        self.calls_a_convolution = False  # A frozen one leaves no node in the graph.
        self._lazy = InitialisationDraws(self.registry.generators)
        self._savers: dict[Saver, None] = {}
        self._always: dict[Saver, None] = {}  # Those of them that are in every snapshot.
        self._on_demand = _OnDemand()
        self._unsettled: list[Saver] = [self.writes]
        self._is_past_first_step = False
        self._trainable: list[tuple[weakref.ref[Tensor], bool]] = []
        self._collectors: list[Saver] = []
        self._awaits_accelerator = (
            torch.accelerator.current_accelerator() is not None and accelerator_in_use() is None
        )
        self._replay: _Loaded | None = None
        self._join([*self.registry.generators, self.parametrizations, self._context])
        for item in preserve:
            self._join(self.registry.preserve(item))
        self._join(self.registry.scan(roots, None, is_later=False))
        self._unsettled += self._savers.keys() - self.registry.modules()

    # The forward pass.

    def adopt(self, values: Iterable[Any]) -> None:
        """Saves from now on the modules, generators and state-dict owners in a state's values."""
        is_later = self._is_past_first_step
        for value in filter(is_stateful, values):
            if not isinstance(value, nn.Module):
                self._join(self.registry.preserve(value))
            elif not self.registry.knows(value):
                self._join(self.registry.scan([value], None, is_later=is_later))

    @contextlib.contextmanager
    def learning(self) -> Iterator[None]:
        """Starts to save each module that this thread calls, before the call can change it."""
        with (
            watching_module_calls(self._meet),
            watching_gradients(self.registry.note_backward),
            self.writes.listening(),
        ):
            yield

    def _meet(self, module: nn.Module) -> None:
        on_demand = self._on_demand
        if (savers := on_demand.savers_of(module)) is None:
            require_replayable(module)
            self.calls_a_convolution |= isinstance(module, _CONVOLUTIONS)
            if self._lazy.defer(module, self._meet):
                return
            is_later = self._is_past_first_step
            functions, _, transforms = mode_switches()
            with functions(), transforms():  # This is no part of the step, so nothing may see it.
                found = self.registry.scan((), module, is_later=is_later)
            self._unsettled += [saver for saver in found if saver not in self._savers]
            self._join(found, always=not is_later or len(on_demand.modules) < _MOST_ALWAYS)
            self._join(self.registry.generators)
            savers = [saver for saver in found if saver not in self._always]
            on_demand.modules[id(module)] = weakref.ref(module), savers
        if savers:
            on_demand.used.update(dict.fromkeys(savers))

    def _join(self, savers: Iterable[Saver], *, always: bool = True) -> None:
        for saver in savers:
            self._savers[saver] = None
            if always:
                self._always[saver] = None

    def settle(self) -> None:
        """Learns what the latest steps changed. The forward pass calls it between steps."""
        self._is_past_first_step = True
        if self._awaits_accelerator and (savers := device_generators(rewound=True)):
            self._awaits_accelerator = False  # A step has been the first to use it.
            self.registry.generators += savers
            self._join(savers)
        unsettled, self._unsettled = self._unsettled, []
        for saver in unsettled:
            saver.settle()
        modules = self._on_demand.modules
        for key, saver in self.registry.take_dead():  # A step made its object and dropped it.
            self._forget(saver)
            if key in modules and modules[key][0]() is None:
                del modules[key]

    def _forget(self, saver: Saver) -> None:
        for table in (self._savers, self._always, self._on_demand.used, self._on_demand.history):
            table.pop(saver, None)

    def finish(self, captured: Iterable[Tensor] = ()) -> None:
        """Ends the forward pass, and stops saving what it has not changed."""
        self.settle()
        self.contexts.finish()
        self._on_demand.used = {}
        tensors = (*self.registry.tensors.values(), *captured)
        leaves = {id(tensor): tensor for tensor in tensors if tensor.is_leaf}
        self._trainable = [(weakref.ref(leaf), leaf.requires_grad) for leaf in leaves.values()]
        self.registry.finish()
        self.writes.finish()
        for saver in [saver for saver in self._savers if not saver.finish()]:
            self._forget(saver)

    def after_failure(self, error: BaseException) -> None:
        """A loop that is refused leaves no trace. If the body raises, what it has done stands."""
        if is_refusal(error):
            self.roll_back()

    def roll_back(self) -> None:
        """Restores the start of the loop."""
        self.finish()
        # No snapshot holds gradients, so loading one would clear those that the body adds to.
        grads = [(t, t.grad) for t in self.registry.tensors.values() if t.is_leaf]
        self.writes.roll_back()
        for saver in self._savers:
            saver.load(saver.baseline)
        for tensor, grad in grads:
            if tensor.grad is not grad:
                tensor.grad = grad

    # Snapshots.

    def _in_every_snapshot(self) -> tuple[Saver, ...]:
        """The writes come last, since a small named tensor may lie on one of their storages."""
        return (*self._always, self.writes)

    @property
    def nbytes(self) -> int:
        """What one more snapshot is expected to hold."""
        return sum(saver.nbytes for saver in (*self._in_every_snapshot(), *self._on_demand.used))

    def save(self) -> Snapshot:
        on_demand = self._on_demand
        values = {saver: saver.save() for saver in self._in_every_snapshot()}
        used = {saver: saver.save() for saver in on_demand.used if saver in self._savers}
        if self._replay is not None:
            loaded = self._replay.snapshot
            return Snapshot({**loaded.values, **values, **used}, loaded.time)
        on_demand.time, on_demand.used = on_demand.time + 1, {}
        for saver, value in used.items():
            on_demand.history.setdefault(saver, []).append((on_demand.time, value))
        return Snapshot(values, on_demand.time)

    def _load(self, saver: Saver, snapshot: Snapshot) -> None:
        if saver in snapshot.values:
            saver.load(snapshot.values[saver])
        else:
            saver.load(self._on_demand.value_at(snapshot.time, saver))

    # Replays.

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """The context of all the replays of one backward, with their backpropagation.

        It undoes the freezing and unfreezing of weights since the forward pass. If it fails, it
        leaves the generators as it found them.
        """
        flags = [
            (leaf, leaf.requires_grad, then)
            for ref, then in self._trainable
            if (leaf := ref()) is not None and leaf.is_leaf and not leaf.is_inference()
        ]
        with generator_lock():
            generators = [(saver, saver.save()) for saver in self.registry.generators]
        outer = self._collectors
        try:
            self._collectors = collectors_of(self.contexts, self.registry)
            # A module looks up its hooks before ours is called, so it cannot be loaded on demand.
            self._join(saver for saver in self.registry.modules() if saver.hooks_have_changed())
            for leaf, _, then in flags:
                leaf.requires_grad_(then)
            with sharing_the_generator_lock():
                yield
            self._end_backward(outer, flags)
        except BaseException:
            self._end_backward(outer, flags)  # An interrupt may have cut the call above short.
            with generator_lock():  # A hook or a surrogate loss may have drawn.
                for generator, snapshot in generators:
                    generator.load(snapshot)
            raise

    def _end_backward(
        self, collectors: list[Saver], flags: list[tuple[Tensor, bool, bool]]
    ) -> None:
        """It does no harm to call this again."""
        self.restore()
        self.writes.end_backward()
        self.registry.variables.restore()
        self.contexts.restore()
        self._collectors = collectors
        for leaf, now, _ in flags:  # The body may have frozen a weight, too.
            if leaf.is_leaf:
                leaf.requires_grad_(now)

    def load(self, snapshot: Snapshot) -> None:
        """Puts `snapshot` in place until `restore`."""
        savers = self._in_every_snapshot()
        if self._replay is None:
            (lock := generator_lock()).acquire()
            self._replay = _Loaded(snapshot, {}, lock)
            for saver in (*self._collectors, *savers):
                self._replay.displaced[saver] = saver.save(live=True)
        self._replay, self._on_demand.used = self._replay._replace(snapshot=snapshot), {}
        for saver in savers:
            self._load(saver, snapshot)

    def restore(self) -> None:
        """Puts the caller's own state back. After an interrupt, another call does the rest."""
        self._on_demand.used = {}
        if (replay := self._replay) is None:
            return
        for saver in reversed(list(replay.displaced)):
            try:
                saver.load(replay.displaced[saver])
            except Exception:  # It would fail again, and the others are still to be restored.
                del replay.displaced[saver]
                raise
            del replay.displaced[saver]
        self._replay = None
        replay.lock.release()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """The context in which steps are replayed from the loaded snapshot."""
        # An earlier segment's replay may have filled the cache with tensors of its own.
        self.parametrizations.load(self.parametrizations.save())
        try:
            self.registry.variables.rewind()
            with (
                self.contexts.entered(),
                watching_module_calls(self._load_on_demand),
                self.writes.listening(),
            ):
                yield
        finally:
            self.registry.variables.restore()

    def in_context(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with the context variables of the loaded snapshot."""
        assert self._context.context is not None
        return self._context.context.run(function, *args)

    def _load_on_demand(self, module: nn.Module) -> None:
        self._lazy.repeat(module)
        used, replay = self._on_demand.used, self._replay
        for saver in self._on_demand.savers_of(module) or ():
            if replay and saver in self._savers and not (saver in used or saver in self._always):
                if saver not in replay.displaced:
                    replay.displaced[saver] = saver.save(live=True)
                used[saver] = None
                self._load(saver, replay.snapshot)
