"""The state around a body: finds it, takes snapshots of it, and restores them."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._internals.interception import watching_module_calls
from .._internals.objects import module_tables
from .._reach import reachable
from .._state import is_stateful
from .._tensors import SMALL, is_plain, nbytes
from .keepers import Keeper, ModuleKeeper, StateDictKeeper, TensorKeeper
from .streams import Stream, global_streams, stream_of

Snapshot = dict[Keeper, Any]

# A body can reach the whole program. What lies beyond these limits is left to verification.
_MOST_OBJECTS, _WIDEST_CONTAINER = 1000, 256


class Ambient:
    """Random streams, autocast, and the modules, generators and tensors that a body can reach."""

    def __init__(self, body: Any, preserve: Iterable[Any] = ()) -> None:
        self.streams: list[Stream] = global_streams()
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # A keeper that joins late stands in older snapshots with the state that it joined with.
        self._baselines: Snapshot = {stream: stream.save() for stream in self.streams}
        self._met: dict[int, tuple[Any, Keeper | None]] = {}  # a weak reference, or the object
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._unsettled: list[tuple[Keeper, bool]] = []
        self._autocast = _autocast_state()
        self._defaults = _defaults()
        for item in preserve:
            self.preserve(item)
        self._reached = self._scan(body)
        self._trainable: list[tuple[weakref.ref[Tensor], bool]] = []

    def preserve(self, item: Any) -> None:
        """Keeps all of `item`, whatever its size."""
        if isinstance(item, nn.Module):
            for tensor in item.buffers():
                self._add_tensor(tensor, buffer_of=item, insist=True)
            for part in (*item.parameters(), *item.modules()):
                self._add(part, insist=True)
            for module in item.modules():
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    self._join(object(), StateDictKeeper(_ExtraState(module)))
        else:
            self._add(item, insist=True)

    def adopt(self, value: Any) -> None:
        """Keeps a module, generator or state-dict owner that is carried in the state."""
        if isinstance(value, nn.Module):
            self._scan(value)
        elif is_stateful(value):
            self._add(value, insist=True)

    @contextlib.contextmanager
    def watching_modules(self) -> Iterator[None]:
        """Meets each module that this thread calls, before it can change."""

        def before_call(module: nn.Module) -> None:
            if module not in self._called:
                self._called.add(module)
                _refuse_sharded(module)
                if not self._knows(module):
                    self._scan(module)

        with watching_module_calls(before_call):
            yield

    def settle(self) -> None:
        """Call between the steps of the first pass."""
        if not self._unsettled:
            return
        for keeper, insist in self._unsettled:
            if isinstance(keeper, TensorKeeper) and not keeper.settle(insist=insist):
                self._baselines[keeper] = keeper.save()
            elif isinstance(keeper, ModuleKeeper):
                # It may have been met inside a `functional_call`, with borrowed parameters.
                now = keeper.save().parameters
                self._baselines[keeper] = self._baselines[keeper]._replace(parameters=now)
        self._unsettled.clear()
        for key, (held, kept) in list(self._met.items()):
            if isinstance(held, weakref.ref) and held() is None:  # made and dropped by a step
                del self._met[key]
                self._baselines.pop(kept, None)  # type: ignore[arg-type]

    def finish(self, captured: Iterable[Tensor] = ()) -> None:
        """Call when the first pass is over: forgets the tensors that it left alone."""
        self.settle()
        leaves = {id(t): t for t in (*self.tensors.values(), *captured) if t.is_leaf}
        self._trainable = [(weakref.ref(leaf), leaf.requires_grad) for leaf in leaves.values()]
        for keeper in list(self._baselines):
            if isinstance(keeper, (TensorKeeper, ModuleKeeper)):
                keeper.notice()
            if isinstance(keeper, TensorKeeper) and keeper.idle:
                del self._baselines[keeper]

    def roll_back(self) -> None:
        """Call when the first pass has failed."""
        self.finish()
        # No snapshot holds gradients, so loading one would clear those that the body adds to.
        grads = [(tensor, tensor.grad) for tensor in self.tensors.values() if tensor.is_leaf]
        self.load({})
        for tensor, grad in grads:
            if tensor.grad is not grad:
                tensor.grad = grad

    @property
    def nbytes(self) -> int:
        """What one more snapshot is expected to hold."""
        return sum(keeper.nbytes for keeper in self._baselines)

    @property
    def coarsest_dtype(self) -> torch.dtype | None:
        """What autocast rounds to, if it is on."""
        return next((dtype for _, dtype, enabled, _ in self._autocast[::-1] if enabled), None)

    def save(self, live: bool = False) -> Snapshot:
        return {keeper: keeper.save(live) for keeper in self._baselines}

    def load(self, snapshot: Snapshot) -> None:
        """Restores `snapshot`. The empty one stands for the start of the loop."""
        for keeper, baseline in self._baselines.items():
            keeper.load(snapshot.get(keeper, baseline))

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Autocast as it was in the first pass."""
        with contextlib.ExitStack() as stack:
            for then, now in zip(self._autocast, _autocast_state()):
                if then != now:
                    stack.enter_context(torch.autocast(*then))
            yield

    @contextlib.contextmanager
    def defaults(self) -> Iterator[None]:
        """The default device and dtype as they were in the first pass."""
        (device, dtype), (present_device, present_dtype) = self._defaults, _defaults()
        with contextlib.ExitStack() as stack:
            if device != present_device:  # a function mode, which slows every operation
                stack.enter_context(device)
            if dtype != present_dtype:
                stack.callback(torch.set_default_dtype, present_dtype)
                torch.set_default_dtype(dtype)
            yield

    @contextlib.contextmanager
    def trainable_as_before(self) -> Iterator[None]:
        """Undoes the freezing and unfreezing of weights since the first pass."""
        flipped = [
            (leaf, flag)
            for ref, flag in self._trainable
            if (leaf := ref()) is not None and leaf.requires_grad != flag and leaf.is_leaf
        ]
        try:
            for leaf, flag in flipped:
                leaf.requires_grad_(flag)
            yield
        finally:
            for leaf, flag in flipped:
                leaf.requires_grad_(not flag)

    def out_of_reach(self, body: Any, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those of `tensors` that the body could reach in the first pass, and a replay cannot."""
        suspects = [tensor for tensor in tensors if id(tensor) in self._reached]
        if not suspects:
            return []
        live = self.save(live=True)
        try:
            self.load({})
            found = set(map(id, _surroundings(body)))
        finally:
            self.load(live)
        return [t for t in suspects if id(t) not in found] if len(found) < _MOST_OBJECTS else []

    def _scan(self, root: Any) -> set[int]:
        """Returns the ids of the tensors that it met."""
        items = list(_surroundings(root))
        for item in items:
            self._add(item, insist=False)
        return {id(item) for item in items if isinstance(item, Tensor)}

    def _knows(self, item: Any) -> bool:
        held, _ = self._met.get(id(item), (None, None))
        return (held() if isinstance(held, weakref.ref) else held) is item

    def _add(self, item: Any, *, insist: bool) -> None:
        if self._knows(item):
            return
        if isinstance(item, Tensor):
            self._add_tensor(item, insist=insist)
        elif isinstance(item, nn.Module):
            self._join(item, ModuleKeeper(item))
            for buffer in module_tables(item)[1].values():
                if buffer is not None:
                    self._add_tensor(buffer, buffer_of=item)
        elif (stream := stream_of(item)) is not None:
            self.streams.append(stream)
            self._join(item, stream)
        elif insist:
            self._join(item, StateDictKeeper(item))

    def _add_tensor(
        self, tensor: Tensor, *, buffer_of: nn.Module | None = None, insist: bool = False
    ) -> None:
        if self._knows(tensor) or nn.parameter.is_lazy(tensor):
            return
        if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:  # lives in one transform
            return
        self.tensors[id(tensor)] = tensor
        if not is_plain(tensor) or not tensor.is_leaf or tensor.is_meta or tensor.is_inference():
            return
        small = nbytes([tensor]) <= SMALL
        if buffer_of is not None:
            statistics = buffer_of.training and (small or tensor.dim() == 1)
            keeper = TensorKeeper(tensor, copied=True, silent=statistics)
        else:
            weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
            keeper = TensorKeeper(tensor, copied=insist or (small and not weight))
        self._join(tensor, keeper, insist)

    def _join(self, item: Any, keeper: Keeper, insist: bool = False) -> None:
        _, dead = self._met.get(id(item), (None, None))
        if dead is not None:
            self._baselines.pop(dead, None)
            self._unsettled = [entry for entry in self._unsettled if entry[0] is not dead]
        weak = isinstance(item, (Tensor, nn.Module))
        self._met[id(item)] = (weakref.ref(item) if weak else item, keeper)
        self._baselines[keeper] = keeper.save()
        self._unsettled.append((keeper, insist))


class _ExtraState:
    def __init__(self, module: nn.Module) -> None:
        self.state_dict, self.load_state_dict = module.get_extra_state, module.set_extra_state


def _surroundings(root: Any) -> Iterator[Any]:
    return itertools.islice(reachable([root], _WIDEST_CONTAINER), _MOST_OBJECTS)


def _autocast_state() -> list[tuple[str, torch.dtype, bool, bool]]:
    accelerator = torch.accelerator.current_accelerator()
    cached = torch.is_autocast_cache_enabled()
    return [
        (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cached)
        for kind in (["cpu"] if accelerator is None else ["cpu", accelerator.type])
        if torch.amp.is_autocast_available(kind)
    ]


def _defaults() -> tuple[torch.device, torch.dtype]:
    # Not `get_default_device`: backward suspends the default device, yet that still reports it.
    return torch.empty(0).device, torch.get_default_dtype()


def _refuse_sharded(module: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
        raise CheckpointError(
            f"the body calls {type(module).__name__}, which is sharded on its own, so every replay "
            "would gather and reduce its weights again. Apply fully_shard to a module around the "
            "loop and not to those inside it."
        )
