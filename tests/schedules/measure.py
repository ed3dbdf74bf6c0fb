"""Worst cases over grids too large for the test suite: `python -m tests.schedules.measure`."""

import itertools
import random
import time

from checkpointing._schedules import Advance, Free, Mixed, Online, Progress, Store, simulate

from .oracles import binomial_minimum, mixed_minima, tabulated_minimum


def mixed_ratios(seed, budgets, longest, lengths):
    """Executions over the optimum, each with its schedule, for random tight budgets."""
    rng = random.Random(seed)
    for _ in range(budgets):
        state = rng.choice([0, 1, rng.randint(1, 10), rng.randint(1, 40), rng.randint(1, 40)])
        step = rng.choice([1, rng.randint(1, 4), rng.randint(1, 20)])
        memory = state + step + rng.randint(0, rng.choice([2, 4, 8]) * (state + step))
        minima = mixed_minima(longest, memory, state, step)
        for length in rng.sample(range(1, longest + 1), lengths):
            schedule = Mixed(length, memory, state, step)
            yield schedule.forecast().executions / minima[length], repr(schedule)


def online_executions(checkpoints, longest):
    """Each length with its executions. A length at which it stores or frees occurs repeatedly."""
    stored, position = [0], 0

    def backward_cost(ends):
        gaps = itertools.pairwise([p for p in stored if p < ends] + [ends])
        return sum(binomial_minimum(b - a, checkpoints - d) for d, (a, b) in enumerate(gaps))

    for action in Online(checkpoints).forward(Progress()):
        match action:
            case Advance(stop):
                below = backward_cost(stored[-1])
                for length in range(position + 1, min(stop, longest) + 1):
                    top = binomial_minimum(length - stored[-1], checkpoints - len(stored) + 1)
                    yield length, length + below + top
                if stop > longest:
                    return
                position = stop
            case Store(at):
                stored.append(at)
            case Free(at):
                stored.remove(at)
                yield position, position + backward_cost(position)


def online_ratios(checkpoint_counts, longest):
    for checkpoints in checkpoint_counts:
        for length, executions in online_executions(checkpoints, longest):
            if length >= 100:
                yield executions / binomial_minimum(length, checkpoints), length, checkpoints


def main():
    print("1,000 steps, state 1: step, memory, executions, optimum, optimum with state 0 free")
    for step, percent in itertools.product((1, 4, 10), (5, 2, 1)):
        memory = 10 * step * percent
        trace = simulate(Mixed(1000, memory, 1, step), 1000, step=step, memory=memory)
        optima = mixed_minima(1000, memory, 1, step)[-1], tabulated_minimum(1000, memory, step)
        print(step, memory, trace.executions, *optima)
    print("Mixed, worst of 12,000:", max(mixed_ratios(0, 400, 250, 30)))
    print("Online, worst of all:", max(online_ratios(range(10, 51), 10_000)))

    def planning(memory, state, step):
        start = time.perf_counter()
        schedule = Mixed(10**6, memory, state, step)
        schedule.forecast()
        list(itertools.islice(schedule.forward(Progress()), 10))
        return time.perf_counter() - start, repr(schedule)

    sizes = itertools.product((0, 1, 30, 1000, 10**5), (1, 7, 10**5), (1, 2, 3, 5, 30, 1000, 10**5))
    print("Planning, most seconds:", max(planning(k * (a + b) + 4, a, b) for a, b, k in sizes))


if __name__ == "__main__":
    main()
