"""The replay state: what a body reads and changes outside its explicit state."""

import bisect
import contextlib
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._torch.modes import mode_switches
from .._torch.objects import runs_on_cudnn
from .._torch.patches import watching_module_calls
from .._tree import is_stateful
from .contexts import Conditions
from .generators import GeneratorSaver, device_generators, sharing_the_turn, turn_at_the_generators
from .lazy_modules import InitialisationDraws
from .modules import ModuleSaver
from .registry import Inventory, contents_savers
from .savers import ContextSaver, ParametrizationSaver, Saver
from .tensors import TensorSaver

T = TypeVar("T")

_MOST_EARLY = 64  # This many called modules are in every snapshot, whenever they are first called.
_CONVOLUTIONS = (
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)


class Snapshot(NamedTuple):
    """The replay state at one position. The default stands for the start of the loop."""

    values: dict[Saver, Any] = {}  # noqa: RUF012
    time: int = 0  # How many snapshots the forward pass had taken. See `ReplayState._history`.


class ReplayState:
    """Saves and restores the generators, modules and tensors that a body can reach.

    A snapshot is stored beside each state, and is loaded before the steps from there are replayed.

    What the first step reaches is in every snapshot. But there may be thousands of modules, one for
    each step. Those are *late*: each is saved only after steps that have called it, and is loaded
    only when a replay calls it.
    """

    def __init__(
        self, roots: Iterable[Any], preserve: Iterable[Any] = (), budget: int | None = None
    ) -> None:
        self.conditions = Conditions()
        self.calls_a_convolution = False  # A frozen one leaves no node in the graph.
        self.inventory = Inventory(budget)
        self.parametrizations, self._context = ParametrizationSaver(), ContextSaver()
        self._lazy = InitialisationDraws(self.inventory.generators)
        # Each saver's first snapshot. It is also used for stored states that predate the saver.
        self._baselines: dict[Saver, Any] = {}
        self._always: dict[Saver, None] = {}
        self._called: dict[int, tuple[weakref.ref[nn.Module], list[Saver]]] = {}  # Its late savers.
        self._touched: dict[Saver, None] = {}  # The late savers used since the last save or load.
        self._history: dict[Saver, list[tuple[int, Any]]] = {}  # Late savers' values, by `time`.
        self._unsettled: list[Saver] = []
        self._met_in_step: list[Saver] = []
        self._first_step, self._time, self._finished = True, 0, False
        self._trainable: list[tuple[weakref.ref[Tensor], bool]] = []
        self._collectors: list[Saver] = []
        self._turn: Any = None  # This lock is held from `load` to `restore`.
        self._has_device_generators = (
            bool(device_generators()) or torch.accelerator.current_accelerator() is None
        )
        self._loaded = Snapshot()
        self._displaced: dict[Saver, Any] | None = None  # The caller's state, during a replay.
        self._join([*self.inventory.generators, self.parametrizations, self._context])
        for item in preserve:
            self._join(self.inventory.preserve(item))
        self._join(self.inventory.scan(roots, None, late=False))

    # The forward pass.

    def adopt(self, values: Iterable[Any]) -> None:
        """Saves from now on the modules, generators and state-dict owners in a state's values."""
        for value in filter(is_stateful, values):
            if not isinstance(value, nn.Module):
                self._join(self.inventory.preserve(value))
            elif not self.inventory.knows(value):
                self._join(self.inventory.scan([value], None, late=not self._first_step))

    def watching_modules(self) -> contextlib.AbstractContextManager[None]:
        """Starts to save each module that this thread calls, before the call can change it."""
        return watching_module_calls(self._meet)

    def _meet(self, module: nn.Module) -> None:
        known, late = self._called.get(id(module), (None, []))
        if known is None or known() is not module:
            _refuse_sharded(module)
            _refuse_hidden_dropout(module)
            self.calls_a_convolution |= isinstance(module, _CONVOLUTIONS)
            if self._lazy.defer(module, self._meet):
                return
            functions, _, transforms = mode_switches()
            with functions(), transforms():  # This is no part of the step, so nothing may see it.
                savers = self.inventory.scan((), module, late=not self._first_step)
                self._met_in_step += [saver for saver in savers if saver not in self._baselines]
                self._join(savers, late=not self._first_step and len(self._called) >= _MOST_EARLY)
            late = [saver for saver in savers if saver not in self._always]
            self._called[id(module)] = weakref.ref(module), late
        if late:
            self._touched.update(dict.fromkeys(late))

    def _join(self, savers: Iterable[Saver], *, late: bool = False) -> None:
        for saver in savers:
            if saver not in self._baselines:
                own = isinstance(saver, (TensorSaver, ModuleSaver))
                self._baselines[saver] = None if own else saver.save()
            if not late or isinstance(saver, GeneratorSaver):
                self._always[saver] = None
            self._unsettled.append(saver)

    def settle(self) -> None:
        """Learns what the latest steps changed. The forward pass calls it between steps."""
        self._first_step = False
        if not self._has_device_generators and (savers := device_generators(rewound=True)):
            # A step has been the first to use the accelerator.
            self._has_device_generators = True
            self.inventory.generators += savers
            self._baselines.update({saver: saver.first for saver in savers})
            self._join(savers)
        for saver in self._unsettled:
            if isinstance(saver, TensorSaver):
                saver.settle()
        for saver in self._met_in_step:
            if isinstance(saver, ModuleSaver):
                saver.forget_borrowed_tensors()
        self._unsettled, self._met_in_step = [], []
        for key, saver in self.inventory.take_dead():  # A step made its object and dropped it.
            self._forget(saver)
            if key in self._called and self._called[key][0]() is None:
                del self._called[key]

    def _forget(self, saver: Saver) -> None:
        for table in (self._baselines, self._always, self._touched, self._history):
            table.pop(saver, None)

    def finish(self, captured: Iterable[Tensor] = ()) -> None:
        """Ends the forward pass, and stops saving the tensors that it did not change."""
        self.settle()
        self.conditions.finish()
        self._finished, self._touched = True, {}
        tensors = (*self.inventory.tensors.values(), *captured)
        leaves = {id(tensor): tensor for tensor in tensors if tensor.is_leaf}
        self._trainable = [(weakref.ref(leaf), leaf.requires_grad) for leaf in leaves.values()]
        self.inventory.variables.finish()
        self.parametrizations.finish()
        for saver in list(self._baselines):
            if isinstance(saver, ModuleSaver):
                saver.finish()
            elif isinstance(saver, TensorSaver):
                saver.finish(insist=saver in self.inventory.insisted)
                if saver.idle:
                    self._forget(saver)

    def roll_back(self) -> None:
        """Restores the start of the loop, after a forward pass that has failed."""
        self.finish()
        # No snapshot holds gradients, so loading one would clear those that the body adds to.
        grads = [(t, t.grad) for t in self.inventory.tensors.values() if t.is_leaf]
        for saver in self._baselines:
            saver.load(self._baseline(saver))
        for tensor, grad in grads:
            if tensor.grad is not grad:
                tensor.grad = grad

    # Snapshots.

    @property
    def nbytes(self) -> int:
        """What one more snapshot is expected to hold."""
        return sum(saver.nbytes for saver in (*self._always, *self._touched))

    def save(self) -> Snapshot:
        values = {saver: saver.save() for saver in self._always}
        late = {saver: saver.save() for saver in self._touched if saver in self._baselines}
        if self._finished:
            return Snapshot({**self._loaded.values, **values, **late}, self._loaded.time)
        self._time, self._touched = self._time + 1, {}
        for saver, value in late.items():
            self._history.setdefault(saver, []).append((self._time, value))
        return Snapshot(values, self._time)

    def _baseline(self, saver: Saver) -> Any:
        own = isinstance(saver, (TensorSaver, ModuleSaver))
        return saver.baseline if own else self._baselines[saver]  # type: ignore[attr-defined]

    def _value(self, saver: Saver) -> Any:
        """What the loaded snapshot says of `saver`."""
        if saver in self._loaded.values:
            return self._loaded.values[saver]
        history = self._history.get(saver, ())
        count = bisect.bisect_right(history, self._loaded.time, key=lambda entry: entry[0])
        return history[count - 1][1] if count else self._baseline(saver)

    # Replays.

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Undoes the freezing and unfreezing of weights since the forward pass, and finds hooks.

        A replay calls a module's hooks again. If a hook has been removed since, or collects for a
        backward hook as in Opacus, then what it collects in the replay is taken out again.
        """
        hooks, modules = self.conditions.collecting_hooks(), []
        for saver in self._baselines:
            if isinstance(saver, ModuleSaver):
                if changed := saver.hooks_have_changed():
                    self._always[saver] = None  # A module looks up its hooks before ours is called.
                if (changed or saver.has_backward_hooks()) and (
                    module := saver.module()
                ) is not None:
                    hooks += saver.forward_hooks()
                    modules.append(module)
        self._collectors = contents_savers(hooks, modules) if hooks else []
        flags = [
            (leaf, leaf.requires_grad, then)
            for ref, then in self._trainable
            if (leaf := ref()) is not None and leaf.is_leaf and not leaf.is_inference()
        ]
        with turn_at_the_generators():
            generators = [(saver, saver.save()) for saver in self.inventory.generators]
        try:
            for leaf, _, then in flags:
                leaf.requires_grad_(then)
            with sharing_the_turn():
                yield
        except BaseException:
            self.restore()
            with turn_at_the_generators():  # A hook or a surrogate loss may have drawn.
                for generator, snapshot in generators:
                    generator.load(snapshot)
            raise
        finally:
            self.restore()
            self._collectors = []
            for leaf, now, _ in flags:  # The body may have frozen a weight, too.
                if leaf.is_leaf:
                    leaf.requires_grad_(now)

    def load(self, snapshot: Snapshot) -> None:
        """Puts `snapshot` in place until `restore`."""
        if self._displaced is None:
            self._turn = turn_at_the_generators()
            self._turn.acquire()
            savers = (*self._always, *self._collectors)
            self._displaced = {}
            for saver in savers:
                self._displaced[saver] = saver.save(live=True)
        self._loaded, self._touched = snapshot, {}
        for saver in self._always:
            saver.load(self._value(saver))

    def restore(self) -> None:
        """Puts the caller's own state back."""
        displaced, self._displaced, self._loaded, self._touched = (
            self._displaced,
            None,
            Snapshot(),
            {},
        )
        if displaced is not None:
            try:
                for saver, value in displaced.items():
                    saver.load(value)
            finally:
                self._turn.release()

    @contextlib.contextmanager
    def replaying(self) -> Iterator[None]:
        """The context in which steps are replayed from the loaded snapshot."""
        # An earlier segment's replay may have filled the cache with tensors of its own.
        self.parametrizations.load(self.parametrizations.save())
        with (
            self.conditions.entered(),
            self.inventory.variables.as_before(),
            watching_module_calls(self._load_late),
        ):
            yield

    def in_context(self, function: Callable[..., T], *args: Any) -> T:
        """Calls `function` with the context variables of the loaded snapshot."""
        assert self._context.context is not None
        return self._context.context.run(function, *args)

    def _load_late(self, module: nn.Module) -> None:
        self._lazy.repeat(module)
        known, late = self._called.get(id(module), (None, []))
        if known is None or known() is not module or self._displaced is None:
            return
        for saver in late:
            if saver in self._baselines and not (saver in self._touched or saver in self._always):
                if saver not in self._displaced:
                    self._displaced[saver] = saver.save(live=True)
                self._touched[saver] = None
                saver.load(self._value(saver))


def _refuse_sharded(module: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
        raise CheckpointError(
            f"the body calls {type(module).__name__}, which is sharded on its own, so every replay "
            "would gather and reduce its weights again. Apply fully_shard to a module around the "
            "loop and not to those inside it."
        )


def _refuse_hidden_dropout(module: nn.Module) -> None:
    has_dropout = isinstance(module, nn.RNNBase) and module.dropout and module.num_layers > 1
    if has_dropout and module.training and runs_on_cudnn(module):
        raise CheckpointError(
            f"the body calls {type(module).__name__} with dropout between its layers, which cuDNN "
            "draws from a buffer of its own that no replay can restore. Use single layers with "
            "nn.Dropout between them, or enter torch.backends.cudnn.flags(enabled=False)."
        )
