"""Saves the storages from outside the loop that its steps write to, as the observer sees them."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, UntypedStorage

from .. import _native
from .._operators import tensors_among
from .._tensors import is_taken_for_constant, storage_behind
from .._torch.functorch import layers
from .._torch.modes import without_dispatch_modes, without_function_modes, without_modes
from .._torch.objects import storage_address
from .._torch.patching import Listener
from .._tree import tensors_in
from .savers import Saver
from .storages import StorageSaver

_LIVE = object()  # This stands for the caller's own contents, which are copied only when needed.


class Writes(Saver):
    """Learns of each write just before it happens, and gives its storage a `StorageSaver`.

    There may be thousands, so a replay rewinds each only when it first uses it. Those that the
    first step writes to are rewound at once, for the sake of kernels that read them unseen.

    `is_saved_otherwise` is asked first, with the tensor and whether its present values matter.
    With `keeps_all`, they always do, so that `roll_back` leaves nothing changed.
    """

    def __init__(self, is_saved_otherwise: Callable[[Tensor, bool], bool], keeps_all: bool) -> None:
        self.baseline = {}
        self._observer = _native.implementation().AccessObserver()
        self._is_saved_otherwise, self._keeps_all = is_saved_otherwise, keeps_all
        self._is_observing = self._is_finished = False
        self._savers: weakref.WeakKeyDictionary[UntypedStorage, StorageSaver]
        self._savers = weakref.WeakKeyDictionary()
        # The addresses of the storages that steps have read. A stale one costs only a copy.
        self._read: set[int | None] = set()
        self._of_first_step: list[StorageSaver] | None = None
        self._loaded: Mapping[StorageSaver, Any] = {}
        self._rewound: set[StorageSaver] = set()  # These have been rewound since the last `load`.
        self._displaced: dict[StorageSaver, Any] = {}  # The caller's contents, during a replay.

    @property
    def nbytes(self) -> int:
        return sum(saver.nbytes for saver in self._savers.values()) if self._savers else 0

    @contextlib.contextmanager
    def observing(self, carry: Any, *, may_be_new: bool) -> Iterator[None]:
        """The context in which steps run from `carry`. `may_be_new` is False for repeated steps."""
        # An observer that changes the graph must be there in every pass, for the graphs to agree.
        if not (may_be_new or self._savers) and self._observer.is_neutral:
            yield
            return
        for tensor in tensors_in(carry):
            self._observer.ignore(layers(tensor)[-1])
        try:
            self._is_observing = True
            self._observer.start(self._before_access)
            yield
        finally:
            self._is_observing = False
            self._observer.stop()

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Shows the observer what is no operator: NumPy, raw pointers and compiled code."""
        patches, listeners = _foreign_patches(), list[Listener]()
        if self._savers or not self._is_finished:
            listeners += [
                (patches.numpy_calls, self._give_pointer),
                (patches.pointer_calls, self._give_pointer),
                (patches.version_raises, self._raise_versions),
            ]
            if patches.inductor_calls.module in sys.modules:
                listeners.append((patches.inductor_calls, self._call_graph))
        try:
            for patch, callback in listeners:
                patch.listen(callback)
            yield
        finally:
            for patch, callback in listeners:
                patch.stop_listening(callback)

    def settle(self) -> None:
        if self._of_first_step is None:
            self._of_first_step = list(self._savers.values())

    def finish(self) -> bool:
        self._is_finished = True
        self._read.clear()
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
                if saver.is_read:
                    saver.before_read()
        return {**self._loaded, **saved}

    def load(self, saved: Any) -> None:
        self._observer.forget()
        self._loaded, self._rewound = {} if saved is _LIVE else saved, set()
        if not (self._savers or self._displaced):
            return
        with without_modes():
            if saved is _LIVE:
                self._put_back([saver for saver in self._displaced if saver.is_read])
                return
            for saver in self._of_first_step or ():
                self._rewind(saver)

    @contextlib.contextmanager
    def backward_pass(self) -> Iterator[None]:
        """Restores at its end the storages that no step reads.

        A replay may leave tensors in such a storage for its own backward, as in a pool of buffers.
        """
        unread = [s for s in self._savers.values() if not (s.is_read or s in self._displaced)]
        if not unread:
            yield
            return
        with without_modes():
            self._displaced.update({saver: saver.save(live=True) for saver in unread})
        try:
            yield
        finally:
            with without_modes():
                self._put_back(unread)

    def roll_back(self) -> None:
        with without_modes():
            for saver in self._savers.values():
                saver.put(saver.baseline)

    def _put_back(self, savers: list[StorageSaver]) -> None:
        for saver in savers:
            saver.put(self._displaced.pop(saver))

    def _rewind(self, saver: StorageSaver) -> None:
        if saver not in self._rewound:
            self._rewound.add(saver)
            if saver not in self._displaced:
                self._displaced[saver] = saver.save(live=True)
            saver.load(self._loaded.get(saver, saver.baseline))

    def _before_access(self, tensor: Tensor, reads: bool, writes: bool) -> None:
        if not writes:
            self._read.add(storage_address(tensor))
            if not self._savers:
                return
        with without_function_modes(), without_dispatch_modes():
            if (storage := storage_behind(tensor)) is None:
                return
            if (saver := self._savers.get(storage)) is None:
                if self._is_finished or not writes or (saver := self._meet(tensor, reads)) is None:
                    return
            elif self._is_finished:
                self._rewind(saver)
            if reads:
                saver.before_read()
            if writes:
                saver.before_write(tensor)

    def _meet(self, tensor: Tensor, reads: bool) -> StorageSaver | None:
        storage = tensor.untyped_storage()
        matters = reads or self._keeps_all or storage_address(tensor) in self._read
        # A tensor with a graph is a step's own, or else the write to it is refused in backward.
        if tensor.grad_fn is not None or self._is_saved_otherwise(tensor, matters):
            return None
        saver = self._savers[storage] = StorageSaver(tensor)
        if matters:
            saver.before_read()
        return saver

    def _give_pointer(self, run: Callable[..., Any], tensor: Tensor, /, **options: Any) -> Any:
        """On an accelerator each kernel from Triton takes pointers, so they count only as reads."""
        if self._is_observing:
            with without_function_modes():
                is_on_host = tensor.is_cpu and storage_behind(tensor) is not None
                may_write = is_on_host and not is_taken_for_constant(tensor)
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
            return run(graph, inputs)
        finally:
            self._is_observing = True


@functools.cache
def _foreign_patches() -> Any:
    """These use private names of PyTorch's as they are imported."""
    from .._torch import dispatch, foreign_patches

    dispatch.hidden_from_dynamo(Writes._before_access)  # A compiled module's operators call it.
    return foreign_patches
