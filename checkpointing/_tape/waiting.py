"""The regions of this thread that have ended, and wait for their backward.

A region ends with its last block in memory, since backward usually comes next. If another region
comes instead, as when each layer is one, that block has to go.
"""

import collections
import threading
import weakref
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from .tape import Tape


class _Ended(NamedTuple):
    tape: "weakref.ref[Tape]"
    states: int  # The bytes of its stored states.
    saved: int  # What it takes to replay it as one block.


class _Waiting(threading.local):
    def __init__(self) -> None:
        self._latest: weakref.ref[Tape] | None = None
        self._earlier: collections.deque[_Ended] = collections.deque()
        self._states = 0  # The sum over those.

    def add(self, tape: "Tape") -> None:
        self._latest = weakref.ref(tape)

    def make_way_for(self, opening: "Tape") -> None:
        latest, self._latest = self._latest, None
        if latest is None or (tape := latest()) is None or (sizes := tape.drop_all()) is None:
            return
        opening.has_company = True
        self._earlier.append(_Ended(latest, *sizes))
        self._states += sizes[0]
        # Backward frees the later regions' states first, which makes room to replay one whole.
        while self._earlier:
            oldest = self._earlier[0]
            if (tape := oldest.tape()) is not None and self._states - oldest.states < oldest.saved:
                break
            self._states -= self._earlier.popleft().states
            if tape is not None:
                tape.drop_states()


waiting = _Waiting()
