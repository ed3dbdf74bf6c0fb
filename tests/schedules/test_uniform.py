import math

import pytest

from checkpointing._schedules import (
    Advance,
    Doubling,
    Progress,
    Record,
    Store,
    Uniform,
    simulate,
    walk,
)


@pytest.mark.parametrize("keep_last", [False, True])
@pytest.mark.parametrize("block_size", [1, 3, 8, 50])
def test_each_step_runs_twice_unless_kept(block_size, keep_last):
    for length in range(1, 26):
        trace = simulate(Uniform(length, block_size, keep_last), length, state=0, step=1)
        kept = (length - 1) % block_size + 1 if keep_last else 0
        assert trace.executions == 2 * length - kept
        assert trace.recordings == math.ceil(length / block_size)
        assert trace.peak == min(block_size, length)


def test_kept_block_needs_no_stored_state():
    actions = Uniform(8, 3, keep_last=True).forward(Progress())
    assert list(actions) == [Advance(3), Store(3), Advance(6), Record(8)]


@pytest.mark.parametrize("schedule", [Uniform(1000, 16), Doubling()], ids=str)
def test_second_backward_stores_the_blocks_again_in_one_run(schedule):
    trace = simulate(schedule, 1000, at=Progress(1000))
    assert 1900 < trace.executions <= 2000


@pytest.mark.parametrize("length", [*range(1, 70), 127, 128, 129, 511, 512, 513, 5000])
def test_doubling_stays_near_the_square_root(length):
    assert simulate(Doubling(), length).executions == 2 * length
    for moment in walk(Doubling(), length):
        assert max(moment.stored - 1, moment.recorded) <= max(4, math.sqrt(2 * length))
