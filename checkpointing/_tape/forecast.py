"""What other budgets would cost, by the same estimates that the region decides with."""

import dataclasses
import math

from .._schedules import Capacity, Tree


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forecast:
    """A region as it is when it ends. Sizes are in bytes."""

    by_price: dict[int, int]  # The saved tensors that can be dropped.
    cost: float  # The time of the forward pass.
    fixed: int  # What no budget frees: what the program holds, and what is kept.
    states: int
    working: int  # The most that backward's gradients take.
    largest: int  # The largest saved tensor that can be dropped.
    state: int  # The state at one cheap cut.
    block: int

    @property
    def least(self) -> int:
        """No smaller budget can be met."""
        return self.fixed + self.working + self.largest + self.state

    def recomputation(self, budget: float) -> float:
        """The time of the replays under that budget, as a multiple of the forward pass's."""
        total, room = sum(self.by_price.values()), int(budget) - self.fixed - self.working
        costs = {price: 2 ** ((price + 0.5) / 2) for price in self.by_price}
        if room >= total:
            return 0.0
        excess, spent = total - max(0, room - self.states), 0.0
        for price, nbytes in sorted(self.by_price.items()):
            spent += costs[price] * max(0, min(nbytes, excess))
            excess -= nbytes
        share = min(1, spent / max(1, self.cost))  # Prices count shared work several times.
        if room >= self.states + self.block:
            return share
        step = max(self.state, room // 64)
        steps, tree = math.ceil(total / step), Tree(Capacity(max(room, 3 * step), self.state, step))
        return share * max(1, tree.executions(steps, 0) / steps - 1)
