"""The CPU posing as an accelerator that runs every copy as late as it legally can.

    with StandIn() as accelerator:
        ...  # Anything that uses offload="cpu" or "disk", a whole loop included.
    assert accelerator.offloads and accelerator.reloads

Only the primitives of `streams` are replaced, so the waits under test are the real ones. Whatever
a real device would leave undefined is filled with 0xFF, which is NaN in every float type.
"""

import collections
import contextlib
import threading
import weakref
from unittest import mock

import torch

from checkpointing._storage import buffers, streams

POISON = 0xFF


class StandIn(contextlib.ExitStack):
    """`ignore` names one of the stream and event methods below, which then does nothing."""

    def __init__(self, ignore=None):
        super().__init__()
        self.ignore = ignore
        self.current = Stream(self)
        self.side = Stream(self)
        self.offloads = self.reloads = self.pins = 0
        self.faults = []
        self.queue = collections.deque()
        self._completed = 0
        self._host = weakref.WeakSet()
        self._device = weakref.WeakSet()
        self._lock = threading.RLock()

    def __enter__(self):
        self.enter_context(mock.patch.object(buffers, "pool", buffers.Pool(1 << 30)))
        self.enter_context(
            mock.patch.multiple(
                streams,
                serves=lambda device: device.type == "cpu",
                pinned=self._pinned,
                current_stream=lambda device: self.current,
                side_stream=lambda device: self.side,
                enqueue=self._enqueue,
            )
        )
        return self

    def __exit__(self, *error):
        self.run_until(self.offloads + self.reloads)
        super().__exit__(*error)
        assert error[0] or not self.faults, self.faults

    def device_bytes(self):
        """The size of the device memory that took part in a copy and is still allocated."""
        return sum(storage.nbytes() for storage in self._device)

    def run_until(self, count):
        with self._lock:
            while self._completed < count:
                self._completed += 1
                self._run(*self.queue.popleft())

    def _pinned(self, nbytes):
        self.pins += 1
        buffer = torch.full((nbytes,), POISON, dtype=torch.uint8)
        self._host.add(buffer.untyped_storage())
        return buffer

    def _enqueue(self, side, targets, sources):
        # Compute is taken to be still busy with any memory that the side stream did not wait for.
        raced = self.current not in side.waited_for
        side.waited_for.clear()
        reloading = sources[0].untyped_storage() in self._host
        self._device.update(t.untyped_storage() for t in (targets if reloading else sources))
        copies = [(self._region(t), self._region(s)) for t, s in zip(targets, sources)]
        for target, _ in copies:
            target().fill_(POISON)
        with self._lock:
            self.reloads += reloading
            self.offloads += not reloading
            self.queue.append((copies, raced))

    def _region(self, tensor):
        """Return a function that views a flat tensor's bytes, or gives None once they are freed."""
        storage = tensor.untyped_storage()
        # Torch's host allocator holds on to pinned memory until the copies that use it end.
        find = (lambda kept=storage: kept) if storage in self._host else weakref.ref(storage)
        start, nbytes = tensor.storage_offset() * tensor.element_size(), tensor.nbytes

        def view():
            if (alive := find()) is None:
                return None
            return torch.empty(0, dtype=torch.uint8).set_(alive, start, (nbytes,))

        return view

    def _run(self, copies, raced):
        for target, source in ((target(), source()) for target, source in copies):
            if target is None or source is None:
                self.faults.append("device memory was freed under a copy")
            elif not raced:
                target.copy_(source)


class Stream:
    def __init__(self, accelerator):
        self._accelerator = accelerator
        self.waited_for = set()
        self.events_awaited = 0

    def wait_stream(self, other):
        if self._accelerator.ignore != "wait_stream":
            self.waited_for.add(other)

    def wait_event(self, event):
        if self._accelerator.ignore != "wait_event":
            self.events_awaited += 1
            self._accelerator.run_until(event.count)

    def record_event(self):
        return Event(self._accelerator)


class Event:
    def __init__(self, accelerator):
        self._accelerator = accelerator
        self.count = accelerator.offloads + accelerator.reloads

    def synchronize(self):
        if self._accelerator.ignore != "synchronize":
            self._accelerator.run_until(self.count)
