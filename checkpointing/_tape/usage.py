"""Counts the bytes of one `rematerialize` region."""

import os
import types
import weakref
from collections import Counter
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from .._operators import Operator
from .._torch.objects import tangent_of
from .._tree.objects import parts, reachable
from . import reasons
from .forecast import Forecast

if TYPE_CHECKING:
    from .._native.extension import Counts, Recorder

_LIBRARIES = tuple(
    os.path.dirname(file) + os.sep for file in (torch.__file__, os.path.dirname(__file__))
)
_MOST_SAMPLES = 2000
_TOLERANCE = 1.02  # The count of the peak is about this uncertain.


class Sample(NamedTuple):
    """The bytes in use at one time."""

    position: int  # In backward, this is the complement of the position.
    nbytes: int
    plain: int  # What autograd would hold in place of the region's tensors.


class Usage:
    """The running totals. They hold no tensor, so the caller's report keeps nothing alive."""

    def __init__(self, counts: "Counts", recorder: str) -> None:
        self.counts, self.recorder = counts, recorder
        self.states = 0  # Stored states on the compute device.
        self.masks = 0  # The bits of random masks, which spare a replay the draws.
        self.unfollowed = 0  # The kept tensors that are not among the recorder's own counts.
        self.offloaded = 0  # All the saved tensors that have been sent to the host.
        self.kept: Counter[str] = Counter()
        self.most_held = 0
        self.most_kept: Counter[str] = Counter()
        self.sites = ["tensors of under 4 KiB", "copies and recomputed states"]
        # The stored value that was last put in each storage, by the storage's id.
        self.stored_in: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # A replay of a loop reads these storages itself. They are keyed by their ids.
        self.weights_of_loops: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.largest_call = 0  # The most that one call of compiled code has returned.
        self.samples: list[Sample] = []
        self.states_at_peak, self.kept_at_peak = 0, Counter[str]()
        self.limit: float | None = None
        self.forecast: Forecast | None = None
        self._most_saved = self._peak = 0
        self._latest = 0, Counter[str]()  # The states and what was kept at the latest note.

    @classmethod
    def of_nothing(cls) -> "Usage":
        """The usage of a region that does nothing, and so needs no recorder to be built."""
        contents = types.SimpleNamespace(position=0, resident=0, held=0, working=0, by_site=[])
        names = [
            "operators",
            "recomputed",
            "cost",
            "recomputed_cost",
            "peak",
            "saved",
            "most_saved",
        ]
        counts: Any = types.SimpleNamespace(near_peak=contents, **dict.fromkeys(names, 0))
        return cls(counts, "none")

    @property
    def most_saved(self) -> int:
        counts = self.counts
        self._most_saved = max(self._most_saved, counts.most_saved, counts.saved + self.unfollowed)
        return self._most_saved

    @property
    def has_missed_the_budget(self) -> bool:
        return self.limit is not None and self.counts.peak > _TOLERANCE * self.limit

    def add_kept(self, nbytes: int, why: str) -> None:
        self.kept[why] += nbytes
        self.most_kept[why] = max(self.most_kept[why], self.kept[why])

    def add_site(self, code: types.CodeType | None, line: int, operator: Operator | None) -> int:
        place = f"{os.path.basename(code.co_filename)}:{line} in {code.co_name}" if code else None
        self.sites.append(", ".join(filter(None, [place, operator and operator.name])) or "other")
        return len(self.sites) - 1

    def note_forward(self) -> None:
        self._note(self.counts.operators, 0, 0)

    def note_backward(self, position: int, working: int, replaying: int = 0) -> None:
        """`replaying` is the part of the `working` bytes that a replay makes."""
        self.counts.note_peak(working, ~position)
        self._note(~position, working, replaying)

    def _note(self, position: int, working: int, replaying: int) -> None:
        counts, fixed = self.counts, self.states + self.kept.total() + self.masks
        # One storage may be both a saved tensor and a stored state, so their sum can be too high.
        held = min(counts.resident + fixed, counts.in_memory + self.unfollowed)
        self.most_held = max(self.most_held, held + replaying)
        earlier, self._latest = self._latest, (self.states, +self.kept)
        if counts.peak > self._peak:  # It lies between the previous note and this one.
            self._peak, self.states_at_peak = counts.peak, max(earlier[0], self.states)
            self.kept_at_peak = earlier[1] | self.kept
        plain = counts.saved + self.unfollowed
        self._most_saved = max(self._most_saved, plain)
        self.samples.append(Sample(position, counts.in_memory + working, plain))
        if len(self.samples) > _MOST_SAMPLES:
            pairs = zip(self.samples[::2], self.samples[1::2])
            self.samples = [max(pair, key=lambda sample: sample.nbytes) for pair in pairs]


def is_library(code: types.CodeType) -> bool:
    """Whether it is PyTorch's or this package's, so that the report names its caller instead."""
    return code.co_filename.startswith(_LIBRARIES)


class Counted:
    """Reports a saved tensor that the recorder does not follow, for as long as this lives."""

    def __init__(self, usage: Usage, nbytes: int, why: str) -> None:
        self._usage, self._nbytes, self._why = usage, nbytes, why
        self._add(nbytes)

    def __del__(self) -> None:
        self._add(-self._nbytes)

    def _add(self, nbytes: int) -> None:
        self._usage.unfollowed += nbytes
        self._usage.add_kept(nbytes, self._why)


class Undroppable:
    """Names the tensors that the graph holds without saving them, which no hook can drop.

    The recorder counts their bytes in any case. This tells the report what they are.
    """

    def __init__(self, usage: Usage) -> None:
        self._usage = usage
        self._counted: weakref.WeakKeyDictionary[UntypedStorage, Counted]
        self._counted = weakref.WeakKeyDictionary()

    def note_function(self, result: Tensor, recorder: "Recorder") -> None:
        attributes = getattr(result.grad_fn, "__dict__", None)
        for item, _ in reachable([attributes], open_up=_elements) if attributes else ():
            if isinstance(item, Tensor):
                self._note(item, reasons.ON_CONTEXT, recorder)

    def note_tangent(self, saved: Tensor, recorder: "Recorder") -> None:
        if (tangent := tangent_of(saved)) is not None:
            self._note(tangent, reasons.TANGENTS, recorder)

    def _note(self, tensor: Tensor, why: str, recorder: "Recorder") -> None:
        if recorder.has_made(tensor) and (storage := tensor.untyped_storage()) not in self._counted:
            self._counted[storage] = Counted(self._usage, storage.nbytes(), why)


def _elements(item: object) -> list[object]:
    return parts(item) if isinstance(item, (dict, list, tuple)) else []
