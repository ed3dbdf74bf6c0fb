"""Sends saved tensors that are dear to recompute to pinned host memory, while the bus keeps up."""

import bisect
import math
import weakref
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .._storage import buffers, streams
from .blocks import Span
from .ordering import Ordering
from .usage import Usage

if TYPE_CHECKING:
    from .._native.extension import Recorder

_BUS = 20  # This is in bytes for each nanosecond, as PCIe 4.0 gives in practice.
_LEAST_PRICE = math.floor(2 * math.log2(0.01))  # A few passes over a large tensor cost less.


class Parked:
    """One storage on the host. Nothing else holds it, so it is sent with no copy on the device."""

    def __init__(self, base: Tensor, usage: Usage) -> None:
        self.nbytes, self._device, self._usage = base.nbytes, base.device, usage
        self._lease = buffers.pool.lease(base.device, base.nbytes)
        self.sending = streams.Transfer(base.device, [self._lease.buffer[: self.nbytes]], [base])
        self._fetched: tuple[Tensor, streams.Transfer] | None = None
        self.is_wanted = True  # It has been neither fetched nor used.

    def prefetch(self, *, together: bool = False) -> None:
        if self._fetched is None or not self._fetched[1].began_on_current_stream():
            base = torch.empty(self.nbytes, dtype=torch.uint8, device=self._device)
            self._usage.counts.count(base)
            source = self._lease.buffer[: self.nbytes]
            self._fetched = base, streams.Transfer(self._device, [base], [source])
            self.is_wanted = False

    def get(self) -> list[Tensor]:
        self.prefetch()
        assert self._fetched is not None
        (base, transfer), self._fetched = self._fetched, None
        transfer.finish()
        return [base]


class Offloads:
    def __init__(self, usage: Usage, ordering: Ordering) -> None:
        self._usage, self._ordering = usage, ordering
        self._parked: list[tuple[int, weakref.ref[Parked]]] = []  # These are sorted by position.
        self._sending: list[streams.Transfer] = []
        self._credit = 0.0  # The bytes that the bus has time for.

    def send(self, recorder: "Recorder", spare: int, most: int, spared: Span) -> None:
        """Sends as much as can arrive while the region fills `spare` bytes, and about `most`."""
        counts, before = self._usage.counts, self._usage.offloaded
        self._credit = min(
            most, self._credit + spare * _BUS * counts.cost / max(1, counts.running_total)
        )
        if spare <= 2 * most:
            recorder.offload(int(self._credit), _LEAST_PRICE, spared)
        self._credit -= self._usage.offloaded - before

    def park(self, base: Tensor, position: int) -> Parked:
        parked = Parked(base, self._usage)
        self._sending.append(parked.sending)
        self._usage.offloaded += parked.nbytes
        bisect.insort(self._parked, (position, weakref.ref(parked)), key=_position)
        return parked

    def finish(self) -> None:
        """Frees what has been sent. The device waits for the copies, and the host does not."""
        if self._sending:
            while self._sending:
                self._sending.pop().finish()
            self._ordering.join()  # The storages may belong to other streams.

    def bytes_within(self, span: Span) -> int:
        return sum(parked.nbytes for parked in self._within(span))

    def fetch(self, span: Span, room: int) -> None:
        """Starts to fetch what was saved within that span, in the order that backward needs it."""
        for parked in reversed(self._within(span)):
            if (room := room - parked.nbytes) < 0:
                return
            parked.prefetch()

    def forget_the_dead(self) -> None:
        self._parked = [entry for entry in self._parked if entry[1]() is not None]

    def _within(self, span: Span) -> list[Parked]:
        first = bisect.bisect_left(self._parked, span[0], key=_position)
        last = bisect.bisect_right(self._parked, span[1], key=_position)
        found = (weak() for _, weak in self._parked[first:last])
        return [parked for parked in found if parked is not None and parked.is_wanted]


def _position(entry: tuple[int, object]) -> int:
    return entry[0]
