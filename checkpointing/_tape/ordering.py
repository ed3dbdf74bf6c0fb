"""Orders the tape's own work with the program's, if that uses several streams on one device.

A replay runs all its operators on the current stream, one after another, so it needs no record of
the program's waits. Only its boundaries need ordering. With one stream, nothing here does anything.
"""

import torch
from torch import Tensor

from .._storage import streams
from .._torch.objects import is_capturing_a_graph
from . import errors


class Ordering:
    def __init__(self) -> None:
        self._streams: dict[torch.device, set[torch.Stream]] = {}
        self._lent: list[Tensor] = []

    def note_stream(self, device: torch.device) -> None:
        if is_capturing_a_graph():
            raise errors.capturing()
        if streams.serves(device):
            self._streams.setdefault(device, set()).add(streams.current_stream(device))

    def join(self) -> None:
        """Orders all later work on the streams that the region has used after all earlier work."""
        for device, used in self._streams.items():
            used.add(streams.current_stream(device))
            streams.join(device, used)

    def lend(self, bases: list[Tensor]) -> None:
        """Holds what a replay has made, since backward may read it on another stream than this."""
        self._lent += [base for base in bases if len(self._streams.get(base.device, ())) > 1]

    def take_back(self) -> None:
        self.join()
        self._lent = []
