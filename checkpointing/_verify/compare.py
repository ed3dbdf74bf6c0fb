"""Compares a replay with the forward pass, and refuses a difference beyond rounding."""

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._tensors import dense_part
from .._torch.graph import after_backward, backward_id
from .._tree import SCALARS, Nest, Part, Structure
from .readback import Readback, Sketch, value_of
from .sketch import sketch_each

Refusal = Callable[[float], CheckpointError]

_MOST_PENDING = 1 << 14

REMEDIES = (
    "Carry what changes in the state, or use checkpointing.rematerialize around the plain loop, "
    "which runs the Python only once."
)
_CAUSES = (
    "The body reads something that has changed since, or draws from a generator that was not "
    f"restored. {REMEDIES} A generator, a tensor that is updated in place, or an object with a "
    "state_dict can also be passed in preserve=[...]. If the body's kernels are not deterministic "
    "and the loop amplifies that, use torch.use_deterministic_algorithms(True)."
)


@functools.cache
def tolerance(dtype: torch.dtype) -> float:
    """The relative error that reordered sums may cause: 7e-5 in float32, 4e-10 in float64."""
    if dtype.is_floating_point or dtype.is_complex:
        return float(torch.finfo(dtype).eps ** 0.6)
    return 1e-13


def mismatch(start: int, stop: int, what: str, detail: str = "") -> CheckpointError:
    steps = f"step {start}" if stop == start + 1 else f"steps {start}-{stop - 1}"
    return CheckpointError(
        f"replaying {steps} gave a different {what} than the forward pass{detail}. {_CAUSES}"
    )


class Fingerprint(NamedTuple):
    """Enough of a nest to tell whether a replay has produced the same one."""

    structure: Structure
    metadata: list[tuple[torch.Size, torch.dtype, bool]]
    sketches: list[Sketch]

    @classmethod
    def of(cls, nest: Nest) -> "Fingerprint":
        metadata = [(t.shape, t.dtype, t.requires_grad) for t in nest.tensors]
        sketches = sketch_each([dense_part(tensor.detach()) for tensor in nest.tensors])
        return cls(nest.structure, metadata, sketches)


class _Pending(NamedTuple):
    expected: Sketch
    actual: Sketch
    allowed: float
    refusal: Refusal


# The comparisons that wait for the end of each running backward. Its callback keeps them alive.
_until_the_end: weakref.WeakValueDictionary[int, "Comparison"] = weakref.WeakValueDictionary()


class Comparison:
    """Compares fingerprints and sketches during one backward pass.

    Reading a result from an accelerator stalls it, so those are read together, in `finish`. Its
    kernels may round to `rounding`, as under autocast, and need not be the same ones in a replay.
    """

    def __init__(self, rounding: torch.dtype | None = None) -> None:
        self.rounding = rounding
        self._pending: list[_Pending] = []

    def states(
        self, expected: Fingerprint, actual: Fingerprint, start: int, stop: int, root: str = "state"
    ) -> None:
        pairs: Iterable[tuple[int, int]] = enumerate(range(len(actual.metadata)))
        if not _same_structure(expected.structure, actual.structure):
            # Whether two places hold one tensor or two aliases depends on the segments' boundaries.
            one, other = _without_sharing(expected.structure), _without_sharing(actual.structure)
            if (path := first_difference(one, other, root)) is not None:
                raise mismatch(start, stop, path)
            pairs = zip(expected.structure.places(), actual.structure.places())
        for index, other_index in pairs:
            then, now = expected.metadata[index], actual.metadata[other_index]

            def name(index: int = index) -> str:
                return expected.structure.path(root, index)

            if then != now:
                detail = f" (shape, type and requires_grad were {then} and are {now})"
                raise mismatch(start, stop, name(), detail)
            sketch, other_sketch = expected.sketches[index], actual.sketches[other_index]
            if not is_identical(sketch, other_sketch):
                self.sketches(sketch, other_sketch, now[1], start, stop, name)

    def sketches(
        self,
        expected: Sketch,
        actual: Sketch,
        dtype: torch.dtype,
        start: int,
        stop: int,
        name: Callable[[], str],
    ) -> None:
        def refusal(error: float) -> CheckpointError:
            return mismatch(start, stop, name(), f" (relative difference {error:.2g})")

        self.compare(expected, actual, dtype, refusal)

    def compare(
        self, expected: Sketch, actual: Sketch, dtype: torch.dtype, refusal: Refusal
    ) -> None:
        """Raises what `refusal` makes of the relative difference, if that is beyond rounding."""
        if isinstance(expected, Tensor) and isinstance(actual, Tensor):
            _check(_Pending(expected, actual, tolerance(dtype), refusal))
            return
        # An accelerator sketches integers in single precision.
        allowed = tolerance(dtype if dtype.is_floating_point or dtype.is_complex else torch.float32)
        if self.rounding is not None and dtype.is_floating_point and dtype != torch.float64:
            allowed = max(allowed, tolerance(self.rounding))
        self._pending.append(_Pending(expected, actual, allowed, refusal))
        if len(self._pending) >= _MOST_PENDING:
            self.finish()

    def finish(self) -> None:
        """If it has to wait, that also serves what has been left until the end of backward."""
        pending, self._pending = self._pending, []
        if pending and (shared := _until_the_end.get(backward_id())) is not None:
            pending, shared._pending = pending + shared._pending, []
        sketches = [sketch for entry in pending for sketch in (entry.expected, entry.actual)]
        for stream in {
            s for sketch in sketches if isinstance(sketch, Readback) for s in sketch.streams
        }:
            stream.synchronize()
        for entry in pending:
            _check(entry)

    def finish_with_backward(self) -> None:
        """Like `finish`, but one wait serves all the comparisons of the running backward."""
        if not self._pending or (key := backward_id()) < 0:
            self.finish()
            return
        if (shared := _until_the_end.get(key)) is None:
            shared = _until_the_end[key] = Comparison()
            after_backward(shared.finish)
        shared._pending += self._pending
        self._pending = []
        if len(shared._pending) >= _MOST_PENDING:
            shared.finish()


def _check(entry: _Pending) -> None:
    expected = value_of(entry.expected)
    actual = value_of(entry.actual).to(expected.dtype)
    if actual.is_meta or torch.equal(expected, actual):
        return
    wide = torch.complex128 if expected.is_complex() else torch.float64
    expected, actual = expected.to(wide), actual.to(wide)
    if not torch.equal(expected.isnan(), actual.isnan()):
        raise entry.refusal(math.inf)
    # An overflowed norm leaves the projections to be compared with each other.
    scale = torch.maximum(expected.abs(), actual.abs()).nan_to_num(0, 0, 0).amax()
    difference = (expected - actual).abs().nan_to_num(0, math.inf).amax()
    if (error := float((difference / scale).nan_to_num(0, math.inf))) > entry.allowed:
        raise entry.refusal(error)


def is_identical(one: Sketch, other: Sketch) -> bool:
    """This is how a replay on a CPU usually ends, and it is quick to see."""
    is_here = isinstance(one, Tensor) and isinstance(other, Tensor) and one.is_cpu
    return is_here and torch.equal(one, other)  # type: ignore[arg-type]


def first_difference(one: Structure, other: Structure, root: str = "state") -> str | None:
    """The path of the first place where two structures differ."""
    if _same_structure(one, other):
        return None
    for a, b in itertools.zip_longest(one.leaves(root), other.leaves(root)):
        if a is None or b is None or a[0] != b[0] or not _same_part(a[1], b[1]):
            return (a or b)[0]
    return next(a[0] for a, b in zip(one.paths(root), other.parts) if not _same_part(a[1], b))


def _without_sharing(structure: Structure) -> Structure:
    return Structure(tuple(Part("tensor", 0) if p.kind == "tensor" else p for p in structure.parts))


def _same_structure(one: Structure, other: Structure) -> bool:
    return len(one.parts) == len(other.parts) and all(map(_same_part, one.parts, other.parts))


def _same_part(one: Part, other: Part) -> bool:
    if one.kind == other.kind == "value":
        return _same_value(one.detail, other.detail)
    return one.kind == other.kind and one == other


def _same_value(one: Any, other: Any) -> bool:
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, float):  # It may be the `item()` of a float32.
        close = math.isclose(one, other, rel_tol=tolerance(torch.float32) / 100)
        return close or (math.isnan(one) and math.isnan(other))
    # A step may make a new function or opaque object each time, and those cannot be compared.
    comparable = type(one) in SCALARS or type(one).__eq__ is not object.__eq__
    if not comparable or callable(one) or bool(one == other):
        return True
    return bool(one != one) and bool(other != other)  # NumPy's and complex NaNs.
