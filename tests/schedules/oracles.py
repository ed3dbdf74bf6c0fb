"""The fewest step executions, found without the package."""

import math

import numpy as np


def binomial_minimum(length, checkpoints):
    """Griewank and Walther's minimum of advances, plus one recording a step."""
    repeats = next(r for r in range(length + 1) if math.comb(checkpoints + r, r) >= length)
    return repeats * length - math.comb(checkpoints + repeats, checkpoints + 1) + length


def mixed_minima(length, memory, state, step):
    """For each length up to `length`, by dynamic programming over every cut.

    A stretch with `depth` states before it is recorded whole, after freeing its own start unless
    that is state 0; or it keeps its start and is cut in two.
    """
    slots = min((memory - step) // state, length) if state else length
    deeper = np.full(length + 1, np.inf)
    for depth in range(slots, -1, -1):
        fits = (memory - max(depth, 1) * state) // step
        cost = np.arange(length + 1.0)
        for n in range(fits + 1, length + 1):
            cost[n] = (np.arange(1, n) + cost[1:n] + deeper[n - 1 : 0 : -1]).min()
        deeper = cost
    return [int(c) for c in deeper]


def tabulated_minimum(length, memory, step):
    """The same for a state of 1, where state 0 is free but no state is freed before it is used.

    The tail of a stretch can still be recorded without storing its start.
    """
    tighter = np.full(length + 1, np.inf)
    for room in range(step, memory + 1):
        fits = room // step
        cost = np.arange(length + 1.0)
        for n in range(fits + 1, length + 1):
            store = (np.arange(1, n) + cost[1:n] + tighter[n - 1 : 0 : -1]).min()
            cost[n] = min(store, n + cost[n - fits])
        tighter = cost
    return int(tighter[-1])
