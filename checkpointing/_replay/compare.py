"""Compares a replay with the forward pass, and refuses a difference beyond rounding."""

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._tree import SCALARS, Part, Structure
from .fingerprint import Fingerprint

Refusal = Callable[[float], CheckpointError]

_MOST_PENDING = 4096

REMEDIES = (
    "Carry what changes in the state, or use checkpointing.rematerialize around the plain loop, "
    "which runs the Python only once."
)
_CAUSES = (
    "The body reads something that has changed since, or draws from a generator that was not "
    f"restored. {REMEDIES} A generator, a tensor that is updated in place, or an object with a "
    "state_dict can also be passed in preserve=[...]. If the body's kernels are not deterministic "
    "and the loop amplifies that, use torch.use_deterministic_algorithms(True) or verify=False."
)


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


class Comparison:
    """Compares fingerprints and sketches during one backward pass.

    Reading a result from an accelerator stalls it, so those are read together, in `finish`.
    """

    def __init__(self, autocast_dtype: torch.dtype | None = None) -> None:
        self._least = 0.0 if autocast_dtype is None else tolerance(autocast_dtype)
        self._pending: list[tuple[Tensor, float, Refusal]] = []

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
            if not (
                expected.whole and _equal(expected.numbers[index], actual.numbers[other_index])
            ):
                self.sketches(
                    expected.sketch(index), actual.sketch(other_index), now[1], start, stop, name
                )

    def sketches(
        self,
        expected: Tensor,
        actual: Tensor,
        dtype: torch.dtype,
        start: int,
        stop: int,
        name: Callable[[], str],
    ) -> None:
        def refusal(error: float) -> CheckpointError:
            return mismatch(start, stop, name(), f" (relative difference {error:.2g})")

        self.compare(expected, actual, dtype, refusal)

    def compare(
        self, expected: Tensor, actual: Tensor, dtype: torch.dtype, refusal: Refusal
    ) -> None:
        """Raises what `refusal` makes of the relative difference, if that is beyond rounding."""
        if actual.is_meta or _equal(expected, actual):
            return
        # An overflowed norm leaves the projections to be compared with each other.
        scale = torch.maximum(expected.abs(), actual.abs()).nan_to_num(0, 0, 0).amax()
        difference = (expected - actual).abs().nan_to_num(0, math.inf).amax()
        error = (difference / scale).nan_to_num(0, math.inf).float()
        allowed = tolerance(dtype)
        if not actual.is_cpu and dtype.is_floating_point:
            allowed = max(allowed, self._least)
        self._pending.append((error, allowed, refusal))
        if actual.is_cpu or len(self._pending) >= _MOST_PENDING:
            self.finish()

    @property
    def is_pending(self) -> bool:
        return bool(self._pending)

    def finish(self) -> None:
        pending, self._pending = self._pending, []
        if not pending:
            return
        device = pending[0][0].device
        errors = torch.stack([entry[0].to(device) for entry in pending]).tolist()
        for error, (_, allowed, refusal) in zip(errors, pending):
            if error > allowed:
                raise refusal(error)


def _equal(one: Tensor, other: Tensor) -> bool:
    return one.is_cpu and other.is_cpu and torch.equal(one, other)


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
