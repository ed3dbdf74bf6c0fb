"""Saves the storages from outside the loop that its steps write to, as the observer sees them."""

import contextlib
import ctypes
import functools
import sys
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any

from torch import Tensor, UntypedStorage

from .. import _native
from .._operators import tensors_among
from .._storage.buffers import is_for_transfers
from .._tensors import (
    LARGE,
    SMALL,
    covers_its_storage,
    is_taken_for_constant,
    is_weight,
    storage_behind,
    whole,
)
from .._torch.functorch import layers
from .._torch.modes import without_dispatch_modes, without_function_modes, without_modes
from .._torch.objects import storage_address
from .._torch.patches import dispatched_operators
from .._torch.patching import Listener, listen, stop_listening
from .._tree import tensors_in
from .registry import Registry
from .savers import Saver
from .storages import StorageSaver, Undo

_LIVE = object()  # This stands for the caller's own contents, which are copied only when needed.


class Writes(Saver):
    """Learns of each write just before it happens, and gives its storage a `StorageSaver`.

    There may be thousands, so a replay rewinds each only when it first uses it. Those that the
    first step writes to are rewound at once, for the sake of kernels that read them unseen.

    The `registry` is asked first, since it looks after small named tensors itself. With
    `keeps_all`, every storage is copied before its first write, so `roll_back` restores them all.
    `on_access` is given each tensor that the forward pass uses, and whether it writes to that.
    """

    def __init__(
        self, registry: Registry, keeps_all: bool, on_access: Callable[..., None] | None = None
    ) -> None:
        self.baseline = {}
        self._observer = _native.implementation().AccessObserver()
        self._registry, self._keeps_all = registry, keeps_all
        self._is_observing = self._is_finished = False
        # This and `_suspects` become weak with their first entry, which most regions never make.
        self._savers: MutableMapping[UntypedStorage, StorageSaver] = {}
        # The addresses of the storages that steps have read. A stale one costs only a copy.
        self._read: set[int | None] = set()
        # Large storages whose pointer a step has taken, each with its checksum from that time.
        self._suspects: MutableMapping[UntypedStorage, int] = {}
        self._of_first_step: list[StorageSaver] | None = None
        self._loaded: Mapping[StorageSaver, Any] = {}
        self._rewound: set[StorageSaver] = set()  # These have been rewound since the last `load`.
        self._undos: dict[StorageSaver, Undo] = {}  # These are for the replay that is under way.
        self._deferred: list[Undo] = []
        self._on_access = on_access

    @property
    def nbytes(self) -> int:
        return sum(saver.nbytes for saver in self._savers.values()) if self._savers else 0

    @property
    def has_seen_blanks(self) -> bool:
        """Whether a tensor that the steps have made may hold uninitialised memory."""
        return self._observer.blanks > 0

    @property
    def working_bytes(self) -> int:
        return sum(saver.working_bytes for saver in self._savers.values())

    @property
    def is_needed(self) -> bool:
        """Whether replays need the observer. One that changes the graph must be in every pass."""
        return bool(self._savers) or not self._observer.is_neutral

    def observing(self, carry: Any, *, may_be_new: bool) -> contextlib.AbstractContextManager[None]:
        """The context in which steps run from `carry`. Replays and kernels write to nothing new."""
        return self._observing(carry) if may_be_new or self.is_needed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _observing(self, carry: Any) -> Iterator[None]:
        for tensor in tensors_in(carry):
            self._observer.ignore(layers(tensor)[-1])
        try:
            self.start_observing()
            yield
        finally:
            self.stop_observing()

    def start_observing(self) -> None:
        self._is_observing = True
        self._observer.start(self._before_access)

    def stop_observing(self) -> None:
        self._is_observing = False
        self._observer.stop()

    def listeners(self) -> list[Listener]:
        """These show the observer what is no operator: NumPy, raw pointers and compiled code."""
        if self._is_finished and not self._savers:
            return []
        patches = _foreign_patches()
        listeners: list[Listener] = [
            (patches.numpy_calls, self._give_pointer),
            (patches.pointer_calls, self._give_pointer),
            (patches.version_raises, self._raise_versions),
            (dispatched_operators, self._before_access),
        ]
        if patches.inductor_calls.module in sys.modules:
            listeners.append((patches.inductor_calls, self._call_graph))
        return listeners

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        listeners = self.listeners()
        try:
            listen(listeners)
            yield
        finally:
            stop_listening(listeners)

    def settle(self) -> None:
        if self._of_first_step is None:
            self._of_first_step = list(self._savers.values())

    def finish(self) -> bool:
        self._is_finished, self._read = True, set()
        while self._suspects:
            storage, then = self._suspects.popitem()
            if storage not in self._savers and _checksum(storage) != then:
                with without_modes():  # It cannot be rewound, but a replay's writes can be undone.
                    saver = self._add_saver(storage, whole(storage))
                saver.is_read, saver.contents.is_pending = True, False
        for storage, saver in list(self._savers.items()):
            if not saver.finish():
                del self._savers[storage]
        return bool(self._savers)

    def save(self, live: bool = False) -> Any:
        if live:
            return _LIVE
        self._observer.forget()
        if not self._savers:
            return self.baseline
        savers = self._rewound if self._is_finished else self._savers.values()
        saved = {saver: saver.save() for saver in savers}
        with without_modes():
            for saver in self._rewound:  # A replay may stop before the step that reads it next.
                if saver.nbytes:
                    saver.copy()
        return {**self._loaded, **saved}

    def load(self, saved: Any) -> None:
        self._observer.forget()
        self._loaded, self._rewound = {} if saved is _LIVE else saved, set()
        if not (self._savers or self._undos):
            return
        self.end_backward()
        with without_modes():
            if saved is not _LIVE:
                for saver in self._of_first_step or ():
                    self._rewind(saver)
                return
            for saver, undo in list(self._undos.items()):
                # A storage that no step reads may be a pool in which the replay has left tensors
                # for its own backward. So that one is restored afterwards.
                if saver.is_read:
                    undo.apply()
                else:
                    undo.end_replay()
                    self._deferred.append(undo)
                del self._undos[saver]  # It comes last, since an interrupt may come at any time.

    def end_backward(self) -> None:
        """Autograd has reversed what the latest replay has recorded."""
        while self._deferred:
            with without_modes():
                self._deferred[-1].apply()
            self._deferred.pop()

    def roll_back(self) -> None:
        with without_modes():
            for saver in self._savers.values():
                saver.load(saver.baseline)

    def _add_saver(self, storage: UntypedStorage, tensor: Tensor) -> StorageSaver:
        self._savers = self._savers or weakref.WeakKeyDictionary()
        saver = self._savers[storage] = StorageSaver(tensor)
        return saver

    def _rewind(self, saver: StorageSaver) -> Undo:
        undo = self._undos.get(saver) or self._undos.setdefault(saver, Undo(saver))
        if saver not in self._rewound:
            self._rewound.add(saver)
            saved, storage = self._loaded.get(saver, saver.baseline), saver.storage()
            if not saved.contents.is_pending and storage is not None:
                undo.before_write(whole(storage))
            saver.load(saved)
        return undo

    def _before_access(self, tensor: Tensor, reads: bool, writes: bool) -> bool:
        """Returns whether it needs to hear of the storage's next such access too."""
        if self._on_access is not None and not self._is_finished:
            self._on_access(tensor, writes)
        if not writes:
            self._read.add(storage_address(tensor))
            if not self._savers:
                return False
        with without_function_modes(), without_dispatch_modes():
            if (storage := storage_behind(tensor)) is None:
                return False
            if (saver := self._savers.get(storage)) is None:
                if self._is_finished or not writes or is_for_transfers(tensor):
                    return False
                if self._registry.copies_before_write(tensor):
                    return tensor.nbytes < storage.nbytes()
                saver = self._add_saver(storage, tensor)
                saver.is_read = storage_address(tensor) in self._read
                if saver.is_read or self._keeps_all:
                    saver.copy()
            undo = self._rewind(saver) if self._is_finished else None
            # Not every read is an operator, so a small storage is copied in any case.
            if reads or (storage.nbytes() <= SMALL and covers_its_storage(tensor)):
                saver.before_read(tensor)
            if writes:
                if undo is not None:
                    undo.before_write(tensor)
                saver.before_write(tensor)
            return saver.contents.is_pending or (writes and undo is not None and not undo.is_whole)

    def _give_pointer(self, run: Callable[..., Any], tensor: Tensor, /, **options: Any) -> Any:
        """On an accelerator each kernel from Triton takes pointers, so they count only as reads."""
        if self._is_observing:
            with without_function_modes(), without_dispatch_modes():
                storage = storage_behind(tensor) if tensor.is_cpu else None
                may_write = storage is not None and (
                    not is_taken_for_constant(tensor)
                    or (not is_weight(tensor) and self._registry.names_storage_of(tensor))
                )
                if may_write and storage is not None and storage.nbytes() > LARGE:
                    may_write = storage in self._savers
                    if not (may_write or self._is_finished or storage in self._suspects):
                        self._suspects = self._suspects or weakref.WeakKeyDictionary()
                        self._suspects[storage] = _checksum(storage)
            self._observer.note(tensor, True, may_write)
        return run(tensor, **options)

    def _raise_versions(self, run: Callable[..., None], tensors: Iterable[Tensor]) -> None:
        """AOTAutograd announces a graph's writes in this way, before they happen."""
        tensors = list(tensors)
        if self._is_observing:
            self._note_all(tensors, writes=True)
        run(tensors)

    def _note_all(self, tensors: list[Tensor], *, writes: bool) -> None:
        for tensor in tensors:
            self._observer.note(tensor, True, writes)

    def _call_graph(self, run: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
        if not self._is_observing:
            return run(graph, inputs)
        self._note_all(tensors_among(inputs), writes=False)
        try:
            self._is_observing = False  # It takes their pointers only to check their alignment.
            results = run(graph, inputs)
        finally:
            self._is_observing = True
        for result in tensors_among(results):
            self._observer.note_result(result)
        return results


def _checksum(storage: UntypedStorage) -> int:
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


@functools.cache
def _foreign_patches() -> Any:
    """These use private names of PyTorch's as they are imported."""
    from .._torch import dispatch, foreign_patches

    dispatch.hidden_from_dynamo(Writes._before_access)  # A compiled module's operators call it.
    return foreign_patches
