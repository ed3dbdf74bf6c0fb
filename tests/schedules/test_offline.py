import itertools
import tracemalloc
from dataclasses import replace

import checkpoint_schedules
import pytest

from checkpointing._schedules import Binomial, Forecast, Free, Mixed, Progress, Record, simulate

from .measure import mixed_ratios
from .oracles import binomial_minimum, mixed_minima, tabulated_minimum


def run(schedule, at=None):
    sizes = {"state": schedule.state, "step": schedule.step, "memory": schedule.memory}
    return simulate(schedule, schedule.length, **sizes, at=at or Progress())


@pytest.mark.parametrize("checkpoints", [1, 2, 3, 5, 10, 99])
def test_binomial_reaches_the_proven_minimum(checkpoints):
    for length in [*range(1, 40), 287, 1000]:
        schedule, minimum = Binomial(length, checkpoints), binomial_minimum(length, checkpoints)
        assert simulate(schedule, length, memory=checkpoints).executions == minimum
        assert list(schedule.forward(Progress()))[-1] == Record(length)
    assert simulate(schedule, length, at=Progress(length)).executions == minimum
    assert simulate(schedule, length, state=0, step=1).peak == 1


@pytest.mark.parametrize(("length", "checkpoints"), [(7, 1), (10, 3), (100, 5), (333, 12)])
def test_binomial_agrees_with_checkpoint_schedules(length, checkpoints):
    executions = 0
    for action in checkpoint_schedules.MultistageCheckpointSchedule(length, checkpoints, 0):
        if isinstance(action, checkpoint_schedules.Forward):
            executions += action.n1 - action.n0
        if isinstance(action, checkpoint_schedules.EndReverse):
            break
    assert simulate(Binomial(length, checkpoints), length).executions == executions


# The optimum for 1,000 steps and a state of 1, by the accounting of `tabulated_minimum`.
OPTIMA = [
    (1, 50, 1975),
    (1, 20, 2834),
    (1, 10, 4096),
    (4, 200, 1955),
    (4, 80, 2218),
    (4, 40, 2820),
    (10, 500, 1952),
    (10, 200, 1986),
    (10, 100, 2538),
]


@pytest.mark.parametrize(("step", "memory", "optimum"), OPTIMA)
def test_mixed_is_near_the_tabulated_optimum(step, memory, optimum):
    if memory <= 20:
        assert tabulated_minimum(1000, memory, step) == optimum
        assert run(Mixed(1000, memory + 1, 1, step)).executions <= optimum
        # In so little memory it matters that `Mixed` counts state 0.
        optimum = mixed_minima(1000, memory, 1, step)[-1]
    assert optimum <= run(Mixed(1000, memory, 1, step)).executions <= 1.01 * optimum


def test_mixed_is_near_the_optimum_for_random_budgets():
    for ratio, schedule in mixed_ratios(seed=1, budgets=40, longest=100, lengths=10):
        assert 1 <= ratio <= 1.03, schedule


def test_ample_memory_recomputes_nothing():
    assert run(Mixed(100, 705, 5, 7)) == Forecast(100, recordings=1, loads=0, stores=0, peak=705)


def test_free_states_give_the_longest_recordings():
    trace = run(Mixed(1000, 300, 0, 3))
    assert (trace.executions, trace.recordings) == (1900, 10)


@pytest.mark.parametrize(("state", "step"), [(0, 3), (1, 1), (1, 6), (2, 5), (5, 2), (30, 1)])
def test_forecast_is_what_happens(state, step):
    for room, length in itertools.product((0, 7, 23, 64, 150), (0, 1, 9, 70, 131, 400)):
        schedule = Mixed(length, state + step + room, state, step)
        forecast, trace = schedule.forecast(), run(schedule)
        assert replace(forecast, stores=trace.stores) == trace, schedule
        assert forecast.stores == pytest.approx(trace.stores, rel=0.1, abs=3), schedule


@pytest.mark.parametrize(
    "sizes", [(2, 1, 1), (4, 1, 1), (1, 0, 1), (1000, 1, 1), (2 * 10**6, 1, 10**6)], ids=str
)
def test_a_million_steps_are_planned_in_little_memory(sizes):
    tracemalloc.start()
    try:
        schedule = Mixed(10**6, *sizes)
        assert schedule.forecast().executions > 10**6
        list(itertools.islice(schedule.forward(Progress()), 4))
        assert tracemalloc.get_traced_memory()[1] < 100_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("measured", [1, 2])
def test_measuring_the_first_steps_costs_next_to_nothing(measured):
    at = Progress(measured, (0,), 0)
    assert list(Mixed(100, 705, 5, 7).forward(at)) == [Record(100)]
    for sizes in [(704, 5, 7), (200, 5, 7), (40, 5, 7), (12, 5, 7), (30, 0, 7), (50, 1, 40)]:
        schedule = Mixed(100, *sizes)
        assert measured + run(schedule, at).executions <= 1.01 * run(schedule).executions + measured


@pytest.mark.parametrize("memory", [30, 60, 120])
def test_replanning_frees_a_well_spread_subset(memory):
    schedule = Mixed(1000, memory, 4, 4)
    at = Progress(700, tuple(range(0, 700, 10)))
    assert isinstance(next(schedule.forward(at)), Free)
    assert 700 + run(schedule, at).executions <= 1.05 * run(schedule).executions


def test_smallest_memory():
    assert run(Mixed(10, 12, 5, 7)).peak == 12
    with pytest.raises(ValueError, match="12 bytes"):
        Mixed(10, 11, 5, 7)
