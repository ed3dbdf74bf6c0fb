"""The half of the recorder that autograd calls: its saved-tensor hooks."""

import bisect
import weakref
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from ..._tensors import storage_behind
from ..._torch import modes
from ..._torch.dispatch import hidden_from_dynamo
from ..._torch.functorch import has_dual_level
from ..._torch.graph import is_saving_its_tensors, next_node_number, node_number
from ..._torch.objects import version
from .record import Counts
from .recorder import Observer
from .replay import Replay
from .saved import Saved, SavedStorages, SavedTensor, Span


class Packed(NamedTuple):
    """What a node of autograd holds in place of one saved tensor."""

    entry: SavedTensor
    version: int  # Autograd leaves the check of versions to the hooks.
    position: int  # The latest operation when it was saved.
    running_total: int  # The bytes that had been saved by then.


class Recorder(Observer):
    def __init__(self, policy: Any, counts: Counts, verify: bool) -> None:
        super().__init__(policy, counts)
        self._saved = SavedStorages(policy, counts, verify)
        self._is_closed = False

    def drop(self, allowance: int, spared: Span) -> None:
        self._saved.drop(allowance, spared)

    def offload(self, nbytes: int, least_price: int, spared: Span) -> None:
        self._saved.offload(nbytes, least_price, spared)

    def keep_within(self, span: Span, why: str) -> None:
        self._saved.keep_within(span, why)

    def bytes_since_each(self, positions: list[int]) -> list[int]:
        sizes = [0] * len(positions)
        for saved in self._saved.droppable():
            if (index := bisect.bisect(positions, saved.position) - 1) >= 0:
                sizes[index] += saved.nbytes
        return sizes

    def bytes_by_price(self) -> tuple[dict[int, int], int]:
        sizes, largest = Counter[int](), 0
        for saved in self._saved.droppable():
            sizes[saved.price] += saved.nbytes
            largest = max(largest, saved.nbytes)
        return sizes, largest

    def set_contents(self, tensor: Tensor, contents: Any) -> None:
        memory = self._checked(tensor)
        memory.contents = contents
        if contents is not None and (saved := memory.saved()) is not None:
            self._saved.expect_unseen_writes(saved)

    def disown(self, tensor: Tensor) -> None:
        if (memory := self._storages.take(tensor.untyped_storage())) is not None:
            if (saved := memory.saved()) is not None:
                self._saved.exempt(saved)
            self._counts.ledger.remove(tensor.untyped_storage(), 0)

    def close(self) -> None:
        self._storages.clear()
        self._accountant.gradients.finish()
        self._is_closed = True
        with modes.without_function_modes(), modes.without_dispatch_modes():
            self._saved.settle()

    def introduce(self, tensor: Tensor) -> None:
        """Every result is known by the time that autograd saves it."""

    @hidden_from_dynamo
    def pack(self, tensor: Tensor) -> Any:
        with modes.without_function_modes(), modes.without_dispatch_modes():
            is_output, is_plain = self._is_output(tensor), storage_behind(tensor) is not None
        if not is_plain:
            inner = self._policy.parts_to_pack(tensor) if self._is_open else {}
            parts = {name: self.pack(part) for name, part in inner.items()}
            return self._policy.pack_unusual(tensor, is_output, parts)
        with modes.without_function_modes(), modes.without_dispatch_modes():
            saved = self._saved_for(tensor) if self._is_open else None
            if self._is_open and has_dual_level():
                self._policy.note_tangent(tensor)
            if is_output:  # A node must not hold its own output, which holds the node.
                entry = SavedTensor(saved, tensor.detach(), None)
            else:
                same = (e for e in (saved.tensors if saved else ()) if e.tensor is tensor)
                entry = next(same, SavedTensor(saved, tensor, (type(tensor), vars(tensor))))
            if saved is not None:
                saved.tensors.add(entry)
            return Packed(
                entry, version(tensor), self._latest_position(), self._counts.running_total
            )

    def unpack(self, packed: Any) -> Tensor:
        return self._unpack(packed, checks_version=True)

    def unpack_unchecked(self, packed: Any) -> Tensor:
        return self._unpack(packed, checks_version=False)

    def identity(self, packed: Any) -> Any:
        if not isinstance(packed, Packed):
            return self._policy.identity_of_unusual(packed)
        entry = packed.entry
        if entry.saved is not None:
            with modes.without_function_modes(), modes.without_dispatch_modes():
                self._saved.expect_unseen_writes(entry.saved)
        return entry.identity if entry.tensor is None or entry.identity is None else entry.tensor

    def revive(self, packed: Packed, tensor: Tensor) -> Tensor:
        entry = packed.entry
        with modes.without_function_modes(), modes.without_dispatch_modes():
            if (
                entry.tensor is None
                and entry.saved
                and entry.saved.storage is storage_behind(tensor)
            ):
                entry.tensor = tensor
                entry.saved.tensors.add(entry)
        return tensor if entry.tensor is None else entry.tensor

    def plan_replay(self, packed: Packed | None, span: Span, first_total: int) -> Replay:
        wanted = {s for s in self._saved.all if s.is_in(span) and s.running_total > first_total}
        if packed is not None and packed.entry.saved is not None:
            # A value from an earlier block would bring all of that block with it.
            wanted = {saved for saved in wanted if not 0 <= saved.value.position < span[0]}
            wanted.add(packed.entry.saved)
        return Replay(self._policy, self._counts, self._saved, wanted)

    def _latest_position(self) -> int:
        return max(self._cut_position, self._counts.operators - 1)

    def _is_output(self, tensor: Tensor) -> bool:
        """Whether the node that is saving `tensor` may be the one that has made it.

        Autograd makes a node, saves its inputs, runs the operator, and then saves its outputs.
        """
        if (node := tensor.grad_fn) is None:
            return False
        is_after_the_operator = next_node_number() == self._node_at_latest_operator
        is_newest = node_number(node) + 1 >= next_node_number()
        return is_after_the_operator or is_newest or is_saving_its_tensors(node)

    def _saved_for(self, tensor: Tensor) -> Saved | None:
        """Returns None for a tensor from outside the region, which is not worth following."""
        storage = tensor.untyped_storage()
        if self._storages.find(storage) is None and (why := self._policy.why_unknown(tensor)):
            self._storages.meet(storage).set_unknown(storage, why)
            self._accountant.count(self._storages.of(storage), storage, None)
        memory = self._checked(tensor)
        is_in_a_dataset = not storage.resizable() and 2 * tensor.nbytes < storage.nbytes()
        if memory.is_input or is_in_a_dataset:
            return None
        watch = None if memory.current(storage).is_incomplete else memory.contents
        if watch is not None and not watch.allows_read(tensor):
            memory.set_unknown(storage, self._policy.FOREIGN)
        value = memory.current(storage)
        if value.why_kept is None:
            self._store_if_needed(tensor, memory, value)
        if (saved := memory.saved()) is None:
            saved = self._saved.add(tensor, value, self._latest_position())
            memory.saved = weakref.ref(saved)
            if watch is not None:
                self._saved.expect_unseen_writes(saved)
        return saved

    @hidden_from_dynamo
    def _unpack(self, packed: Any, checks_version: bool) -> Tensor:
        if not isinstance(packed, Packed):
            parts = {name: self._unpack(part, False) for name, part in packed.parts.items()}
            return self._policy.unpack_unusual(packed, checks_version, parts)
        entry, saved = packed.entry, packed.entry.saved
        with modes.without_function_modes(), modes.without_dispatch_modes():
            tensor, view = entry.tensor, entry.view
            if checks_version and entry.version() != packed.version:
                shape = view.shape if tensor is None and view else entry.tensor.shape  # type: ignore[union-attr]
                raise self._policy.refusal("version", shape)
            first, last = self._counts.prepared
            if self._is_closed and not first <= packed.position <= last:
                self._policy.prepare(packed.position)
            if tensor is not None:
                return tensor
            view = entry.view
            assert saved is not None and view is not None
            while (storage := saved.storage) is None:  # Another thread may drop it again at once.
                self._policy.restore(
                    packed, packed.position, packed.running_total, saved.value.is_stored
                )
            if self._is_open and self._storages.find(storage) is None:
                memory = self._storages.meet(storage)
                memory.value, memory.saved = weakref.ref(saved.value), weakref.ref(saved)
            with modes.without_inference_mode():
                return view.on(storage, entry.version_alias)
