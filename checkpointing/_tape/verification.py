"""Tells whether a replay has given the saved tensors again, up to rounding."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .._operators import Operator
from .._replay.compare import Comparison
from .._replay.readback import Sketch, projection_weights, read_back
from .._tensors import finite
from .._torch.modes import rounding_of
from . import errors

_FEWEST_ROWS = 32
_HUGE = 1e18
_CHUNK = 1 << 20  # A CPU converts this many bytes at a time.


def sketch(base: Tensor) -> Sketch:
    """A random projection of each stretch of a flat tensor. That is one kernel and one pass.

    Two projections differ by about the norm of the difference, whatever the order and the sign of
    the elements. The extension has a quicker sketch of its own for the CPU.
    """
    if base.is_complex():
        base = torch.view_as_real(base).flatten()
    is_float = base.is_floating_point() and base.element_size() > 1
    if not base.is_cpu:
        return read_back(_project(base if is_float else base.float()))
    if not is_float:
        return torch.cat([_project(part.double()) for part in base.view(torch.uint8).split(_CHUNK)])
    rows, last = _project(base), 0.0
    # An infinity, or a mask of the lowest float, would hide all the other elements.
    if not rows.double().norm() < _HUGE:
        tamed = finite(base.where(base.abs() < min(_HUGE, torch.finfo(base.dtype).max), math.inf))
        rows, last = _project(tamed), math.nan if base.isnan().any() else math.inf
    return torch.cat([rows, rows.new_full((1,), last)]).double()


def _project(flat: Tensor) -> Tensor:
    weights = projection_weights(flat.device, flat.dtype)
    widest = min(len(weights), 1 << max(0, (len(flat) // _FEWEST_ROWS).bit_length() - 1))
    width = math.gcd(len(flat), widest)
    if 16 * width >= widest:
        return torch.mv(flat.view(-1, width), weights[:width])
    rows, rest = flat.split(len(flat) - len(flat) % widest)
    return torch.cat([torch.mv(rows.view(-1, widest), weights[:widest]), _project(rest)])


class Verifier:
    def __init__(self) -> None:
        self._comparison = Comparison()

    def note_precision(self, operator: Operator, dtype: torch.dtype, flags: Any) -> None:
        """On an accelerator, the rounding of a low-precision kernel reaches all later results."""
        low = dtype if dtype in (torch.float16, torch.bfloat16) else None
        tf32 = rounding_of(flags, has_convolution="conv" in operator.name)
        self._comparison.rounding = max(
            filter(None, [self._comparison.rounding, low, tf32]),
            key=lambda dtype: torch.finfo(dtype).eps,
            default=None,
        )

    def compare(
        self, expected: Any, actual: Any, dtype: torch.dtype, made_by: Operator | None
    ) -> None:
        """The sketches are lists of numbers if the extension has taken them."""
        if isinstance(expected, list):
            expected, actual = torch.tensor([expected, actual], dtype=torch.float64, device="cpu")
        # On an accelerator, rounding may rightly change a few elements of a mask or an index.
        is_exact = isinstance(expected, Tensor) or dtype.is_floating_point or dtype.is_complex
        refusal = functools.partial(errors.difference, made_by)
        self._comparison.compare(expected, actual, dtype if is_exact else torch.float16, refusal)

    def finish_with_backward(self) -> None:
        self._comparison.finish_with_backward()
