"""Compares what two passes have listed for one step.

An item is a `Reading`, a `Number`, an `Integer`, an exact value, a nested `Constants`, or a dict of
items. Of a dict, only the keys that both passes have are compared. None stands for what is no
constant.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._errors import CheckpointError
from .._torch.compiled_reads import Integer
from .compare import Comparison
from .constants import KEPT, Constants
from .readback import derived
from .readings import FLOOR, Number, Reading, untransformed


class Differences:
    """Finds the steps whose constants differ. `rounding` is as in `Comparison`."""

    def __init__(self, rounding: torch.dtype | None = None) -> None:
        self._rounding = rounding
        self._waiting: list[tuple[Reading, Reading]] = []  # These lie on an accelerator.

    def differ(self, then: Sequence[Any], now: Sequence[Any]) -> bool:
        """`then` has the kept fields of a step's `Constants`, and last what it has listed."""
        if then[:KEPT] != now[:KEPT] and Constants(*now).differ_from(then):
            return True
        if then[0] != now[0]:
            return False
        is_bitwise = then[3] == now[3]
        pairs = zip(then[-1], now[-1])
        return len(then[-1]) != len(now[-1]) or any(self._item(*p, is_bitwise) for p in pairs)

    def leave_to_backward(self, refusal: Callable[[], CheckpointError]) -> None:
        """Has the readings from an accelerator compared when the values are, in the same wait."""
        pairs, rounding, self._waiting = self._waiting, self._rounding, []
        if not pairs:
            return

        def verdict(*_: Tensor) -> Tensor:
            with untransformed():
                differs = any(then.differs_from(now, False, rounding) for then, now in pairs)
                return torch.tensor(float(differs), device="cpu")

        sketches = {id(s): s for pair in pairs for reading in pair for s, _ in reading.rows}
        with untransformed():  # The running transform may have ended by the time of the verdict.
            none = torch.zeros((), device="cpu")
        comparison, actual = Comparison(), derived(verdict, *sketches.values())
        comparison.compare(none, actual, torch.float32, lambda _: refusal())
        comparison.finish_with_backward()

    def _item(self, then: Any, now: Any, is_bitwise: bool) -> bool:
        if then is None or now is None:
            return False
        if type(then) is not type(now):
            return True
        if isinstance(then, Reading):
            if then.is_surely(now):
                return False
            if then.rows or now.rows:
                self._waiting.append((then, now))
                return False
            return then.differs_from(now, is_bitwise, None)
        if isinstance(then, dict):
            return any(self._item(then[key], now[key], is_bitwise) for key in then.keys() & now)
        if isinstance(then, Constants):
            return self.differ(then, now)
        if isinstance(then, Integer):
            return then.value != now.value and (then.is_input or now.is_input)
        if isinstance(then, Number):
            allowed = 2 * then.rounding * max(min(abs(then.value), abs(now.value)), FLOOR)
            return str(then.value) != str(now.value) and not abs(then.value - now.value) <= allowed
        return bool(then != now)
