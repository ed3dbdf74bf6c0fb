"""Tells whether a replay has given the saved tensors again, up to rounding."""

import functools
from typing import Any

import torch
from torch import Tensor

from .._operators import Operator
from .._storage import streams
from .._tensors import SMALL, whole
from .._torch.modes import rounding_of
from .._verify.compare import Comparison
from .._verify.readback import Readback, Sketch, read_back, value_of
from .._verify.sketch import WIDEST, sketch_rows
from . import errors
from .budget import Budget
from .ordering import Ordering

_FEWEST_STRETCHES = 32
_BATCH_BYTES = 1 << 22  # About this much is copied at a time.
_MOST_PARTS = 16  # Each part of a large tensor costs kernels of its own.


def _sketches(bases: list[Tensor]) -> Tensor:
    """A sketch of each of these equal flat tensors.

    Large elements are compressed first, or an attention mask would hide the others.
    """
    rows = torch.stack(bases)
    if rows.is_complex():
        rows = torch.view_as_real(rows).flatten(1)
    if rows.is_floating_point() and rows.element_size() > 1:
        rows.asinh_().nan_to_num_(1000, 100, -100)
    else:
        rows = rows.view(torch.uint8).double() if rows.is_cpu else rows.float()
    width = 1 << max(0, (rows.shape[1] // _FEWEST_STRETCHES).bit_length() - 1)
    return sketch_rows(rows, min(width, WIDEST), with_norms=False)


def _sketches_by_parts(bases: list[Tensor], batch_bytes: int) -> Tensor:
    """A large tensor is copied one part at a time."""
    length = max(batch_bytes // bases[0].element_size(), -(-len(bases[0]) // _MOST_PARTS))
    if len(bases[0]) <= length:
        return _sketches(bases)
    parts = zip(*(base.split(length) for base in bases))
    return torch.cat([_sketches(list(part)) for part in parts], dim=2)


def sketch_on_host(tensor: Tensor, dtype: torch.dtype) -> list[float]:
    """A sketch of all of a CPU tensor's storage, read as that type."""
    return _sketches_by_parts([whole(tensor.untyped_storage(), dtype)], SMALL).flatten().tolist()


class _Batch:
    """Equal tensors on an accelerator, which share their kernels and one copy to the host."""

    def __init__(self, device: torch.device) -> None:
        self.bases: list[Tensor] = []
        self._streams = frozenset([streams.current_stream(device)])

    def add(self, base: Tensor) -> Readback:
        self.bases.append(base)
        return Readback(functools.partial(self._row, len(self.bases) - 1), self._streams)

    def launch(self, batch_bytes: int) -> None:
        self._sketches = read_back(_sketches_by_parts(self.bases, batch_bytes))

    def _row(self, index: int) -> Tensor:
        return value_of(self._sketches)[index]


class Verifier:
    def __init__(self, ordering: Ordering, budget: Budget) -> None:
        self._comparison, self._ordering, self._budget = Comparison(), ordering, budget
        self._batches: dict[tuple[torch.device, torch.dtype, int], _Batch] = {}
        self._batched_bytes = 0
        self._waiting: list[tuple[Any, ...]] = []  # These comparisons wait for their batches.
        self._custom: set[str] = set()  # These operators are replayed on their maker's word.

    @functools.cached_property
    def _batch_bytes(self) -> int:
        """It decides the layout of a sketch, so it stays. "auto" is known by its first use."""
        return max(SMALL, self._budget.allowance(2 * _BATCH_BYTES) // 2)

    def temporaries(self, largest: int) -> int:
        """The most that `sketch` and `flush` add, if the largest tensor has that many bytes."""
        return 2 * max(min(self._batch_bytes, 4 * largest), largest // _MOST_PARTS)

    def sketch(self, base: Tensor) -> Sketch | list[float]:
        """On an accelerator, `base` is held and must stay as it is until `flush` is called."""
        if base.is_cpu:
            return _sketches_by_parts([base], self._batch_bytes).flatten().tolist()
        key = base.device, base.dtype, len(base)
        if key not in self._batches:
            self._batches[key] = _Batch(base.device)
        sketch = self._batches[key].add(base)
        self._batched_bytes += base.nbytes
        if self._batched_bytes >= self._batch_bytes:
            self.flush()
        return sketch

    def flush(self) -> bool:
        """Returns whether it has let go of any tensor."""
        has_held = bool(self._batches)
        for key, batch in list(self._batches.items()):
            batch.launch(self._batch_bytes)
            self._ordering.join()  # The storages are freed now, and may belong to other streams.
            batch.bases = []
            del self._batches[key]
        waiting, self._waiting, self._batched_bytes = self._waiting, [], 0
        for comparison in waiting:
            self._comparison.compare(*comparison)
        return has_held

    def note_kernel(self, operator: Operator, dtype: torch.dtype, flags: Any) -> None:
        """On an accelerator, the rounding of a low-precision kernel reaches all later results."""
        if operator.is_opaque and operator.op.namespace != "checkpointing":
            self._custom.add(f"torch.ops.{operator.op.overloadpacket}")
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
        """The sketches are lists of numbers if they were taken on a CPU."""
        if isinstance(expected, list):
            expected, actual = torch.tensor([expected, actual], dtype=torch.float64, device="cpu")
        refusal = functools.partial(errors.difference, made_by, self._custom)
        if isinstance(expected, Tensor):
            # A CPU repeats its rounding, so half precision need not hide a custom operator's noise.
            if self._custom and dtype in (torch.float16, torch.bfloat16):
                dtype = torch.float32
            self._comparison.compare(expected, actual, dtype, refusal)
            return
        # On an accelerator, rounding may rightly change a few elements of a mask or an index.
        is_float = dtype.is_floating_point or dtype.is_complex
        self._waiting.append((expected, actual, dtype if is_float else torch.float16, refusal))

    def finish_with_backward(self) -> None:
        self._comparison.finish_with_backward()
