"""What the forward pass of one loop has kept: stored states, and perhaps its last recording."""

import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._restore.state import Snapshot
from .._storage import Held, Tier, duplicate, open_tier
from .._tensors import SMALL, is_plain, nbytes
from .._torch.objects import storage_address, version
from .._tree import Nest, Part, Structure
from .boundary.originals import Identities
from .segment import Recording


@dataclass
class _Checkpoint:
    structure: Structure
    requires_grad: list[bool]
    kept: list[Tensor | None]  # An entry is None if the tier, the cache or a region has it.
    held: Held | None
    snapshot: Snapshot
    identities: Identities
    # What an enclosing region has packed in place of entries of `kept`, by their indices.
    lent: dict[int, Any] = field(default_factory=dict)


class _Copy(NamedTuple):
    storage: weakref.ref[Any]
    version: int
    tensor: weakref.ref[Tensor] | None  # This is None if it was handed to the tier.


class Checkpoints:
    """Copies of the state at some positions, each with a snapshot of the replay state.

    A tensor is either handed to the storage `tier`, or copied where it is. `tail` is the graph of
    the last steps, if the forward pass kept it; the first backward takes it.

    In backward, the `cached` states that were last stored or loaded also stay on their device. One
    that is stored there is handed to the tier only when it leaves that cache.

    With `trusts_versions`, a large tensor whose version is the same counts as unchanged. A write
    through `.data` or by a foreign kernel raises no version, so that needs verification behind it.
    """

    def __init__(self, tier: Tier, cached: int = 0, *, trusts_versions: bool = True) -> None:
        self.tier, self._trusts_versions = tier, trusts_versions
        self.tail: Recording | None = None
        self._at: dict[int, _Checkpoint] = {}
        self._cached, self._is_loading = cached, False
        self._cache: dict[int, list[Tensor]] = {}  # The tensors for the tier, oldest use first.
        self._nbytes = [0]
        self._arrays: list[bytes] = []  # The large values of the latest state, such as NumPy's.
        # A loop-invariant tensor is copied once, however often the state is stored.
        self._copies: dict[tuple[Any, ...], _Copy] = {}

    def __iter__(self) -> Iterator[int]:
        return iter(sorted(self._at))

    def __len__(self) -> int:
        return len(self._at)

    @property
    def nbytes(self) -> int:
        """What the large tensors of the stored states take on their own devices."""
        return self._nbytes[0]

    def store(self, position: int, state: Nest, snapshot: Snapshot, identities: Identities) -> None:
        tensors = [tensor.detach() for tensor in state.tensors]
        # A large tensor that stays as it is would otherwise cross the bus with every state.
        stays = [not self.tier.offloads(t) or self._unchanged(t) is not None for t in tensors]
        kept = [self._copy(tensor) if stay else None for tensor, stay in zip(tensors, stays)]
        leaving = [tensor for tensor, copy in zip(tensors, kept) if copy is None]
        is_cached = bool(leaving and self._cached and self._is_loading)
        held = self.tier.put(leaving) if leaving and not is_cached else None
        flags = [tensor.requires_grad for tensor in state.tensors]
        self._at[position] = _Checkpoint(
            self._sharing_arrays(state.structure), flags, kept, held, snapshot, identities
        )
        self._remember(tensors, kept)
        if is_cached:
            self._use(position, list(map(duplicate, leaving)))

    def load(self, position: int) -> tuple[Nest, Snapshot]:
        stored = self._at[position]
        self._is_loading, returning = True, iter(self._returning(position))
        tensors = [next(returning) if copy is None else duplicate(copy) for copy in stored.kept]
        self._remember(tensors, stored.kept)
        for tensor, flag in zip(tensors, stored.requires_grad):
            if flag:
                tensor.requires_grad_()
        return Nest(tensors, stored.structure, {}), stored.snapshot

    def identities_at(self, position: int) -> Identities:
        return self._at[position].identities

    def layout_at(self, position: int) -> tuple[Structure, list[bool]]:
        return self._at[position].structure, self._at[position].requires_grad

    def copies_at(self, position: int) -> dict[int, Tensor]:
        """The tensors of that state which wait on their own device, by their indices."""
        return {i: copy for i, copy in enumerate(self._at[position].kept) if copy is not None}

    def lend(self, packed: Mapping[int, Any], unpack: Callable[[Any], Tensor]) -> None:
        """Holds what a region has packed in place of the copies with those ids, until backward."""
        self._unpack = unpack
        for stored in self._at.values():
            stored.lent = {i: packed[id(c)] for i, c in enumerate(stored.kept) if id(c) in packed}
            stored.kept = [None if id(copy) in packed else copy for copy in stored.kept]

    def take_back(self) -> None:
        for position in reversed(list(self)):
            stored = self._at[position]
            for index, packed in stored.lent.items():
                stored.kept[index] = self._unpack(packed)
            stored.lent = {}

    def prefetch(self, position: int) -> None:
        stored = None if position in self._cache else self._at.get(position)
        if stored is not None and stored.held is not None:
            stored.held.prefetch()

    def free(self, position: int) -> None:
        del self._at[position]
        self._cache.pop(position, None)

    def close(self, *, keep_start: bool) -> None:
        """Frees everything and leaves no file. State 0, if kept, waits in memory (invariant 5)."""
        start = self._at.get(0) if keep_start else None
        self.tail = None
        self._at.clear()
        self._cache.clear()
        self._copies.clear()
        self._arrays = []
        memory = open_tier("cpu")
        try:
            if start is not None:
                if start.held is not None and type(self.tier) is not type(memory):
                    start.held = memory.put(start.held.get())
                self._at[0] = start
        finally:
            self.tier.close()

    def _returning(self, position: int) -> list[Tensor]:
        """Fresh copies of the tensors of that state which belong to the tier."""
        if (tensors := self._cache.pop(position, None)) is None:
            held = self._at[position].held
            tensors = [] if held is None else held.get()
        if not (self._cached and tensors):
            return tensors
        self._use(position, tensors)
        return list(map(duplicate, tensors))

    def _use(self, position: int, tensors: list[Tensor]) -> None:
        if len(self._cache) == self._cached:
            leaving = self._cache.pop(oldest := next(iter(self._cache)))
            self._at[oldest].held = self._at[oldest].held or self.tier.put(leaving)
        self._cache[position] = tensors

    def _unchanged(self, tensor: Tensor) -> _Copy | None:
        """What is known of `tensor`, if it is as it was when a state was last stored or loaded."""
        known = self._copies.get(_window(tensor)) if is_plain(tensor) else None
        if (
            known is None
            or known.storage() is not tensor.untyped_storage()
            or known.version != version(tensor)
        ):
            return None
        if tensor.nbytes > SMALL and self._trusts_versions:
            return known
        # Batch norm updates its statistics without raising their version.
        copy = None if known.tensor is None else known.tensor()
        return known if copy is not None and tensor.is_cpu and torch.equal(tensor, copy) else None

    def _copy(self, tensor: Tensor) -> Tensor:
        known = self._unchanged(tensor)
        if known is not None and known.tensor is not None and (copy := known.tensor()) is not None:
            return copy
        copy = duplicate(tensor)
        if (size := nbytes([copy])) > SMALL:
            self._nbytes[0] += size
            weakref.finalize(copy, _subtract, self._nbytes, size)
        return copy

    def _sharing_arrays(self, structure: Structure) -> Structure:
        """A NumPy array is stored as its bytes. Those of a constant array are kept only once."""
        parts, earlier, self._arrays = list(structure.parts), self._arrays, []
        for index, (_, value, _, _) in enumerate(parts):
            if type(value) is bytes and len(value) > SMALL:
                self._arrays.append(next((same for same in earlier if same == value), value))
                parts[index] = Part("value", self._arrays[-1])
        return Structure(tuple(parts)) if self._arrays else structure

    def _remember(self, tensors: list[Tensor], kept: list[Tensor | None]) -> None:
        self._copies = {
            _window(tensor): _Copy(
                weakref.ref(tensor.untyped_storage()),
                version(tensor),
                None if copy is None else weakref.ref(copy),
            )
            for tensor, copy in zip(tensors, kept)
            if is_plain(tensor)
        }


def _subtract(total: list[int], size: int) -> None:
    total[0] -= size


def _window(tensor: Tensor) -> tuple[Any, ...]:
    return (
        storage_address(tensor),
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.is_conj(),
    )
