"""The replay state: what a body reads and changes outside its explicit state."""

import contextlib
import itertools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import CheckpointError
from .._objects import reachable
from .._tensors import SMALL, is_plain, nbytes
from .._torch.objects import module_tables
from .._torch.patches import watching_module_calls
from .._tree import Structure, is_stateful
from .generators import GeneratorSaver, default_generators, generator_saver
from .savers import ModuleSaver, Saver, StateDictSaver, TensorSaver, fork

Snapshot = dict[Saver, Any]

# A body can reach the whole program. What lies beyond these limits is left to verification.
_MOST_OBJECTS, _WIDEST_CONTAINER = 1000, 256


class ReplayState:
    """Finds, saves and restores the generators, modules and tensors that a body can reach.

    It also remembers autocast and the default device and dtype. A snapshot of it is stored beside
    each state, and is loaded before the steps from that state are replayed.
    """

    def __init__(self, body: Any, preserve: Iterable[Any] = ()) -> None:
        self.generators: list[GeneratorSaver] = default_generators()
        self.tensors: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        # Each saver's first snapshot. It is also used for stored states that predate the saver.
        self._baselines: Snapshot = {saver: saver.save() for saver in self.generators}
        # By the id of each object: a weak reference to it or the object itself, and its saver.
        self._met: dict[int, tuple[Any, Saver | None]] = {}
        self._called: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._unsettled: list[tuple[Saver, bool]] = []
        self._autocast = _autocast_state()
        self._defaults = _defaults()
        for item in preserve:
            self.preserve(item)
        self._reached = self._scan(body)
        self._trainable: list[tuple[weakref.ref[Tensor], bool]] = []

    def preserve(self, item: Any) -> None:
        """Saves all of `item` from now on, whatever its size."""
        if isinstance(item, nn.Module):
            for tensor in item.buffers():
                self._add_tensor(tensor, buffer_of=item, insist=True)
            for part in (*item.parameters(), *item.modules()):
                self._add(part, insist=True)
            for module in item.modules():
                if type(module).get_extra_state is not nn.Module.get_extra_state:
                    self._join(object(), StateDictSaver(_ExtraState(module)))
        else:
            self._add(item, insist=True)

    def adopt(self, state: Structure) -> None:
        """Saves from now on the modules, generators and state-dict owners in a state."""
        for _, leaf in state.leaves(""):
            if isinstance(leaf.detail, nn.Module):
                self._scan(leaf.detail)
            elif is_stateful(leaf.detail):
                self._add(leaf.detail, insist=True)

    @contextlib.contextmanager
    def watching_modules(self) -> Iterator[None]:
        """Starts to save each module that this thread calls, before the call can change it."""

        def before_call(module: nn.Module) -> None:
            if module not in self._called:
                self._called.add(module)
                _refuse_sharded(module)
                if not self._knows(module):
                    self._scan(module)

        with watching_module_calls(before_call):
            yield

    def settle(self) -> None:
        """Learns what the latest steps changed. The forward pass calls it between steps."""
        if not self._unsettled:
            return
        for saver, insist in self._unsettled:
            if isinstance(saver, TensorSaver) and not saver.settle(insist=insist):
                self._baselines[saver] = saver.save()
            elif isinstance(saver, ModuleSaver):
                # It may have been met inside a `functional_call`, with borrowed parameters.
                now = saver.save().parameters
                self._baselines[saver] = self._baselines[saver]._replace(parameters=now)
        self._unsettled.clear()
        for key, (held, kept) in list(self._met.items()):
            if isinstance(held, weakref.ref) and held() is None:  # A step made and dropped it.
                del self._met[key]
                self._baselines.pop(kept, None)  # type: ignore[arg-type]

    def finish(self, captured: Iterable[Tensor] = ()) -> None:
        """Ends the forward pass, and stops saving the tensors that it did not change."""
        self.settle()
        leaves = {id(t): t for t in (*self.tensors.values(), *captured) if t.is_leaf}
        self._trainable = [(weakref.ref(leaf), leaf.requires_grad) for leaf in leaves.values()]
        for saver in list(self._baselines):
            if isinstance(saver, (TensorSaver, ModuleSaver)):
                saver.notice()
            if isinstance(saver, TensorSaver) and saver.idle:
                del self._baselines[saver]

    def roll_back(self) -> None:
        """Restores the start of the loop, after a forward pass that has failed."""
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
        return sum(saver.nbytes for saver in self._baselines)

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        """What autocast rounds to, if it is on."""
        return next((dtype for _, dtype, enabled, _ in self._autocast[::-1] if enabled), None)

    def save(self, live: bool = False) -> Snapshot:
        return {saver: saver.save(live) for saver in self._baselines}

    def load(self, snapshot: Snapshot) -> None:
        """Restores `snapshot`. The empty one stands for the start of the loop."""
        for saver, baseline in self._baselines.items():
            saver.load(snapshot.get(saver, baseline))

    def fork(self) -> contextlib.AbstractContextManager[None]:
        """On exit, restores the replay state to what it was on entry."""
        return fork(self._baselines)

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        """Autocast as it was in the forward pass."""
        with contextlib.ExitStack() as stack:
            for then, now in zip(self._autocast, _autocast_state()):
                if then != now:
                    stack.enter_context(torch.autocast(*then))
            yield

    @contextlib.contextmanager
    def defaults(self) -> Iterator[None]:
        """The default device and dtype as they were in the forward pass."""
        (device, dtype), (present_device, present_dtype) = self._defaults, _defaults()
        with contextlib.ExitStack() as stack:
            if device != present_device:  # This is a function mode, which slows every operation.
                stack.enter_context(device)
            if dtype != present_dtype:
                stack.callback(torch.set_default_dtype, present_dtype)
                torch.set_default_dtype(dtype)
            yield

    @contextlib.contextmanager
    def trainable_as_before(self) -> Iterator[None]:
        """Undoes the freezing and unfreezing of weights since the forward pass."""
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
        """Those of `tensors` that the body could reach in the forward pass, and a replay cannot."""
        suspects = [tensor for tensor in tensors if id(tensor) in self._reached]
        if not suspects:
            return []
        with self.fork():
            self.load({})
            found = set(map(id, _surroundings(body)))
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
            self._join(item, ModuleSaver(item))
            for buffer in module_tables(item)[1].values():
                if buffer is not None:
                    self._add_tensor(buffer, buffer_of=item)
        elif (saver := generator_saver(item)) is not None:
            self.generators.append(saver)
            self._join(item, saver)
        elif insist:
            self._join(item, StateDictSaver(item))

    def _add_tensor(
        self, tensor: Tensor, *, buffer_of: nn.Module | None = None, insist: bool = False
    ) -> None:
        if self._knows(tensor) or nn.parameter.is_lazy(tensor):
            return
        # A tensor that a `torch.func` transform has wrapped ends with that transform.
        if torch.func.debug_unwrap(tensor, recurse=False) is not tensor:
            return
        self.tensors[id(tensor)] = tensor
        if not is_plain(tensor) or not tensor.is_leaf or tensor.is_meta or tensor.is_inference():
            return
        small = nbytes([tensor]) <= SMALL
        if buffer_of is not None:
            statistics = buffer_of.training and (small or tensor.dim() == 1)
            saver = TensorSaver(tensor, copied=True, silent=statistics)
        else:
            weight = tensor.requires_grad or isinstance(tensor, nn.Parameter)
            saver = TensorSaver(tensor, copied=insist or (small and not weight))
        self._join(tensor, saver, insist)

    def _join(self, item: Any, saver: Saver, insist: bool = False) -> None:
        _, dead = self._met.get(id(item), (None, None))
        if dead is not None:
            self._baselines.pop(dead, None)
            self._unsettled = [entry for entry in self._unsettled if entry[0] is not dead]
        weak = isinstance(item, (Tensor, nn.Module))
        self._met[id(item)] = (weakref.ref(item) if weak else item, saver)
        self._baselines[saver] = saver.save()
        self._unsettled.append((saver, insist))


class _ExtraState:
    def __init__(self, module: nn.Module) -> None:
        self.state_dict, self.load_state_dict = module.get_extra_state, module.set_extra_state


def _surroundings(root: Any) -> Iterator[Any]:
    walk = itertools.islice(reachable([root], _WIDEST_CONTAINER), _MOST_OBJECTS)
    return (found.item for found in walk)


def _autocast_state() -> list[tuple[str, torch.dtype, bool, bool]]:
    accelerator = torch.accelerator.current_accelerator()
    cached = torch.is_autocast_cache_enabled()
    return [
        (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind), cached)
        for kind in (["cpu"] if accelerator is None else ["cpu", accelerator.type])
        if torch.amp.is_autocast_available(kind)
    ]


def _defaults() -> tuple[torch.device, torch.dtype]:
    # Backward suspends the default device, but `get_default_device` would still report it.
    return torch.empty(0).device, torch.get_default_dtype()


def _refuse_sharded(module: nn.Module) -> None:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is not None and isinstance(module, (fsdp.FSDPModule, fsdp.FullyShardedDataParallel)):
        raise CheckpointError(
            f"the body calls {type(module).__name__}, which is sharded on its own, so every replay "
            "would gather and reduce its weights again. Apply fully_shard to a module around the "
            "loop and not to those inside it."
        )
