import pytest

from checkpointing._schedules import Mixed, Online, OnlineMixed, Progress, Record, simulate

from .measure import online_executions, online_ratios


def test_online_is_near_the_offline_minimum():
    assert max(online_ratios([10, 14, 50], 10_000))[0] <= 1.15


@pytest.mark.parametrize("checkpoints", [1, 2, 10, 30])
def test_the_counts_behind_that_are_the_simulated_ones(checkpoints):
    counts = set(online_executions(checkpoints, 400))
    for length in (1, 2, 17, 100, 101, 256, 399):
        trace = simulate(Online(checkpoints), length, memory=checkpoints)
        assert (length, trace.executions) in counts


def test_records_for_as_long_as_that_fits():
    schedule = OnlineMixed(705, 5, 7)
    assert simulate(schedule, 99, state=5, step=7, memory=705).executions == 99
    assert next(schedule.forward(Progress(2, (0,), 0))) == Record(100)


@pytest.mark.parametrize("sizes", [(200, 1, 4), (40, 1, 4), (60, 10, 1), (50, 0, 5)], ids=str)
def test_online_mixed_is_near_the_offline_plan(sizes):
    memory, state, step = sizes
    for length in (300, 700, 2000):
        trace = simulate(OnlineMixed(*sizes), length, state=state, step=step, memory=memory)
        assert trace.executions <= 1.2 * Mixed(length, *sizes).forecast().executions
