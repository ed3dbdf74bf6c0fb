"""Holds what autograd saves, drops the oldest of it, and brings that back when backward asks."""

import bisect
import collections
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._replay.compare import Comparison
from .._replay.fingerprint import sketch_storage
from .._replay.readback import Sketch, read_back
from .._torch.modes import mode_switches, rounding_of, without_modes
from .._torch.objects import version
from .placement import Placement
from .replay import Recomputation
from .report import Usage
from .values import (
    BEHIND_THE_DISPATCHER,
    SHARDED,
    Memory,
    StoredValue,
    Value,
    View,
    Weak,
    nothing,
    whole,
)


class SavedValue:
    """One storage that autograd has saved, perhaps several times.

    As in plain autograd it stands for the storage and not for one version, so `value` follows a
    later write through `.data`. `base` is None while it is dropped.
    """

    __slots__ = (
        *("value", "nbytes", "base", "memory", "stored", "own_stored", "sketch", "why_kept"),
        "dtype",
        *("_owner", "__weakref__"),
    )

    def __init__(self, owner: "SavedTensors", memory: Memory, base: Tensor) -> None:
        self.value, self.memory, self._owner = memory.value, memory, owner
        self.nbytes, self.dtype = self.value.nbytes, base.dtype
        self.base: Tensor | None = base
        self.stored: Weak[StoredValue] = nothing  # A later block may have stored it.
        self.own_stored: StoredValue | None = None  # This is set if no operation can make it.
        self.sketch: Sketch | None = None
        self.why_kept: str | None = None
        owner.count += 1
        owner.usage.saved += self.nbytes
        owner.usage.resident += self.nbytes

    def sketch_of(self, base: Tensor) -> Sketch | None:
        is_typed = base.dtype is self.dtype
        sketch = sketch_storage(base if is_typed else whole(base.untyped_storage(), self.dtype))
        return None if sketch is None else read_back(sketch)

    def keep(self, base: Tensor, why: str) -> None:
        """From now on it cannot be computed again, and so stays in memory."""
        if self.why_kept is None:
            usage = self._owner.usage
            usage.resident -= self.nbytes * (self.base is not None)
            usage.add_stored(self.nbytes, why)
            self.base, self.why_kept = base, why

    def __del__(self) -> None:
        owner, usage = self._owner, self._owner.usage
        owner.count -= 1
        owner.has_emptied |= not owner.count
        usage.saved -= self.nbytes
        if self.why_kept is not None:
            usage.add_stored(-self.nbytes, self.why_kept)
        elif self.base is not None:
            usage.resident -= self.nbytes


class Packed:
    """What a node holds in place of one tensor. Without a `view`, `tensor` is that tensor itself.

    Otherwise `tensor` has only its version counter, which autograd does not check under hooks.
    """

    __slots__ = ("__weakref__", "mass", "node", "position", "saved", "tensor", "version", "view")

    def __init__(self, tensor: Tensor, saved: Any = None, view: View | None = None) -> None:
        self.tensor, self.version, self.saved, self.view = tensor, version(tensor), saved, view
        # Where it was saved: before which operation, after how many bytes, and for which node.
        self.position = self.mass = self.node = 0


class SavedTensors:
    """All that backward needs of one region. Autograd's nodes keep it alive, through `unpack`."""

    def __init__(self, usage: Usage, placement: Placement, *, verify: bool) -> None:
        self.usage, self.placement = usage, placement
        self.count = 0  # The number of `SavedValue`s that are alive.
        self.has_emptied = False  # This is set when the last of them dies.
        self.mass = 0  # The bytes of all that there have been.
        # While the region is open, this is told of each replay and of the values that it has made.
        self.on_replay: Callable[[Packed, dict[Value, Tensor]], None] | None = None
        self._comparison = Comparison() if verify else None
        self._packed: list[weakref.ref[Packed]] = []
        self._positions: list[int] = []  # The position of each of those.
        self._compact_at = 1024
        self._resident: collections.deque[weakref.ref[SavedValue]] = collections.deque()
        self._lock = threading.RLock()  # Backward has a thread for each device.
        weakref.finalize(self, placement.tier.close)

    def add(self, memory: Memory, base: Tensor) -> SavedValue:
        saved = SavedValue(self, memory, base)
        memory.saved = weakref.ref(saved)
        if (why := memory.value.why_kept or self.placement.why_kept(saved.nbytes)) is not None:
            saved.keep(base, why)
        else:
            self._sketch(saved, base)  # It is still in the processor's cache.
            self._resident.append(memory.saved)
            self.mass += saved.nbytes
            self.placement.largest = max(self.placement.largest, saved.nbytes)
        return saved

    def count_kept(self, packed: Packed, nbytes: int, why: str) -> None:
        """Reports a tensor that has no plain storage to follow, for as long as `packed` lives."""
        self.usage.add_kept(nbytes, why)
        self.usage.note_peak()
        self.placement.check()
        weakref.finalize(packed, self.usage.add_kept, -nbytes, why)

    def register(self, packed: Packed) -> None:
        self._packed.append(weakref.ref(packed))
        self._positions.append(packed.position)
        if len(self._packed) >= self._compact_at:
            alive = [p for ref in self._packed if (p := ref()) is not None]
            self._packed = list(map(weakref.ref, alive))
            self._positions = [p.position for p in alive]
            self._resident = collections.deque(r for r in self._resident if r() is not None)
            self._compact_at = 1024 + 2 * len(alive)

    def make_room(self) -> None:
        """Drops the oldest saved tensors, until the rest are within the allowance."""
        allowance = self.placement.allowance(self.mass)
        while self.usage.resident > allowance and self._resident:
            self._drop(self._resident.popleft()())
        self.usage.note_peak()
        self.placement.check()

    def unpack(self, packed: Packed) -> Tensor:
        if version(packed.tensor) != packed.version:
            shape = tuple((packed.view or packed.tensor).shape)
            raise CheckpointError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {shape} that autograd saved inside "
                "rematerialize. Call backward before the update, or update out of place."
            )
        if packed.view is None:
            return packed.tensor
        if (base := packed.saved.base) is None:
            with self._lock, without_modes():
                if (base := packed.saved.base) is None and (
                    base := self._find(packed.saved)
                ) is None:
                    base = self._replay(packed)
        functions, dispatch, transforms = mode_switches()
        with functions(), dispatch(), transforms():
            return packed.view.of(base)

    def _drop(self, saved: SavedValue | None) -> None:
        if saved is None or saved.base is None or saved.why_kept is not None:
            return
        if not saved.base.untyped_storage().resizable():  # NumPy has been given it meanwhile.
            saved.keep(saved.base, BEHIND_THE_DISPATCHER)
            return
        if saved.sketch is None:
            self._sketch(saved, saved.base)
        saved.base = None
        self.usage.resident -= saved.nbytes

    def _sketch(self, saved: SavedValue, base: Tensor) -> None:
        # An operator's further results may be workspaces, which it leaves partly uninitialised.
        operation = saved.value.operation
        is_checked = operation is not None and (
            saved.value.result <= 0 or operation.operator.has_indices
        )
        if self._comparison is not None and is_checked:
            saved.sketch = saved.sketch_of(base)

    def _find(self, saved: SavedValue) -> Tensor | None:
        """Its memory, if the program still holds that or a later block has stored it."""
        if (storage := saved.memory()) is not None:
            return whole(storage, torch.uint8)
        stored = saved.own_stored or saved.stored()
        return stored.get() if stored is not None and stored.is_held else None

    def _replay(self, packed: Packed) -> Tensor:
        """Recomputes the saved tensor, with those that backward will ask for next."""
        while self._resident:  # Backward has passed these.
            self._drop(self._resident.popleft()())
        position = min(packed.position, packed.saved.value.position)
        first_position, first_mass, masses = self.placement.plan(position, packed.mass)
        wanted = self._neighbours(packed, first_position, first_mass)
        work = Recomputation({saved.value for saved in wanted})
        cuts = self.placement.choose_cuts(work, masses) if masses else ()
        checks = {saved.value: functools.partial(self._verify, saved) for saved in wanted}
        if self._comparison is not None:
            self._comparison.rounding = _coarsest([self._comparison.rounding, *_roundings(work)])
        bases = work.run(self.usage, checks, cuts, self.placement.store)
        if self._comparison is not None:
            self._comparison.finish_with_backward()
        for saved in wanted:
            saved.base = bases[saved.value]
            self.usage.resident += saved.nbytes
            self._resident.appendleft(weakref.ref(saved))
        self.placement.check()
        if self.on_replay is not None:
            self.on_replay(packed, bases)
        return bases[packed.saved.value]

    def _neighbours(self, packed: Packed, first_position: int, first_mass: int) -> list[SavedValue]:
        """The dropped tensors of the same node, and those saved since that position and mass."""
        wanted = {packed.saved: None}
        for index in reversed(range(bisect.bisect_right(self._positions, packed.position + 1))):
            if self._positions[index] < min(first_position, packed.position - 1):
                break
            if (other := self._packed[index]()) is None or other.node > packed.node:
                continue
            saved = other.saved
            is_near = other.mass > first_mass and saved.value.position >= first_position
            if other.node != packed.node and other.mass <= first_mass:
                break
            if (is_near or other.node == packed.node) and self._is_missing(saved):
                wanted[saved] = None
        return list(wanted)

    def _is_missing(self, saved: SavedValue) -> bool:
        stored = saved.stored()
        is_stored = saved.own_stored is not None or (stored is not None and stored.is_held)
        return saved.base is None and saved.memory() is None and not is_stored

    def _verify(self, saved: SavedValue, base: Tensor) -> None:
        if self._comparison is None or saved.sketch is None or saved.value.operation is None:
            return
        name, expected = saved.value.operation.operator.name, saved.sketch

        def refusal(difference: float) -> CheckpointError:
            return CheckpointError(
                f"replaying the rematerialized code gave another result of {name} than the forward "
                f"pass (relative difference {difference:.2g}). A tensor was changed where PyTorch "
                "cannot see it: through .data or NumPy after the region, or by a foreign kernel "
                "that writes to an existing tensor. Update a clone, or register the kernel with "
                f"torch.library.custom_op. {SHARDED} If kernels are not deterministic and the code "
                "amplifies that, use torch.use_deterministic_algorithms(True) or verify=False."
            )

        actual = saved.sketch_of(base)
        assert actual is not None
        # On an accelerator, rounding may rightly change a few elements of a mask or an index.
        is_exact = base.is_cpu or saved.dtype.is_floating_point or saved.dtype.is_complex
        self._comparison.compare(
            expected, actual, saved.dtype if is_exact else torch.float16, refusal
        )


def _roundings(work: Recomputation) -> Iterator[torch.dtype | None]:
    """The low precisions among the operations, whose rounding reaches all later results."""
    for operation in work.operations:
        if operation.operator.is_flagged:
            dtypes = {view.dtype for *_, view in operation.inputs}
            yield from dtypes & {torch.float16, torch.bfloat16}
            yield rounding_of(operation.flags, has_convolution="conv" in operation.operator.name)


def _coarsest(dtypes: list[torch.dtype | None]) -> torch.dtype | None:
    return max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps, default=None)
